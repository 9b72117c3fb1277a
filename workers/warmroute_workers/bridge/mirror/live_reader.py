"""Reads a subscription's messages as they arrive, without waking a task. pyzmq's futures would double the cost.

A ZeroMQ socket's file signals only that a queue has stopped being empty. Asking for the socket's state ends the signal,
and no other comes until the queue has been read to its end.
"""

import asyncio
import math
import time
from collections.abc import Callable
from typing import NoReturn

import zmq

BUSY_SECONDS = 0.005
"""How long a backlog may keep the event loop from its other work."""
_PAUSE_SECONDS = 0.2
"""While no prompt's blocks are awaited, events gather for this long, and then share a call to Redis."""
_HAS_MESSAGE = int(zmq.POLLIN)


class LiveReader:
    def __init__(
        self, socket: zmq.Socket[bytes], take: Callable[[list[bytes]], None], is_awaited: Callable[[], bool]
    ) -> None:
        self._socket = socket
        self._file = socket.fileno()
        self._take = take
        self._is_awaited = is_awaited
        self._loop = asyncio.get_running_loop()
        self._crash: asyncio.Future[NoReturn] = self._loop.create_future()
        self._paused_until = 0.0
        self._alarm: asyncio.TimerHandle | None = None  # Set once a message has come during a pause.
        self._is_running = False

    async def run(self) -> NoReturn:
        """Raises whatever `take` does."""
        self._is_running = True
        self._loop.add_reader(self._file, self._on_signal)
        self._read()
        try:
            await self._crash
        finally:
            self.stop()

    def stop(self) -> None:
        """Call this before the socket is closed."""
        if self._is_running:
            self._is_running = False
            self._loop.remove_reader(self._file)
            self._end_pause()

    def hurry(self) -> None:
        """If messages are being left to gather, take them in now."""
        if self._paused_until:
            self._read(math.inf)

    def resume(self) -> None:
        """Like `hurry`, but a message that has only just come is left to its signal."""
        if self._alarm:
            self._read(math.inf)
        else:
            self._paused_until = 0.0

    def _on_signal(self) -> None:
        left_seconds = self._paused_until - time.monotonic()
        if left_seconds <= 0:
            self._read()
        elif self._has_message() and not self._alarm:
            self._alarm = self._loop.call_later(left_seconds, self._read)

    def _read(self, seconds: float = BUSY_SECONDS) -> None:
        self._end_pause()
        busy_until = time.monotonic() + seconds
        has_read = False
        try:
            while self._is_running and self._has_message():
                if time.monotonic() > busy_until:
                    self._loop.call_soon(self._on_signal)
                    return
                self._take(self._socket.recv_multipart(zmq.NOBLOCK))
                has_read = True
        except Exception as error:
            self.stop()
            if not self._crash.done():
                self._crash.set_exception(error)
            return
        if has_read and not self._is_awaited():
            self._paused_until = time.monotonic() + _PAUSE_SECONDS

    def _has_message(self) -> bool:
        return bool(int(self._socket.get(zmq.EVENTS)) & _HAS_MESSAGE)

    def _end_pause(self) -> None:
        self._paused_until = 0.0
        if self._alarm:
            self._alarm.cancel()
            self._alarm = None
