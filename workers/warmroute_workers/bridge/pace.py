"""How often a bridge looks at its server. In a large fleet it does so more rarely, but for the load of a busy one.

Little is learnt later for that: a failed call checks the server's health at once, and a gap in its events is replayed.
"""

import asyncio
import time
from collections.abc import Callable

from warmroute_proto.link.channel import on_grid

_SERVERS_AT_FULL_PACE = 40
_MOST_STRETCH = 5.0
"""A look a second then becomes one in five. No real server restarts that fast, and a lease lasts twice as long."""


class Pace:
    def __init__(self, count_servers: Callable[[], int]) -> None:
        self._resting: set[_Pause] = set()
        """The pauses whose look was not needed when they last asked."""
        self._count_servers = count_servers

    def stretch(self) -> float:
        """How many times as long as usual a pause may be."""
        return max(1.0, min(self._count_servers() / _SERVERS_AT_FULL_PACE, _MOST_STRETCH))

    def wake(self) -> None:
        """Call this once a pause's `is_needed` may have turned true."""
        for pause in [pause for pause in self._resting if pause.is_needed()]:
            pause.shorten()

    async def pause(self, seconds: float, is_needed: Callable[[], bool], *, idle_seconds: float = 0.0) -> None:
        """For `seconds` if a look is needed by then. Otherwise for `idle_seconds`, or else `seconds`, stretched."""
        stretch = self.stretch()
        if stretch == 1:
            await asyncio.sleep(on_grid(seconds))
            return
        pause = _Pause(self._resting, seconds, max(seconds, stretch * (idle_seconds or seconds)), is_needed)
        try:
            await pause.end
        finally:
            pause.stop()


class _Pause:
    """Most requests of a large fleet find their server at rest, so cutting a long wait short wakes no task."""

    def __init__(
        self, resting: set["_Pause"], short_seconds: float, long_seconds: float, is_needed: Callable[[], bool]
    ) -> None:
        self.is_needed = is_needed
        self._loop = asyncio.get_running_loop()
        self.end: asyncio.Future[None] = self._loop.create_future()
        self._resting = resting
        self._short_seconds = short_seconds
        self._due_at = time.monotonic() + long_seconds
        self._timer: asyncio.TimerHandle | None = None
        if is_needed():
            self.shorten()
        else:
            self._rest()

    def shorten(self) -> None:
        self.stop()
        self._timer = self._loop.call_later(on_grid(self._short_seconds), self._end_or_rest)

    def stop(self) -> None:
        self._resting.discard(self)
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _rest(self) -> None:
        self._resting.add(self)
        self._timer = self._loop.call_later(on_grid(self._due_at - time.monotonic()), self._finish)

    def _end_or_rest(self) -> None:
        if self.is_needed() or time.monotonic() >= self._due_at:
            self._finish()
        else:
            self._rest()

    def _finish(self) -> None:
        self.stop()
        if not self.end.done():  # Its task may just have been cancelled.
            self.end.set_result(None)
