"""Where a link's messages gather during one turn of the event loop."""

import asyncio
from typing import Protocol

from warmroute_proto.link import wire

_FRAME_BYTES = 2**20
"""A frame is closed once it has this many, which keeps it well below any limit."""


class Outbox(Protocol):
    def add(self, message: wire.ToWorker | wire.ToRouter) -> None: ...

    def flush(self) -> None:
        """Send what has been added."""


class FrameOutbox:
    """Messages share a frame, since each write wakes the peer."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._unsent: list[bytes] = []
        self._unsent_bytes = 0
        self._has_written = False

    def add(self, message: wire.ToWorker | wire.ToRouter) -> None:
        encoded = wire.encode(message)
        self._unsent.append(encoded)
        self._unsent_bytes += len(encoded)
        if self._unsent_bytes >= _FRAME_BYTES:
            self._write()

    def flush(self) -> None:
        if self._unsent:
            self._write()

    def pulse(self) -> None:
        """Like `flush`, but the peer hears of this end even if there is nothing to send."""
        if self._has_written:  # A caller that has yet to say who it is gets none.
            self._write()

    def _write(self) -> None:
        frame = wire.frame(self._unsent, self._unsent_bytes)
        self._unsent = []
        self._unsent_bytes = 0
        if not self._transport.is_closing():
            self._transport.write(frame)
            self._has_written = True
