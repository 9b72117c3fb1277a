"""Finds how many sequences a server runs at once, which vLLM does not say.

It is *full* when two readings in a row show a queue, room in the cache, and as many running as ever. Until it has been,
and again when that is long ago, the figure is somewhat above the most that it has run, so that routers find out.
"""

import math

from warmroute_servers.backend import Reading

_FIRST_SLOTS = 64
_LEAST_SLOTS = 8
"""Fewer than this may just be what one step can prefill."""
_ROOMY_SHARE = 0.9
_TRUSTED_SECONDS = 60.0


class SlotMeter:
    def __init__(self) -> None:
        self.slots = 0
        """0 while the server does not tell of its queue."""
        self._most_running = 0
        self._seemed_full = False
        self._full_at = -math.inf

    def take(self, reading: Reading, now: float) -> None:
        if reading.waiting is None:
            return
        most = max(self._most_running, reading.running)
        seems_full = reading.waiting > 0 and reading.running == most >= _LEAST_SLOTS
        seems_full &= reading.pinned_share < _ROOMY_SHARE
        if most > self._most_running:
            self._full_at = -math.inf
        elif seems_full and self._seemed_full:
            self._full_at = now
        self._most_running = most
        self._seemed_full = seems_full
        if now - self._full_at < _TRUSTED_SECONDS:
            self.slots = most
        elif self._full_at > -math.inf:
            self.slots = most + most // 4
        else:
            self.slots = max(2 * most, _FIRST_SLOTS)
