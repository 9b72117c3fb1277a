"""One end of the TCP connection between a router and a worker. gRPC's threads would triple the cost of a message.

Rules:

- Sending never waits. The messages of one turn of the event loop go together.
- Over TCP, each end writes at least once a second, and gives up on a peer that has been silent for too long. Seconds
  are counted by ticks and not by the clock, so that a pause of this process is not held against the peer.
- Messages are handed over as they arrive, without waking a task.
"""

import asyncio
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar, cast

import msgspec

from warmroute_proto.errors import one_line
from warmroute_proto.link import wire
from warmroute_proto.link.outbox import FrameOutbox, Outbox

_GRID_SECONDS = 0.25

_Message = TypeVar("_Message")


def on_grid(seconds: float) -> float:
    """About this long, but to a moment that other timers share. Waking a process costs more than most of its chores."""
    if seconds < 2 * _GRID_SECONDS:
        return seconds
    now = asyncio.get_running_loop().time()
    return round((now + seconds) / _GRID_SECONDS) * _GRID_SECONDS - now


class LinkError(Exception):
    """The connection could not be opened, or has broken."""


class Channel(asyncio.Protocol, Generic[_Message]):
    def __init__(
        self, decoder: msgspec.msgpack.Decoder[list[_Message]], *, max_frame_bytes: int, patience_seconds: int
    ) -> None:
        self.max_frame_bytes = max_frame_bytes
        self.before_write: Callable[[], None] = lambda: None
        """May send what is best worked out at the last moment. Over TCP, it is called at least once a second."""
        self.outbox: Outbox | None = None
        """None while it is not connected."""
        self._decoder, self._patience_seconds = decoder, patience_seconds
        self._loop = asyncio.get_running_loop()
        self._silent_seconds = 0
        self._is_due = False
        self._partial = bytearray()
        self._unread: list[_Message] = []
        self._take: Callable[[list[_Message]], None] = self._keep
        self._news = asyncio.Event()
        self._is_closed = False
        self._fault: Exception | None = None
        self._transport: asyncio.Transport | None = None
        self._ticker: asyncio.TimerHandle | None = None

    def send(self, message: wire.ToWorker | wire.ToRouter) -> None:
        if self.outbox:
            self.outbox.add(message)
            self.wake()

    def wake(self) -> None:
        """Call `before_write` soon, even if nothing is sent."""
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._flush)

    async def receive(self) -> _Message:
        """The next message, for use before `pump`. Raises LinkError."""
        while not self._unread:
            if self._is_closed:
                raise self._fault or LinkError("it closed the connection")
            await self._next_news()
        return self._unread.pop(0)

    async def pump(self, take: Callable[[list[_Message]], None]) -> None:
        """Give all further messages to `take`, until either end closes. Raises LinkError, and whatever `take` does."""
        self._take = take
        try:
            unread, self._unread = self._unread, []
            take(unread)
            while not self._is_closed:
                await self._next_news()
        finally:
            self.close()
        if self._fault:
            raise self._fault

    def close(self) -> None:
        """What was sent still goes out, if the peer takes it within a second."""
        if self.outbox:
            self.outbox.flush()
        self._end(None)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport = cast(asyncio.Transport, transport)
        outbox = FrameOutbox(transport)
        self._ticker = self._loop.call_later(1, self._tick, outbox)
        self.begin(transport, outbox)

    def begin(self, transport: asyncio.Transport, outbox: Outbox) -> None:
        self._transport = transport
        self.outbox = outbox

    def connection_lost(self, error: Exception | None) -> None:
        if self._ticker:
            self._ticker.cancel()
        self._transport = self.outbox = None
        self._end(LinkError(one_line(error)) if error else None)

    def data_received(self, data: bytes) -> None:
        if self._is_closed:
            return
        self._silent_seconds = 0
        self._partial += data
        try:
            for frame in self._whole_frames():
                if not self._is_closed:
                    self._take(self._decode(frame))
        except Exception as error:
            self._end(error)

    def messages_received(self, messages: list[_Message]) -> None:
        """From a peer on this event loop, which needs no frames."""
        if self._is_closed:
            return
        try:
            self._take(messages)
        except Exception as error:
            self._end(error)

    def _whole_frames(self) -> Iterator[memoryview]:
        partial, start = self._partial, 0
        while (body := start + wire.LENGTH_BYTES) <= len(partial):
            end = body + int.from_bytes(partial[start:body], "little")
            if end - start > self.max_frame_bytes:
                raise LinkError(f"it sent what is no frame of at most {self.max_frame_bytes} bytes")
            if end > len(partial):
                break
            yield memoryview(partial)[body:end]
            start = end
        if start:
            self._partial = partial[start:]

    def _decode(self, frame: memoryview) -> list[_Message]:
        try:
            return self._decoder.decode(frame)
        except (ValueError, RecursionError) as error:
            raise LinkError(f"it sent a frame that cannot be read ({one_line(error)[:200]})") from None

    def _keep(self, messages: list[_Message]) -> None:
        self._unread += messages
        self._news.set()

    async def _next_news(self) -> None:
        self._news.clear()
        await self._news.wait()

    def _flush(self) -> None:
        if not self._is_closed:
            self.before_write()
        self._is_due = False
        if self.outbox:
            self.outbox.flush()

    def _tick(self, outbox: FrameOutbox) -> None:
        self._silent_seconds += 1
        if self._silent_seconds > self._patience_seconds:
            self._end(LinkError(f"it has said nothing for {self._patience_seconds} s"))
        else:
            self._ticker = self._loop.call_later(on_grid(1), self._tick, outbox)
            self.before_write()
            if self.outbox:
                outbox.pulse()

    def _end(self, fault: Exception | None) -> None:
        if not self._is_closed:
            self._is_closed, self._fault = True, fault
            self._news.set()
        if self._transport and not self._transport.is_closing():
            if self._ticker:
                self._ticker.cancel()
            self._ticker = self._loop.call_later(1, self._transport.abort)
            self._transport.close()
