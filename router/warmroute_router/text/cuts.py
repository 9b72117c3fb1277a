"""Finds the places where a text can be cut so that its pieces, tokenized apart, give the ids of the whole.

There are two kinds: before a space that stands between two ASCII letters, and before a special token. A later
piece is tokenized behind `LEAD`, whose ids are then dropped. It thus sees what it would in the whole text: a letter
before it, and no start, to which a tokenizer might add a space. A kind is used only if the tokenizer's settings
show that nothing can reach across it, and a trial text confirms that.
"""

import re
from collections.abc import Iterator
from typing import Any

from tokenizers import Tokenizer

LEAD = "a"

_BETWEEN_WORDS = r" (?<=[A-Za-z] )[A-Za-z]"
"""With the space first, a search skips to spaces quickly."""
_LETTER_THEN_SPACE = re.compile(r"[A-Za-z][ Ġ▁]")
_MAX_SPECIAL_TOKENS = 512

# Each of these looks at one character, one grapheme, one run of them, or the ends of a text.
_LOCAL_STEPS = {
    *("BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "Precompiled", "Prepend", "Strip", "StripAccents"),
    *("BertPreTokenizer", "ByteLevel", "Digits", "Metaspace", "Punctuation", "Whitespace", "WhitespaceSplit"),
}
_SPACES_ONLY = re.compile(r" (\+|\{\d,\})?")
_TRIAL = "It's a cat I'd like,  to see\n\n in 12345 ways é e\u0301 x\t y 🙂 so CamelCase or A B c's d \n"


def find_cut_pattern(tokenizer: Tokenizer, settings: dict[str, Any]) -> re.Pattern[str] | None:
    """Its matches start at the cuts. None if no cut is safe. `settings` are the tokenizer's, as JSON."""
    if settings["model"].get("dropout"):
        return None
    specials = _separable_specials(settings["added_tokens"])
    kinds = [*[_BETWEEN_WORDS] * _separates_words(tokenizer, settings), *map(re.escape, specials)]
    if not kinds:
        return None
    pattern = re.compile("|".join(kinds))
    trial = _TRIAL + "".join(f"{special}{special} {_TRIAL}{special}b" for special in specials[:4])

    def encode(text: str) -> list[int]:
        ids: list[int] = tokenizer.encode(text, add_special_tokens=False).ids
        return ids

    first, *later = cut(trial, pattern, 1)
    in_pieces = encode(first) + [token for piece in later for token in encode(LEAD + piece)[len(encode(LEAD)) :]]
    return pattern if in_pieces == encode(trial) else None


def cut(text: str, pattern: re.Pattern[str], least_characters: int) -> Iterator[str]:
    """Each cut depends only on the text since the last one, so texts with a common start have common pieces."""
    start = 0
    while found := pattern.search(text, start + least_characters):
        yield text[start : found.start()]
        start = found.start()
    yield text[start:]


def _separates_words(tokenizer: Tokenizer, settings: dict[str, Any]) -> bool:
    # An added token that ends before the space would make it the start of a text.
    if any(_LETTER_THEN_SPACE.search(token["content"] + " ") for token in settings["added_tokens"]):
        return False
    splits = bool(tokenizer.pre_tokenizer) and len(tokenizer.pre_tokenizer.pre_tokenize_str("ab cd")) == 2
    for step in (*steps_of(settings["normalizer"]), *steps_of(settings["pre_tokenizer"])):
        if step["type"] == "Replace":
            is_local = all(map(_SPACES_ONLY.fullmatch, step["pattern"].values()))
        elif step["type"] == "Split":
            is_local = splits or "String" in step["pattern"]
        else:
            is_local = step["type"] in _LOCAL_STEPS
        if not is_local:
            return False
    model = settings["model"]
    is_plain_bpe = model["type"] == "BPE" and not (model["continuing_subword_prefix"] or model["end_of_word_suffix"])
    # Where the whole text is one word, only the merges could join two real ones.
    return splits or (is_plain_bpe and not any(map(_LETTER_THEN_SPACE.search, model["vocab"])))


def _separable_specials(added_tokens: list[dict[str, Any]]) -> list[str]:
    """Special tokens are found before anything else happens. Only another added token could overlap one's start."""
    inner_characters = {character for token in added_tokens for character in token["content"][1:]}
    return [
        token["content"]
        for token in added_tokens
        if token["special"]
        and not (token["lstrip"] or token["single_word"] or token["normalized"])
        and token["content"][0] not in inner_characters
        and not token["content"][0].isspace()
    ][:_MAX_SPECIAL_TOKENS]


def steps_of(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Those of a normalizer or a pre-tokenizer, in order."""
    if part is None or part["type"] != "Sequence":
        return [part] if part else []
    return [step for inner in part.get("normalizers") or part.get("pretokenizers") or () for step in steps_of(inner)]
