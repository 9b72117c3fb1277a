"""How often a bridge looks at its server. In a large fleet, one without work is looked at more rarely."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress

from warmroute_proto.link.channel import on_grid

_SERVERS_AT_FULL_PACE = 40
_MOST_STRETCH = 5.0
"""A poll a second then becomes one in five. No real server restarts that fast, and a lease lasts twice as long."""
_BUSY_SECONDS = 2.0
"""After its last work, for the metrics to show that."""


class Pace:
    def __init__(self, count_servers: Callable[[], int], has_work: Callable[[], bool]) -> None:
        self._count_servers = count_servers
        self._has_work = has_work
        self._worked_at = -math.inf
        self._work = asyncio.Event()

    def stretch(self) -> float:
        """How many times as long as usual a pause may be now."""
        stretch = min(self._count_servers() / _SERVERS_AT_FULL_PACE, _MOST_STRETCH)
        if stretch <= 1 or self._has_work() or time.monotonic() - self._worked_at < _BUSY_SECONDS:
            return 1.0
        return stretch

    def note_work(self) -> None:
        self._worked_at = time.monotonic()
        self._work.set()

    async def pause(self, seconds: float, *, idle_seconds: float = 0.0) -> None:
        """Without work, `idle_seconds` are stretched, or else `seconds`. Work that comes cuts that to `seconds`."""
        stretch = self.stretch()
        if stretch > 1:
            self._work.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(on_grid(stretch * (idle_seconds or seconds))):
                    await self._work.wait()
        if stretch == 1 or self._work.is_set():
            await asyncio.sleep(on_grid(seconds))
