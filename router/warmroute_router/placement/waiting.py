"""The order of the prompts that wait at the router.

Rules:

- A lower `priority` goes first, as in vLLM.
- Within one priority, short work goes before long, which lowers the mean wait. Each waiter is *due* at its arrival
  plus a multiple of its prefill time, and the earliest due goes first. So none that comes after that can pass it.
- A waiter rises by one priority for every `PATIENCE_SECONDS` that it is past due, so low priorities end too.
"""

import heapq
import itertools
from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

from warmroute_router.placement.offers import Candidate, Offer
from warmroute_router.placement.tickets import Ticket

PATIENCE_SECONDS = 30.0

_SLACK = 20
"""A waiter lets shorter work pass for this many times its own prefill time."""


@dataclass(eq=False)
class Share:
    """The prompts of one request that are bound for one worker, in the order in which they must be sent."""

    offers: dict[Ticket, Offer]
    seconds: float
    """The prefill of those that are left."""


@dataclass(eq=False, frozen=True)
class Waiter:
    work: Candidate | Share
    priority: int
    turn: tuple[float, int]
    """When it is due, and a number that keeps equals in order."""

    def promotions(self, now: float) -> int:
        return int(max(0.0, now - self.turn[0]) // PATIENCE_SECONDS)


_turn = attrgetter("turn")


class WaitingRoom:
    def __init__(self) -> None:
        self._lines: dict[int, list[Waiter]] = {}
        self._numbers = itertools.count()

    def __bool__(self) -> bool:
        return bool(self._lines)

    def enter(self, work: Candidate | Share, priority: int, arrived_at: float, prefill_seconds: float) -> Waiter:
        waiter = Waiter(work, priority, (arrived_at + _SLACK * prefill_seconds, next(self._numbers)))
        insort(self._lines.setdefault(priority, []), waiter, key=_turn)
        return waiter

    def leave(self, waiter: Waiter) -> None:
        line = self._lines[waiter.priority]
        del line[bisect_left(line, waiter.turn, key=_turn)]
        if not line:
            del self._lines[waiter.priority]

    def in_order(self, now: float) -> Iterator[Waiter]:
        """Waiters may leave meanwhile."""
        lines = [line.copy() for line in self._lines.values()]
        return iter(heapq.merge(*lines, key=lambda waiter: (waiter.priority - waiter.promotions(now), waiter.turn)))
