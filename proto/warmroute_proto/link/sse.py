"""Reads server-sent events from bytes that may be cut anywhere."""

from collections.abc import Iterable


class EventSplitter:
    def __init__(self) -> None:
        self.rest = b""
        """The start of an event that is not whole yet."""

    def push(self, chunk: bytes) -> list[bytes]:
        """The events that `chunk` completes, each without its blank line."""
        text = self.rest + chunk
        *events, self.rest = (text.replace(b"\r\n", b"\n") if b"\r" in text else text).split(b"\n\n")
        return events


def split_event(event: bytes) -> tuple[bytes, bytes]:
    """What stands before an event's one line of data, and that data. A comment has none."""
    if event.startswith(b"data:"):
        return b"", event[5:].strip()
    head, found, data = event.partition(b"\ndata:")
    return head + b"\n" if found else head, data.strip()


def frame_events(events: Iterable[bytes]) -> bytes:
    return b"".join([b"data: %b\n\n" % event for event in events])
