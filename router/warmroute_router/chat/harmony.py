"""Splits gpt-oss's answer into reasoning, content and tool calls, as it arrives.

The answer is a row of messages, each a header and a body. The prompt has begun the first header:

    <|channel|>analysis<|message|>Look it up.<|end|>
    <|start|>assistant to=functions.tide<|channel|>commentary json<|message|>{}

A body is a call if its header names a function, reasoning if its channel is `analysis`, and otherwise content. As with
other models, the result does not depend on how the text was cut, and a broken call is returned as text.
"""

import re
from enum import Enum, auto

from warmroute_router.chat.calls import read_named_call
from warmroute_router.chat.output import Parsed, count_partial
from warmroute_router.dialects import CHANNEL, END, MESSAGE, START
from warmroute_router.request import OutputFormat, Thinking

_ENDS = (END, "<|call|>", "<|return|>")
_END = re.compile("|".join(map(re.escape, _ENDS)))
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")
_HEADER_WORDS = re.compile(
    r"(?:\s*(?:<\|\w*(?:\|>|\|?$)|to=[^\s<]*|(?:assistant|analysis|commentary|final|json)\b))*\s*"
)
_HEADER_STARTS = (START, CHANNEL, "to=")


class _Place(Enum):
    HEADER = auto()
    THOUGHT = auto()
    CONTENT = auto()


class HarmonyParser:
    def __init__(self, output_format: OutputFormat) -> None:
        self._reads_calls = bool(output_format.tools)
        self._place = _Place.CONTENT if output_format.thinking is Thinking.NEVER else _Place.HEADER
        self._buffer = ""
        self._recipient = ""
        self._written: set[_Place] = set()
        self._gap = ""
        """What parts this body's text from that of an earlier one of its kind."""

    def push(self, text: str, *, is_last: bool) -> Parsed:
        self._buffer += text
        parsed = Parsed()
        while self._read_header(is_last) if self._place is _Place.HEADER else self._read_body(parsed, is_last):
            pass
        return parsed

    def _read_header(self, is_last: bool) -> bool:
        header, found, rest = self._buffer.partition(MESSAGE)
        start = self._buffer.lstrip()
        if start and not any(start.startswith(opening) or opening.startswith(start) for opening in _HEADER_STARTS):
            self._enter(_Place.CONTENT)  # The model has not kept to the format.
            return True
        if not found:
            if not is_last:
                return False
            header = _HEADER_WORDS.match(self._buffer)[0]  # type: ignore[index]
            rest = self._buffer[len(header) :]
        self._buffer = rest
        self._enter(_Place.THOUGHT if f"{CHANNEL}analysis" in header else _Place.CONTENT)
        recipient = _RECIPIENT.search(header)
        self._recipient = recipient[1] if recipient and self._reads_calls else ""
        return True

    def _read_body(self, parsed: Parsed, is_last: bool) -> bool:
        end = _END.search(self._buffer)
        if end or is_last:
            length = end.start() if end else len(self._buffer)
        elif self._recipient:
            return False
        else:
            length = len(self._buffer) - max(count_partial(self._buffer, marker) for marker in _ENDS)
        text = self._buffer[:length]
        self._buffer = self._buffer[end.end() if end else length :]
        if self._recipient and (end or text) and (calls := read_named_call(self._recipient, text)):
            parsed.calls += calls
        else:
            self._write(parsed, text)
        if end:
            self._place = _Place.HEADER
            self._recipient = ""
        return end is not None

    def _enter(self, place: _Place) -> None:
        self._place = place
        self._gap = "\n" if place in self._written else ""

    def _write(self, parsed: Parsed, text: str) -> None:
        if not text:
            return
        if self._place is _Place.THOUGHT:
            parsed.reasoning += self._gap + text
        else:
            parsed.content += self._gap + text
        self._written.add(self._place)
        self._gap = ""
