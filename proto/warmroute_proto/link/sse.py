"""Reads server-sent events from bytes that may be cut anywhere."""

from collections.abc import Iterable

from warmroute_proto.errors import UnavailableError

MAX_EVENT_BYTES = 2**28
"""Four times the largest request. An event may repeat its instructions, or list its prompt's ids."""

_NEWLINE = ord("\n")
_RETURN = ord("\r")


class EventSplitter:
    def __init__(self) -> None:
        self.rest: list[bytes] = []
        """The pieces of an event that is not whole yet. Joined as they come, a long one would be copied many times."""
        self._rest_bytes = 0
        self._follows_return = False

    def push(self, chunk: bytes) -> list[bytes]:
        """The events that `chunk` completes, each without its blank line.

        Raises UnavailableError, but only while there is a `rest`.
        """
        if _RETURN in chunk or (self._follows_return and chunk):
            chunk = self._with_newlines(chunk)
        if self.rest:
            if not self._ends_event(chunk):
                self._keep(chunk)
                return []
            chunk = b"".join([*self.rest, chunk])
            self.rest = []
        at = chunk.find(_NEWLINE)  # A search for one byte is many times as fast, and a first line may be very long.
        events = [chunk] if at < 0 else chunk[at:].split(b"\n\n")
        if at > 0:
            events[0] = chunk[:at] + events[0]
        if rest := events.pop():
            self.rest = [rest]
            self._rest_bytes = len(rest)
        return events

    def _ends_event(self, chunk: bytes) -> bool:
        return _NEWLINE in chunk and b"\n\n" in self.rest[-1][-1:] + chunk

    def _keep(self, chunk: bytes) -> None:
        self._rest_bytes += len(chunk)
        if self._rest_bytes > MAX_EVENT_BYTES:
            raise UnavailableError(f"its server sent an event of more than {MAX_EVENT_BYTES} bytes")
        if chunk:
            self.rest.append(chunk)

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
