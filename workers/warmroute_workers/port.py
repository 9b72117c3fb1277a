"""A worker's one port. Routers connect to it, and any HTTP GET there is a health check."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any

from warmroute_proto import wire
from warmroute_proto.channel import Channel

_SILENT_SECONDS = 30
"""Dropping a router's jobs helps none of its callers, so a worker waits longer for it than the other way round."""

_STRANGER_BYTES = 1024
"""All that a caller may send until it has been admitted. So no frame's length can be read as the letters of a GET."""

_HEALTHY = b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"

Serve = Callable[[Channel[wire.ToWorker]], Coroutine[Any, Any, None]]


@asynccontextmanager
async def accept_routers(listener: socket.socket, serve: Serve) -> AsyncIterator[None]:
    """Leaving the block closes the port and every connection."""
    tasks: set[asyncio.Task[None]] = set()

    def begin(caller: _Caller) -> None:
        tasks.add(task := asyncio.create_task(serve(caller)))
        task.add_done_callback(tasks.discard)
        task.add_done_callback(lambda _: caller.close())

    server = await asyncio.get_running_loop().create_server(lambda: _Caller(begin), sock=listener.dup())
    listener.close()
    try:
        yield
    finally:
        server.close()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class _Caller(Channel[wire.ToWorker]):
    def __init__(self, on_connected: Callable[["_Caller"], None]) -> None:
        super().__init__(wire.TO_WORKER, max_frame_bytes=_STRANGER_BYTES, patience_seconds=_SILENT_SECONDS)
        self._on_connected = on_connected
        self._received_bytes = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        # asyncio does this only if a listening socket names its protocol. Otherwise tokens would go in 40 ms bursts.
        with suppress(OSError):
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._on_connected(self)

    def data_received(self, data: bytes) -> None:
        is_probe = not self._received_bytes and data.startswith(b"GET ")
        is_stranger = self.max_frame_bytes == _STRANGER_BYTES
        self._received_bytes += len(data)
        if is_probe and self._transport:
            self._transport.write(_HEALTHY)
            self.close()
        elif is_stranger and self._received_bytes > _STRANGER_BYTES:
            self.close()
        else:
            super().data_received(data)
