"""Time that jumps from one event to the next."""

import heapq
import itertools
from collections.abc import Callable


class Alarm:
    """Calls its function once, at the time that was set last."""

    def __init__(self, clock: "Clock", ring: Callable[[], None]) -> None:
        self._clock, self._ring = clock, ring
        self._at: float | None = None

    def set(self, at: float | None) -> None:
        if at != self._at:
            self._at = at
            if at is not None:
                self._clock.call_at(at, self._check)

    def _check(self) -> None:
        if self._at is not None and self._at <= self._clock.now:
            self._at = None
            self._ring()


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = itertools.count()

    def call_at(self, at: float, function: Callable[[], None]) -> None:
        heapq.heappush(self._events, (at, next(self._numbers), function))

    def run(self) -> None:
        while self._events:
            self.now, _, function = heapq.heappop(self._events)
            function()
