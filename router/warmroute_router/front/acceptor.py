"""Takes connections off a port. When open files run short, the rest wait in the kernel's queue.

The event loop's own servers cannot pause. They use up the last file, and then reset all connections that wait.
"""

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from warmroute_host.open_files import RESERVE_FOR_REFUSALS, RESERVE_FOR_UPKEEP, has_files_beyond, lies_in_reserve

_BACKLOG = 2048
_CONNECTIONS_AT_A_TIME = 32


class Acceptor:
    def __init__(
        self, listener: socket.socket, protocol_for: Callable[[bool], asyncio.Protocol], tls: ssl.SSLContext | None
    ) -> None:
        """`protocol_for` is told whether its connection took one of the last open files."""
        self.is_paused = True
        self._listener = listener
        self._protocol_for = protocol_for
        self._tls = tls
        self._loop = asyncio.get_running_loop()
        self._openings: set[asyncio.Task[None]] = set()
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        self.resume_if_there_is_room()

    def resume_if_there_is_room(self) -> None:
        if self.is_paused and has_files_beyond(RESERVE_FOR_UPKEEP):
            self.is_paused = False
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def close(self) -> None:
        self._pause()
        self._listener.close()
        for opening in self._openings:
            opening.cancel()

    def _pause(self) -> None:
        self.is_paused = True
        self._loop.remove_reader(self._listener.fileno())

    def _accept(self) -> None:
        for _ in range(_CONNECTIONS_AT_A_TIME):
            if not has_files_beyond(RESERVE_FOR_UPKEEP):
                self._pause()
                return
            try:
                connection, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:
                self._pause()
                return
            opening = self._loop.create_task(self._open(connection))
            self._openings.add(opening)
            opening.add_done_callback(self._openings.discard)

    async def _open(self, connection: socket.socket) -> None:
        is_crowded = lies_in_reserve(connection.fileno(), RESERVE_FOR_REFUSALS)
        with suppress(OSError):  # The caller has left, or its TLS does not fit.
            await self._loop.connect_accepted_socket(partial(self._protocol_for, is_crowded), connection, ssl=self._tls)
