"""How often a bridge looks at its server. In a large fleet it does so more rarely, but for the load of a busy one.

Little is learnt later for that: a failed call checks the server's health at once, and a gap in its events is replayed.
"""

import asyncio
import time
from collections.abc import Callable

from warmroute_proto.link.channel import on_grid

_SERVERS_AT_FULL_PACE = 40
_MOST_STRETCH = 5.0
"""A poll a second then becomes one in five. No real server restarts that fast, and a lease lasts twice as long."""


class Pace:
    def __init__(self, count_servers: Callable[[], int]) -> None:
        self._count_servers = count_servers
        self._news = asyncio.Event()

    def stretch(self) -> float:
        """How many times as long as usual a pause may be."""
        return max(1.0, min(self._count_servers() / _SERVERS_AT_FULL_PACE, _MOST_STRETCH))

    def wake(self) -> None:
        """Call this when a pause's `is_needed` may have turned true."""
        self._news.set()

    async def pause(self, seconds: float, is_needed: Callable[[], bool], *, idle_seconds: float = 0.0) -> None:
        """For `seconds` if a look is needed by then. Otherwise for `idle_seconds`, or else `seconds`, stretched."""
        stretch = self.stretch()
        due_at = time.monotonic() + stretch * (idle_seconds or seconds)
        while True:
            if stretch > 1 and not is_needed():
                self._news.clear()
                try:
                    async with asyncio.timeout(on_grid(due_at - time.monotonic())):
                        await self._news.wait()
                except TimeoutError:
                    return
            await asyncio.sleep(on_grid(seconds))
            if stretch == 1 or is_needed() or time.monotonic() >= due_at:
                return
