"""What a caller has been sent of a reply, and the tokens that stand for it."""

from array import array
from collections.abc import Sequence
from enum import Enum, auto
from functools import cache, partial
from typing import NamedTuple

from warmroute_router.text.tokenizer import TextTokenizer

_THOUGHT_MARKERS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<mm:think>", "</mm:think>"),
    ("<|channel>", "<channel|>"),
)
_OPENING_TOKENS = 8
"""A template that opens the thought does so this near the prompt's end."""


class Kind(Enum):
    REASONING = auto()
    TEXT = auto()


class Tokens(NamedTuple):
    ids: list[int]
    reasoning_tokens: int
    unmatched_text: str = ""
    """The end of what was sent, where that is only the start of a token."""
    unmatched_ids: Sequence[int] = ()
    """Those that were sent ahead of their text."""


class Transcript:
    """It is false while no text has been sent."""

    def __init__(self) -> None:
        self.kind: Kind | None = None
        """Of the last text."""
        self.token_ids = array("I")
        """Only chats carry them. The last few may have text that the server has not let out yet."""
        self._parts: list[tuple[Kind, list[str]]] = []
        self._pieces: list[str] = []

    def __bool__(self) -> bool:
        return self.kind is not None

    @property
    def last_part(self) -> str:
        return "".join(self._pieces)

    def add(self, kind: Kind, text: str) -> None:
        if kind is not self.kind:
            self.kind = kind
            self._pieces = []
            self._parts.append((kind, self._pieces))
        self._pieces.append(text)

    def count_tokens(self, tokenizer: TextTokenizer) -> int:
        if tokenizer.is_missing:
            return len(self.token_ids) or sum(len(pieces) for _, pieces in self._parts)
        if self.token_ids or not self:
            return len(self.token_ids)
        return len(tokenizer.encode(self._text(), add_special_tokens=False))

    def match_ids(self, tokenizer: TextTokenizer) -> Tokens | None:
        """The server's ids, as far as their text was sent. None if they spell another text.

        ids    <think> Hm . </think> \\n\\n It is <tool_call>      A parser leaves out markers and some blanks,
        sent           Hm .               It i                   and keeps back what may begin a stop string.
               '--------- returned ----------'
        """
        text = self._text().encode()
        kinds = [kind for kind, pieces in self._parts for _ in "".join(pieces).encode()]
        markers = set(tokenizer.added_tokens.values())
        at = 0
        reasoning_tokens = 0
        whole = (0, 0, 0)  # The counts, at the last token that ended a character.
        for kept, token_id in enumerate(self.token_ids, 1):
            if at == len(text):
                break
            piece = tokenizer.token_bytes(token_id)
            shown = next((form for form in (piece, piece.lstrip()) if text.startswith(form, at)), None)
            if not shown and len(text) - at < len(piece) and text[at:] in piece:
                break
            if shown is None and token_id not in markers:
                return None
            if shown:
                reasoning_tokens += kinds[at] is Kind.REASONING
                at += len(shown)
            if at == len(text) or not _is_inside_character(text[at]):
                whole = (at, kept, reasoning_tokens)
        at, kept, reasoning_tokens = whole
        token_ids = self.token_ids.tolist()
        return Tokens(token_ids[:kept], reasoning_tokens, text[at:].decode(), token_ids[kept:])

    def tokenize(self, tokenizer: TextTokenizer, prompt: Sequence[int], *, by_event: bool) -> Tokens | None:
        """For a stream without ids. None if it has reasoning, and the model's markers for that are not known.

        Most events hold one token, so `by_event` finds the model's own tokens even where they are unusual.
        """
        added = tokenizer.added_tokens
        markers = next(([added[each] for each in pair] for pair in _THOUGHT_MARKERS if set(pair) <= added.keys()), None)
        encode = cache(partial(tokenize_continuation, tokenizer))
        ids: list[int] = []
        reasoning_tokens = 0
        for number, (kind, pieces) in enumerate(self._parts):
            own = [token for piece in (_rejoin(pieces) if by_event else ["".join(pieces)]) for token in encode(piece)]
            if kind is Kind.TEXT:
                ids += own
                continue
            if markers is None:
                return None
            opener, closer = markers
            last_markers = [token for token in prompt[-_OPENING_TOKENS:] if token in markers][-1:]
            is_opened = not number and last_markers == [opener]
            is_closed = number + 1 < len(self._parts)
            ids += [opener] * (not is_opened) + own + [closer] * is_closed
            reasoning_tokens += len(own)
        last = tokenizer.token_bytes(ids[-1]) if ids else b""
        if last == b" " or (not by_event and last.isascii()):  # It may be only the start of the model's token.
            return Tokens(ids[:-1], reasoning_tokens - (self.kind is Kind.REASONING), last.decode())
        return Tokens(ids, reasoning_tokens)

    def back_to_a_word(self, tokens: Tokens, tokenizer: TextTokenizer) -> Tokens:
        """Leave the last word unmatched. A tool parser that has seen no word yet drops the blanks around a call."""
        text = self.last_part.encode()
        tail = tokens.unmatched_text.encode()
        kept = len(tokens.ids)
        while not tail.strip() or _is_inside_character(tail[0]):
            kept -= 1
            if kept < 0 or not text.endswith(tokenizer.token_bytes(tokens.ids[kept]) + tail):
                return tokens
            tail = tokenizer.token_bytes(tokens.ids[kept]) + tail
        unmatched_ids = [*tokens.ids[kept:], *tokens.unmatched_ids]
        return Tokens(tokens.ids[:kept], tokens.reasoning_tokens, tail.decode(), unmatched_ids)

    def _text(self) -> str:
        return "".join([piece for _, pieces in self._parts for piece in pieces])


def _is_inside_character(byte: int) -> bool:
    return byte & 0xC0 == 0x80


def _rejoin(pieces: list[str]) -> list[str]:
    """A parser cuts a token such as " <" in two, while it waits to see whether a marker follows."""
    joined: list[str] = []
    for piece in pieces:
        if joined and piece.startswith(("<", "[")):
            joined[-1] += piece
        else:
            joined.append(piece)
    return joined


def tokenize_continuation(tokenizer: TextTokenizer, text: str) -> list[int]:
    """SentencePiece puts a space before a text's first word. Behind a line break it does not."""
    ids = tokenizer.encode(text, add_special_tokens=False)
    if b"".join(map(tokenizer.token_bytes, ids)) == text.encode():
        return ids
    lead = tokenizer.encode("\n", add_special_tokens=False)
    led = tokenizer.encode("\n" + text, add_special_tokens=False)
    return led[len(lead) :] if led[: len(lead)] == lead else ids
