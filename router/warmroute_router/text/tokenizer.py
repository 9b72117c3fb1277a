"""The router's one use of the tokenizer library."""

import re
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from warmroute_host.checkpoint import Checkpoint
from warmroute_host.vocabulary import Vocabulary, load_vocabulary
from warmroute_proto.token_ids import pack_ids
from warmroute_router.errands import leave_the_loop, stop_if_abandoned
from warmroute_router.text.piece_cache import PieceCache

MISSING = "this model has no tokenizer.json"

_NORMALIZER_SHRINKAGE = 3
"""Unicode normalization joins at most about this many characters into one."""

_SLICE_CHARACTERS = 2**17
_USUAL_TOKEN_CHARACTERS = 6
"""Few texts that fit have more than this for each token, so few are tokenized twice."""

SLICE_TOKENS = 8192
_CUT_TRIES = 64
_NEAR_TOKENS = 8
_MAX_CHARACTER_BYTES = 4
_REPLACEMENT = "\ufffd"

# Byte-level vocabularies spell a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(0x100 + number): byte for number, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE_BYTES)))
}


class TextTokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._tokenizer = vocabulary.tokenizer
        self.is_missing = vocabulary.is_missing
        added = self._tokenizer.get_added_tokens_decoder()
        self.added_tokens: dict[str, int] = {token.content: token_id for token_id, token in added.items()}
        self.special_tokens: frozenset[str] = frozenset(token.content for token in added.values() if token.special)
        entries = self._tokenizer.get_vocab()
        self.id_count = 1 + max([*entries.values(), *self._tokenizer.encode("a").ids], default=0)
        """It may be more than the model has."""
        self._max_token_characters = _NORMALIZER_SHRINKAGE * max(map(len, entries), default=1)
        self._lead_ids = self.encode("a", add_special_tokens=False)
        self._token_bytes: dict[int, bytes] = {}
        self._pieces = PieceCache(self._tokenizer)
        self._wrapping = self._find_wrapping()

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> Self:
        """Raises StartError."""
        return cls(load_vocabulary(checkpoint))

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Whether a text has more tokens than this, found without the time and memory to tokenize a huge one whole."""
        if len(text) // self._max_token_characters >= tokens:
            return True
        if len(text) <= max(_SLICE_CHARACTERS, _USUAL_TOKEN_CHARACTERS * tokens):
            return False
        leave_the_loop()
        for start in range(0, len(text), _SLICE_CHARACTERS):
            stop_if_abandoned()
            piece = text[start : start + _SLICE_CHARACTERS].encode(errors="replace").decode()
            # A cut adds tokens only within the one token that it splits.
            tokens -= len(self.encode(piece, add_special_tokens=False)) - self._max_token_characters
            if tokens < 0:
                return True
        return False

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch call lets other threads run.
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def encode_packed(self, text: str, owner: str | None, *, add_special_tokens: bool) -> bytes:
        """Like `encode`, but skips the work on text that this owner has sent before. None owns and keeps nothing."""
        wrapping = self._wrapping if add_special_tokens else (b"", b"")
        if owner is None or wrapping is None:
            leave_the_loop()
            return pack_ids(self.encode(text, add_special_tokens=add_special_tokens))
        return self._pieces.encode(text, owner).join(wrapping)

    def decode(self, token_ids: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(list(token_ids), skip_special_tokens=False)
        return text

    def decode_packed(self, token_ids: bytes) -> str:
        """In slices, since the library takes a hundred bytes for each id, and lets no other thread run."""
        ids = np.frombuffer(token_ids, "<u4")
        texts: list[str] = []
        start = 0
        for end in (*self._find_cuts(ids), len(ids)):
            stop_if_abandoned()
            texts.append((self._decode_on if start else self.decode)(ids[start:end].tolist()))
            start = end
        return "".join(texts)

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text, which may be part of a character."""
        if token_id not in self._token_bytes:
            self._token_bytes[token_id] = self._find_bytes(token_id)
        return self._token_bytes[token_id]

    def _decode_on(self, token_ids: Sequence[int]) -> str:
        """Behind another token, so that a leading space is kept."""
        return self.decode([*self._lead_ids, *token_ids])[len(self.decode(self._lead_ids)) :]

    def _find_cuts(self, ids: NDArray[np.uint32]) -> Iterator[int]:
        """Places where a cut changes no text. One before a whole character is best, if there is any."""
        for first in range(SLICE_TOKENS, len(ids) - _CUT_TRIES - _NEAR_TOKENS, SLICE_TOKENS):
            among_rubbish = []
            for at in range(first, first + _CUT_TRIES):
                before = ids[at - _NEAR_TOKENS : at].tolist()
                after = ids[at : at + _NEAR_TOKENS].tolist()
                near = self.decode(before + after)
                is_harmless = self.decode(before) + self._decode_on(after) == near
                if (is_harmless or _REPLACEMENT in near) and self._starts_a_character(after):
                    yield at
                    break
                among_rubbish += [at] * is_harmless
            else:
                yield from among_rubbish[:1]

    def _starts_a_character(self, token_ids: list[int]) -> bool:
        firsts = (self._decode_on(token_ids[:count])[:1] for count in range(1, _MAX_CHARACTER_BYTES + 1))
        return any(first not in ("", _REPLACEMENT) for first in firsts)

    def _find_wrapping(self) -> tuple[bytes, bytes] | None:
        """The special ids that go before and behind a text, if that is all that adding them does."""
        wrapped = self._tokenizer.encode("a")
        inner = [at for at, sequence in enumerate(wrapped.sequence_ids) if sequence is not None]
        if not inner or wrapped.ids[inner[0] : inner[-1] + 1] != self._lead_ids:
            return None
        return pack_ids(wrapped.ids[: inner[0]]), pack_ids(wrapped.ids[inner[-1] + 1 :])

    def _find_bytes(self, token_id: int) -> bytes:
        text = self._decode_on([token_id])
        if _REPLACEMENT in text:
            entry = self._tokenizer.id_to_token(token_id) or ""
            if fallback := re.fullmatch("<0x([0-9A-F]{2})>", entry):
                return bytes.fromhex(fallback[1])
            if all(character in _BYTE_OF_CHARACTER for character in entry):
                return bytes(_BYTE_OF_CHARACTER[character] for character in entry)
        return text.encode()
