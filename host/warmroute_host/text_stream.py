"""Turns a sample's tokens into text, and ends it at a stop string.

A token is released only once its text is final: it completes its characters, and no stop string can begin in
it. So the released tokens are a clean place to resume, and a new stream needs none of them.
"""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, Self

from tokenizers import Tokenizer

from warmroute_proto.link.jobs import Sampling

_REPLACEMENT = "\ufffd"
_MAX_CHARACTER_BYTES = 4
_KNOWN_TOKENS = 2**15


class Detokenizer:
    """Decodes ids as the continuation of a text."""

    def __init__(self, tokenizer: Tokenizer, *, keep_special_tokens: bool = False) -> None:
        self._tokenizer = tokenizer
        self.is_blank = not tokenizer.get_vocab_size(with_added_tokens=False)
        self._skips_special_tokens = not keep_special_tokens
        # Some decoders strip the space in front of a first token. Behind another token it stays.
        self._lead_ids = tokenizer.encode("a", add_special_tokens=False).ids
        self._lead_characters = len(tokenizer.decode(self._lead_ids, self._skips_special_tokens))
        self.decode_one = lru_cache(_KNOWN_TOKENS)(lambda token_id: self([token_id]))

    def keeping_special_tokens(self) -> "Detokenizer":
        return Detokenizer(self._tokenizer, keep_special_tokens=True)

    def __call__(self, token_ids: Sequence[int]) -> str:
        text: str = self._tokenizer.decode([*self._lead_ids, *token_ids], self._skips_special_tokens)
        return text[self._lead_characters :]


class Piece(NamedTuple):
    token_ids: tuple[int, ...]
    text: str


class TextStream:
    def __init__(
        self, decode: Detokenizer, stop: Sequence[str] = (), *, keeps_stop: bool = False, min_tokens: int = 0
    ) -> None:
        """A stop string that ends within the first `min_tokens` tokens does not count."""
        self.stopped = False
        self._keeps_stop = keeps_stop
        self._exempt_tokens = min_tokens  # How many of them are still to come.
        self._exempt_characters = 0  # How much of the unreleased text they have given.
        self._decode = decode
        self._stop = stop
        self._unfinished: list[int] = []  # The tokens of a character that is still incomplete.
        self._held: deque[Piece] = deque()  # Complete text in which a stop string may begin.

    @classmethod
    def of_sample(cls, decode: Detokenizer, sampling: Sampling, delivered_tokens: int) -> Self:
        min_tokens = sampling.min_tokens - delivered_tokens
        return cls(decode, sampling.stop, keeps_stop=sampling.keeps_stop_text, min_tokens=min_tokens)

    def push(self, token_id: int) -> Piece:
        """Add a token, and return what has become final. Afterwards `stopped` tells whether to go on."""
        if (text := self.push_plainly(token_id)) is not None:
            return Piece((token_id,), text)
        self._unfinished.append(token_id)
        fresh = self._decode(self._unfinished)
        text = self._held_text() + fresh.rstrip(_REPLACEMENT)
        if self._exempt_tokens > 0:
            self._exempt_tokens -= 1
            self._exempt_characters = len(text)
        if self._find_stop(text) is not None:
            return self.close()
        if fresh.endswith(_REPLACEMENT):
            self._split_off_invalid_bytes(fresh)
        else:
            self._held.append(Piece(tuple(self._unfinished), fresh))
            self._unfinished = []
        return self._release()

    def push_plainly(self, token_id: int) -> str | None:
        """The token's text, if that is final by itself. Otherwise None, and the token has not been added."""
        if self._stop or self._unfinished or self._held:
            return None
        text = self._decode.decode_one(token_id)
        return None if text.endswith(_REPLACEMENT) else text

    def close(self) -> Piece:
        """Return all that is left, cut at the first stop string."""
        token_ids = (*(token for piece in self._held for token in piece.token_ids), *self._unfinished)
        text = self._held_text() + self._decode(self._unfinished)
        self._held.clear()
        self._unfinished = []
        stop_at = self._find_stop(text)
        self.stopped = self.stopped or stop_at is not None
        return Piece(token_ids, text[:stop_at])

    def _held_text(self) -> str:
        return "".join(piece.text for piece in self._held)

    def _find_stop(self, text: str) -> int | None:
        """Where to cut the text, if it has a stop string."""
        cuts = []
        for stop in self._stop:
            at = text.find(stop, max(0, self._exempt_characters - len(stop) + 1))
            if at >= 0:
                cuts.append(at + len(stop) if self._keeps_stop else at)
        return min(cuts, default=None)

    def _stop_prefix_start(self, text: str) -> int:
        """The first place from which `text` could still grow into a stop string."""
        earliest = len(text)
        for stop in self._stop:
            at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
            while at >= 0 and not stop.startswith(text[at:]):
                at = text.find(stop[0], at + 1)
            if at >= 0:
                earliest = min(earliest, at)
        return earliest

    def _split_off_invalid_bytes(self, fresh: str) -> None:
        """Keep a run of tokens that never ends on a whole character from being held, and decoded, for ever."""
        if len(self._unfinished) > 2 * _MAX_CHARACTER_BYTES:
            head, tail = self._unfinished[:-_MAX_CHARACTER_BYTES], self._unfinished[-_MAX_CHARACTER_BYTES:]
            head_text, tail_text = self._decode(head), self._decode(tail)
            if tail_text and head_text + tail_text == fresh:
                self._held.append(Piece(tuple(head), head_text))
                self._unfinished = tail

    def _release(self) -> Piece:
        safe_characters = self._stop_prefix_start(self._held_text())
        token_ids: list[int] = []
        text = ""
        while self._held and len(text) + len(self._held[0].text) <= safe_characters:
            piece = self._held.popleft()
            token_ids += piece.token_ids
            text += piece.text
        self._exempt_characters -= len(text)
        return Piece(tuple(token_ids), text)
