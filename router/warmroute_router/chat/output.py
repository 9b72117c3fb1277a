"""Splits a model's answer into reasoning, content and tool calls, as it arrives.

The result does not depend on how the text was cut: whatever might still become a marker or a call is held back.
What looks like a call but does not parse is returned as content, so no output is lost.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, NoReturn

import msgspec

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"

_BARE_CALL_STARTS = tuple(tag + key for tag in ("", PYTHON_TAG) for key in ('{"name"', '{"type"'))
_CALL_SEPARATOR = re.compile(r"[\s;]*")


class Thinking(Enum):
    NEVER = auto()
    MAYBE = auto()
    """The model may open a thought."""
    OPENED = auto()
    """The prompt has opened one."""


@dataclass(frozen=True)
class OutputFormat:
    thinking: Thinking = Thinking.NEVER
    tool_names: frozenset[str] = frozenset()
    """Empty if the answer is not searched for calls."""
    reads_bare_calls: bool = True
    """Off where a grammar binds the marked calls, since bare JSON is free text to that grammar."""


class Call(NamedTuple):
    name: str
    arguments: str


@dataclass
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class OutputParser:
    """Each state consumes what it can of the buffer, and returns whether another state should go on."""

    def __init__(self, output_format: OutputFormat) -> None:
        self._tool_names = output_format.tool_names
        self._reads_bare_calls = output_format.reads_bare_calls and bool(self._tool_names)
        self._buffer = ""
        self._skips_space = output_format.thinking is Thinking.OPENED
        self._state: Callable[[Parsed, bool], bool] = {
            Thinking.NEVER: self._at_answer,
            Thinking.MAYBE: self._at_start,
            Thinking.OPENED: self._in_thought,
        }[output_format.thinking]

    def push(self, text: str, *, is_last: bool) -> Parsed:
        self._buffer += text
        parsed = Parsed()
        while True:
            if self._skips_space:
                self._buffer = self._buffer.lstrip()
                self._skips_space = not self._buffer
            if not self._buffer or not self._state(parsed, is_last):
                return parsed

    def _at_start(self, parsed: Parsed, is_last: bool) -> bool:
        text = self._buffer.lstrip()
        if text.startswith(THINK_OPEN):
            return self._go_on(self._in_thought, text[len(THINK_OPEN) :])
        if THINK_OPEN.startswith(text) and not is_last:
            return False
        self._state = self._at_answer
        return True

    def _in_thought(self, parsed: Parsed, is_last: bool) -> bool:
        thought, rest = self._take_until(THINK_CLOSE, is_last)
        parsed.reasoning += thought
        return rest is not None and self._go_on(self._at_answer, rest[len(THINK_CLOSE) :])

    def _at_answer(self, parsed: Parsed, is_last: bool) -> bool:
        """Llama's calls have no marker: the whole answer is their JSON."""
        start = "".join(self._buffer.lstrip()[:64].split())
        if self._reads_bare_calls and any(start.startswith(s) or s.startswith(start) for s in _BARE_CALL_STARTS):
            if not is_last:
                return False
            if calls := self._parse_bare_calls(self._buffer.strip().removeprefix(PYTHON_TAG)):
                parsed.calls += calls
                self._buffer = ""
        self._state = self._in_content
        return True

    def _in_content(self, parsed: Parsed, is_last: bool) -> bool:
        if not self._tool_names:
            parsed.content, self._buffer = parsed.content + self._buffer, ""
            return False
        content, rest = self._take_until(CALL_OPEN, is_last)
        parsed.content += content
        if rest is not None:
            self._state = self._in_call
        return rest is not None

    def _in_call(self, parsed: Parsed, is_last: bool) -> bool:
        body = self._buffer.lstrip()[len(CALL_OPEN) :]
        # The closing marker may also stand inside a string, or be missing at the very end.
        ends = [match.start() for match in re.finditer(CALL_CLOSE, body)] + [len(body)] * is_last
        for end in ends:
            text = body[:end].strip()
            decoded = _decode(text, 0)
            if decoded and decoded[1] == len(text) and (call := _as_call(decoded[0], text)):
                parsed.calls.append(call)
                return self._go_on(self._in_content, body[end + len(CALL_CLOSE) :])
        if is_last:
            parsed.content, self._buffer = parsed.content + self._buffer, ""
        return False

    def _go_on(self, state: Callable[[Parsed, bool], bool], rest: str) -> bool:
        self._state, self._buffer, self._skips_space = state, rest, True
        return True

    def _take_until(self, marker: str, is_last: bool) -> tuple[str, str | None]:
        """Take the text before `marker` and the white space that leads up to it. Also return the rest, if found."""
        text, found = self._buffer, self._buffer.find(marker)
        if found < 0 and is_last:
            end = len(text)
        else:
            partial = next((size for size in range(len(marker) - 1, 0, -1) if text.endswith(marker[:size])), 0)
            end = len(text[: found if found >= 0 else len(text) - partial].rstrip())
        self._buffer = text[end:]
        return text[:end], text[found:] if found >= 0 else None

    def _parse_bare_calls(self, text: str) -> list[Call]:
        calls, at = [], 0
        while (at := _CALL_SEPARATOR.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            decoded = _decode(text, at)
            call = decoded and _as_call(decoded[0], text[at : decoded[1]])
            if not decoded or not call or call.name not in self._tool_names:
                return []
            calls.append(call)
            at = decoded[1]
        return calls


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _decode(text: str, at: int) -> tuple[Any, int] | None:
    try:
        return json.JSONDecoder(strict=False, parse_constant=_refuse_constant).raw_decode(text, at)
    except (ValueError, RecursionError):
        return None


def _as_call(value: Any, text: str) -> Call | None:
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str) or not name.isprintable():
        return None
    key = "arguments" if "arguments" in value else "parameters"
    arguments = value.get(key, {})
    if isinstance(arguments, str) and (decoded := _decode(arguments, 0)):  # Some models encode them twice.
        arguments = decoded[0]
    if not isinstance(arguments, dict):
        return None
    with suppress(ValueError, KeyError, RecursionError):  # The model's own text keeps every digit of its numbers.
        written = bytes(msgspec.json.decode(text, type=dict[str, msgspec.Raw])[key])
        if written.startswith(b"{"):
            return Call(name, written.decode())
    # Half of an escaped surrogate pair has no UTF-8, so it stays escaped.
    return Call(name, json.dumps(arguments, ensure_ascii=False).encode(errors="backslashreplace").decode())
