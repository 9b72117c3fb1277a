"""Splits a model's answer into reasoning, content and tool calls, as it arrives.

The result does not depend on how the text was cut: whatever might still become a marker or a call is held back.
What looks like a call but does not parse is returned as content, so no output is lost.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from warmroute_router.chat.calls import Call, read_json_calls, read_mistral_calls, read_xml_call
from warmroute_router.dialects import CALL_CLOSE, CALL_OPEN
from warmroute_router.request import OutputFormat, Thinking

PYTHON_TAG = "<|python_tag|>"

_BARE_CALL_STARTS = tuple(tag + key for tag in ("", PYTHON_TAG) for key in ('{"name"', '{"type"'))


@dataclass
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class OutputParser:
    """Each state consumes what it can of the buffer, and returns whether another state should go on."""

    def __init__(self, output_format: OutputFormat) -> None:
        self._tools = output_format.tools
        self._dialect = output_format.dialect
        self._reads_bare_calls = output_format.reads_bare_calls and bool(self._tools)
        self._buffer = ""
        self._searched = 0
        """How much of the buffer is known to hold no end of the open call."""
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
        marker = self._dialect.think_open
        if text.startswith(marker):
            return self._go_on(self._in_thought, text[len(marker) :])
        if marker.startswith(text) and not is_last:
            return False
        self._state = self._at_answer
        return True

    def _in_thought(self, parsed: Parsed, is_last: bool) -> bool:
        marker = self._dialect.think_close
        thought, rest = self._take_until(marker, is_last)
        parsed.reasoning += thought
        return rest is not None and self._go_on(self._at_answer, rest[len(marker) :])

    def _at_answer(self, parsed: Parsed, is_last: bool) -> bool:
        """Llama's calls have no marker: the whole answer is their JSON."""
        start = "".join(self._buffer.lstrip()[:64].split())
        if self._reads_bare_calls and any(start.startswith(s) or s.startswith(start) for s in _BARE_CALL_STARTS):
            if not is_last:
                return False
            calls = read_json_calls(self._buffer.strip().removeprefix(PYTHON_TAG))
            if calls and all(call.name in self._tools for call in calls):
                parsed.calls += calls
                self._buffer = ""
        self._state = self._in_content
        return True

    def _in_content(self, parsed: Parsed, is_last: bool) -> bool:
        if not self._tools:
            parsed.content, self._buffer = parsed.content + self._buffer, ""
            return False
        content, rest = self._take_until(self._dialect.call_open, is_last)
        parsed.content += content
        if rest is not None:
            self._state = self._in_call if self._dialect.call_open == CALL_OPEN else self._in_last_calls
        return rest is not None

    def _in_call(self, parsed: Parsed, is_last: bool) -> bool:
        """The closing marker may also stand inside a string, or be missing at the very end."""
        text = self._buffer
        start = text.index(CALL_OPEN) + len(CALL_OPEN)
        while True:
            end = text.find(CALL_CLOSE, self._searched)
            if end < 0 and not is_last:
                self._searched = max(self._searched, len(text) - len(CALL_CLOSE))
                return False
            body = text[start : None if end < 0 else end].strip()
            calls = read_json_calls(body) or read_xml_call(body, self._tools)
            if calls or end < 0:
                break
            self._searched = end + 1
        self._searched = 0
        if calls:
            parsed.calls += calls
            return self._go_on(self._in_content, "" if end < 0 else text[end + len(CALL_CLOSE) :])
        # A broken call is content, and a good one may still follow it.
        parsed.content += text[:start]
        self._buffer = text[start:]
        self._state = self._in_content
        return True

    def _in_last_calls(self, parsed: Parsed, is_last: bool) -> bool:
        """Mistral's calls have no closing marker, and end the answer."""
        if is_last:
            calls = read_mistral_calls(self._buffer)
            parsed.calls += calls
            parsed.content += "" if calls else self._buffer
            self._buffer = ""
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
            end = len(text[: found if found >= 0 else len(text) - count_partial(text, marker)].rstrip())
        self._buffer = text[end:]
        return text[:end], text[found:] if found >= 0 else None


def count_partial(text: str, marker: str) -> int:
    """How many characters at the end of `text` could begin `marker`."""
    return next((size for size in range(len(marker) - 1, 0, -1) if text.endswith(marker[:size])), 0)
