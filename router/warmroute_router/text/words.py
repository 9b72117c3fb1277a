"""Tokenizes plain ASCII text word by word, for byte-level BPE. That takes less than half of the library's time.

The library spends most of its time on cutting text into words, and on tracking where each came from. Here Python's
regular expressions do the cutting, and common words are looked up in a table. That is fixed at the start, so it tells
nothing of any prompt. This way is used only if the tokenizer's settings allow it, and a trial confirms that.
"""

import random
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from tokenizers import Tokenizer

from warmroute_proto.token_ids import pack_ids
from warmroute_router.text.ascii_patterns import ascii_pattern
from warmroute_router.text.cuts import steps_of

_BYTE_LEVEL_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_PLAIN_BYTES = b"\t\n\r" + bytes(range(0x20, 0x7F))
_TO_SPELLING = {byte: 0x100 + byte for byte in b"\t\n\r "}
"""How a byte-level vocabulary spells those plain characters that it does not spell as themselves."""
_FROM_SPELLING = {spelt: byte for byte, spelt in _TO_SPELLING.items()}

_TABLE_IDS = 2**16
"""Later ones are rare words, which would cost more time at the start than they save."""
_TRIAL_PARTS = [*_PLAIN_BYTES.decode(), *["the", "Camel", "ABC", "'s", "'LL", "12345", " ", "  ", "\n", "\r\n"] * 9]
_TRIAL_TEXTS = 200


class WordEncoder:
    """Threads may share one."""

    def __init__(self, tokenizer: Tokenizer, patterns: list[re.Pattern[str]]) -> None:
        self._model = tokenizer.model
        self._patterns = patterns
        self._added_ids: dict[str, bytes] = {}
        odd = []  # Added tokens that are found by more than their text.
        for token_id, token in tokenizer.get_added_tokens_decoder().items():
            if token.normalized or token.lstrip or token.rstrip or token.single_word:
                odd += [token.content, unicodedata.normalize("NFC", token.content)]
            else:
                self._added_ids[token.content] = pack_ids([token_id])
        self._added = _any_of(self._added_ids)
        self._odd = _any_of(odd) if odd else None
        entries = filter(None, map(tokenizer.id_to_token, range(_TABLE_IDS)))
        words = [entry.translate(_FROM_SPELLING) for entry in entries]
        self._table = {word: self._encode_word(word) for word in words if word.isascii()}

    def encode(self, text: str) -> bytes | None:
        """Packed ids. None for a text that is not plain."""
        if not text.isascii() or text.encode().translate(None, _PLAIN_BYTES) or (self._odd and self._odd.search(text)):
            return None
        return b"".join([self._added_ids.get(part) or self._encode_words(part) for part in self._added.split(text)])

    def _encode_words(self, text: str) -> bytes:
        words = [text]
        for pattern in self._patterns:
            words = [part for word in words for part in pattern.split(word) if part]
        known = self._table.get
        return b"".join([known(word) or self._encode_word(word) for word in words])

    def _encode_word(self, word: str) -> bytes:
        return pack_ids([token.id for token in self._model.tokenize(word.translate(_TO_SPELLING))])


def find_word_encoder(tokenizer: Tokenizer, settings: dict[str, Any]) -> WordEncoder | None:
    """`settings` are the tokenizer's, as JSON."""
    model = settings["model"]
    steps = steps_of(settings["pre_tokenizer"])
    is_bpe = model["type"] == "BPE" and not model["dropout"]
    keeps_ascii = all(step["type"] == "NFC" for step in steps_of(settings["normalizer"]))
    is_byte_level = bool(steps) and steps[-1]["type"] == "ByteLevel" and not steps[-1]["add_prefix_space"]
    if not (is_bpe and keeps_ascii and is_byte_level):
        return None
    sources = [*map(_source_of, steps[:-1]), *[_BYTE_LEVEL_WORDS] * steps[-1]["use_regex"]]
    patterns = [pattern for source in sources if source and (pattern := ascii_pattern(source))]
    if len(patterns) < len(sources):
        return None
    encoder = WordEncoder(tokenizer, patterns)
    return encoder if _passes_trial(encoder, tokenizer) else None


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """The longest wins, as in the library."""
    choices = sorted(filter(str.isascii, texts), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, choices)) or '(?!)'})")


def _source_of(step: dict[str, Any]) -> str | None:
    """The pattern of a step that cuts before and behind each match, and does no more."""
    if step["type"] == "Digits":
        return r"\p{N}" if step["individual_digits"] else r"\p{N}+"
    if step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
        source: str | None = step["pattern"].get("Regex")
        return source
    return None


def _passes_trial(encoder: WordEncoder, tokenizer: Tokenizer) -> bool:
    rng = random.Random(0)
    texts = ["".join(rng.choices(_TRIAL_PARTS, k=20)) for _ in range(_TRIAL_TEXTS)]
    return all(
        encoder.encode(text) in (None, pack_ids(tokenizer.encode(text, add_special_tokens=False).ids)) for text in texts
    )
