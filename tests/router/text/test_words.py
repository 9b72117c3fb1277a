"""Tokenizing word by word must equal the library's way, wherever it is used."""

import json
import random
import string

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers

from tests.support.smol import SMOL_NAME
from warmroute_proto.token_ids import unpack_ids
from warmroute_router.text import words
from warmroute_router.text.ascii_patterns import ascii_pattern

ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
PATTERNS = {
    "like Llama 3": [
        rf"{ENDINGS}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"
    ],
    "like Qwen 3.5": [
        rf"{ENDINGS}|[^\r\n\p{{L}}\p{{N}}]?[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
    ],
    "like gpt-oss": [
        rf"{UPPER}*{LOWER}+{ENDINGS}?|{UPPER}+{LOWER}*{ENDINGS}?|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"
    ],
    "like DeepSeek": [
        r"\p{N}{1,3}",
        "[一-龥]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+|"""
        rf" ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}",
    ],
}
ADDED = [
    AddedToken("<t>", normalized=False),
    AddedToken("<t>>", normalized=False),
    AddedToken(">the", normalized=True),
    AddedToken("<m>", lstrip=True, rstrip=True, special=True),
    AddedToken("zq", single_word=True, normalized=False),
]
FRAGMENTS = [
    *string.ascii_letters + string.digits + string.punctuation,
    *["the", "The", "harbour", "CamelCase", "HTTP", "'s", "'LL", "'Re", "2024", "self._x", "\n", "\r\n", "\t"] * 4,
    *[" "] * 50,
    *["<|endoftext|>", "\x0b", "\x1c", "\x7f", "é", "\u0301"],
    *[token.content for token in ADDED],
]


def published(name=SMOL_NAME):
    return Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))


def with_steps(*steps, normalizer=None, prefix_space=False):
    tokenizer = published()
    tokenizer.normalizer = normalizer or normalizers.NFC()
    last = pre_tokenizers.ByteLevel(prefix_space, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, last])
    return tokenizer


def encoder_of(tokenizer):
    return words.find_word_encoder(tokenizer, json.loads(tokenizer.to_str()))


@pytest.fixture(autouse=True)
def no_trial(monkeypatch):
    """It would hide a fault in the rules."""
    monkeypatch.setattr(words, "_TRIAL_TEXTS", 0)


@pytest.mark.parametrize("name", [SMOL_NAME, "openai-community/gpt2", *PATTERNS])
def test_the_ids_equal_the_library_s(name):
    splits = [pre_tokenizers.Split(Regex(source), "isolated") for source in PATTERNS.get(name, ())]
    tokenizer = with_steps(*splits) if splits else published(name)
    tokenizer.add_tokens(ADDED)
    encoder, rng, plain = encoder_of(tokenizer), random.Random(0), 0
    for _ in range(5000):
        text = "".join(rng.choices(FRAGMENTS, k=rng.randint(0, 20)))
        if (token_ids := encoder.encode(text)) is not None:
            assert list(unpack_ids(token_ids)) == tokenizer.encode(text, add_special_tokens=False).ids, text
            plain += 1
    assert plain > 3000


@pytest.mark.parametrize(
    "make",
    [
        lambda: published("google-t5/t5-small"),
        lambda: with_steps(prefix_space=True),
        lambda: with_steps(normalizer=normalizers.Lowercase()),
        lambda: with_steps(pre_tokenizers.Punctuation()),
        lambda: with_steps(pre_tokenizers.Split(Regex(r"\s+"), "merged_with_next")),
        lambda: with_steps(pre_tokenizers.Split(Regex(r"\s+$"), "isolated")),
    ],
)
def test_other_settings_are_left_to_the_library(make):
    assert encoder_of(make()) is None


@pytest.mark.parametrize("source", ["^a", "a.", r"\p{N}{1,3}+", "(a)b", "[a[b]]", "[a-z&&b]", r"\p{Han}", r"\h", "a*"])
def test_a_pattern_that_python_may_read_otherwise_is_refused(source):
    assert ascii_pattern(source) is None


def test_the_trial_catches_what_the_rules_miss(monkeypatch):
    monkeypatch.setattr(words, "_TRIAL_TEXTS", 200)
    assert encoder_of(published())
    monkeypatch.setattr(words, "_BYTE_LEVEL_WORDS", r"\s+")
    assert encoder_of(published()) is None
