"""Reads server-sent events from bytes that may be cut anywhere."""

from collections.abc import Iterable

_NEWLINE = ord("\n")
_RETURN = ord("\r")


class EventSplitter:
    def __init__(self) -> None:
        self.rest = b""
        """The start of an event that is not whole yet."""
        self._follows_return = False

    def push(self, chunk: bytes) -> list[bytes]:
        """The events that `chunk` completes, each without its blank line."""
        if _RETURN in chunk or (self._follows_return and chunk):
            chunk = self._with_newlines(chunk)
        text = self.rest + chunk
        at = text.find(_NEWLINE)  # A search for one byte is many times as fast, and a first line may be very long.
        if at < 0:
            self.rest = text
            return []
        events = text[at:].split(b"\n\n")
        events[0] = text[:at] + events[0]
        self.rest = events.pop()
        return events

    def _with_newlines(self, chunk: bytes) -> bytes:
        """A line may also end in CR or in CR LF, and a cut may part those two."""
        if self._follows_return:
            chunk = chunk.removeprefix(b"\n")
        self._follows_return = chunk.endswith(b"\r")
        return chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def split_event(event: bytes) -> tuple[bytes, bytes]:
    """An event's other lines, and its data as one line. A comment has no data."""
    if event.startswith(b"data:"):
        return _split_lines(event) if _NEWLINE in event else (b"", event[5:].strip())
    head, found, data = event.partition(b"\ndata:")
    if _NEWLINE in data:
        return _split_lines(event)
    return head + b"\n" if found else head, data.strip()


def _split_lines(event: bytes) -> tuple[bytes, bytes]:
    """Lines of data are joined by spaces, which mean the same in JSON."""
    lines = event.split(b"\n")
    head = b"".join([line + b"\n" for line in lines if not line.startswith(b"data:")])
    parts = [line[5:].strip() for line in lines if line.startswith(b"data:")]
    return head, b" ".join(filter(None, parts))


def frame_events(events: Iterable[bytes]) -> bytes:
    return b"".join([b"data: %b\n\n" % event for event in events])
