"""Tokenizing in cached pieces must equal tokenizing whole."""

import json
import random

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from tests.support.models import byte_tokenizer
from tests.support.smol import SMOL_NAME
from warmroute_proto.token_ids import unpack_ids
from warmroute_router.text import piece_cache
from warmroute_router.text.cuts import cut, find_cut_pattern
from warmroute_router.text.piece_cache import PieceCache

WORDS = ["the", "The", "harbour", "a", "I", "CamelCase", "it's", "x"]
FRAGMENTS = [
    *WORDS * 2,
    *[" "] * 14,
    *["  ", "   ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u3000", "▁"],
    *["1", "2024", "3.14", ".", ",", "'", "'s", "<", "<|", ">", "/"],
    *["\u0301", "e\u0301", "é", "ﬁ", "안녕", "世界", "🙂", "👩\u200d💻", "\0"],
]
WORD_PATTERN = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def random_text(rng, fragments, count):
    return "".join(rng.choices(fragments, k=count))


def trained(normalizer=None, pre_tokenizer=None, *, within_words=True):
    """BPE with merges. Llama's are learnt within words, and then applied to the whole text."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=within_words)
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator([random_text(random.Random(0), FRAGMENTS, 3000)], trainer)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    return tokenizer


def published(name):
    return Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))


def with_word_pattern():
    tokenizer = published(SMOL_NAME)
    tokenizer.normalizer = normalizers.NFC()
    steps = [pre_tokenizers.Split(Regex(WORD_PATTERN), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return tokenizer


def with_added(token):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([token])
    return tokenizer


SPACE_MARKS = normalizers.Replace(" ", "▁")
CUT_BETWEEN_WORDS = {
    "SmolLM2": lambda: published(SMOL_NAME),
    "GPT-2": lambda: published("openai-community/gpt2"),
    "T5": lambda: published("google-t5/t5-small"),
    "like Llama 3 and Qwen": with_word_pattern,
    "like Llama 2": lambda: trained(normalizers.Sequence([normalizers.Prepend("▁"), SPACE_MARKS])),
    "like Mistral": lambda: trained(None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "like Gemma": lambda: trained(SPACE_MARKS, pre_tokenizers.Split(" ", "merged_with_previous")),
    "a special token that strips": lambda: with_added(AddedToken("<m>", lstrip=True, rstrip=True, special=True)),
}
NOT_CUT_BETWEEN_WORDS = {
    "merges across words": lambda: trained(SPACE_MARKS, within_words=False),
    "an added phrase": lambda: with_added("the harbour"),
    "an added word that strips": lambda: with_added(AddedToken("harbour", rstrip=True)),
    "a replacement across words": lambda: trained(normalizers.Replace("x the", "I"), pre_tokenizers.Metaspace()),
    "fixed lengths": lambda: trained(SPACE_MARKS, pre_tokenizers.Split(Regex(".{1,7}"), "isolated")),
}


@pytest.mark.parametrize("name", [*CUT_BETWEEN_WORDS, *NOT_CUT_BETWEEN_WORDS])
def test_cached_ids_equal_a_full_tokenization(name, monkeypatch):
    tokenizer = (CUT_BETWEEN_WORDS | NOT_CUT_BETWEEN_WORDS)[name]()
    pattern = find_cut_pattern(tokenizer, json.loads(tokenizer.to_str()))
    pieces = list(cut("one two", pattern, 1)) if pattern else []
    assert (pieces == ["one", " two"]) == (name in CUT_BETWEEN_WORDS)

    added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
    rng, cache, text = random.Random(0), PieceCache(tokenizer), ""
    for _ in range(400):
        monkeypatch.setattr(piece_cache, "PIECE_CHARACTERS", rng.choice([1, 1, 7]))
        monkeypatch.setattr(piece_cache, "STRETCH_CHARACTERS", rng.choice([1, 12, 30]))
        monkeypatch.setattr(piece_cache, "_BRIEF_CHARACTERS", rng.choice([0, 2048]))
        monkeypatch.setattr(piece_cache, "_WORDWISE_CHARACTERS", rng.choice([0, 2048]))
        text = text[: rng.randint(0, len(text))] + random_text(rng, [*FRAGMENTS, *added[:3], *added[-1:]], 40)
        assert list(unpack_ids(cache.encode(text, ""))) == tokenizer.encode(text, add_special_tokens=False).ids, text


class Counting:
    def __init__(self, tokenizer):
        self.characters = 0
        self._tokenizer = tokenizer

    def __getattr__(self, name):
        return getattr(self._tokenizer, name)

    def encode(self, text, **options):
        self.characters += len(text)
        return self._tokenizer.encode(text, **options)

    def encode_batch_fast(self, texts, **options):
        self.characters += sum(map(len, texts))
        return self._tokenizer.encode_batch_fast(texts, **options)


def test_only_what_is_new_to_an_owner_is_tokenized_and_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(piece_cache, "MAX_BYTES", 200_000)
    monkeypatch.setattr(piece_cache, "_WORDWISE_CHARACTERS", 0)
    tokenizer, rng = Counting(byte_tokenizer()), random.Random(0)
    cache = PieceCache(tokenizer)

    def work(text, owner):
        tokenizer.characters = 0
        cache.encode(text, owner)
        return tokenizer.characters

    turn = " ".join(rng.choices(WORDS, k=2000))
    assert work(turn, "ann") >= len(turn)
    assert work(turn, "ann") == 0
    assert work(turn + " and more", "ann") < 2 * piece_cache.PIECE_CHARACTERS
    assert work(turn[:5000] + " then something else", "ann") < 2 * piece_cache.PIECE_CHARACTERS
    assert work(turn, "bob") >= len(turn)
    for owner in range(5):
        work(turn, str(owner))
    assert cache.ids.used_bytes <= 200_000
    assert work(turn, "ann") >= len(turn)
