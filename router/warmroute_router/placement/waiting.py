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
from warmroute_router.placement.worker_state import WorkerState

PATIENCE_SECONDS = 30.0

FRONT_WAITERS = 32
"""Work that is done for each waiter is done for this many at most, so that a long line costs no more."""

_SLACK = 20
"""A waiter lets shorter work pass for this many times its own prefill time."""


@dataclass(eq=False)
class Share:
    """The prompts of one request that are bound for one worker, in the order in which they must be sent."""

    worker: WorkerState
    offers: dict[Ticket, Offer]
    seconds: float
    """The prefill of those that are left."""


@dataclass(eq=False, frozen=True)
class Waiter:
    work: Candidate | Share
    priority: int
    turn: tuple[float, int]
    """When it is due, and a number that keeps equals in order."""

    def priority_at(self, now: float) -> int:
        return self.priority - int(max(0.0, now - self.turn[0]) // PATIENCE_SECONDS)

    def is_overdue(self, now: float) -> bool:
        return now - self.turn[0] >= PATIENCE_SECONDS


_turn = attrgetter("turn")


class WaitingRoom:
    """Its length is the number of prompts."""

    def __init__(self) -> None:
        self._lines: dict[int, list[Waiter]] = {}
        self._waiters: dict[Ticket, Waiter] = {}
        self._numbers = itertools.count()

    def __len__(self) -> int:
        return len(self._waiters)

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self._waiters

    def waiter_of(self, ticket: Ticket) -> Waiter:
        return self._waiters[ticket]

    def shares_of(self, worker: WorkerState) -> list[Share]:
        works = dict.fromkeys(waiter.work for waiter in self._waiters.values())
        return [work for work in works if isinstance(work, Share) and work.worker is worker]

    def enter(self, work: Candidate | Share, priority: int, arrived_at: float, prefill_seconds: float) -> None:
        waiter = Waiter(work, priority, (arrived_at + _SLACK * prefill_seconds, next(self._numbers)))
        insort(self._lines.setdefault(priority, []), waiter, key=_turn)
        self._waiters |= dict.fromkeys(work.offers if isinstance(work, Share) else [work.ticket], waiter)

    def leave(self, ticket: Ticket) -> None:
        """A share keeps its place until its last prompt has left."""
        waiter = self._waiters.pop(ticket)
        if isinstance(waiter.work, Share):
            del waiter.work.offers[ticket]
            if waiter.work.offers:
                return
        line = self._lines[waiter.priority]
        del line[bisect_left(line, waiter.turn, key=_turn)]
        if not line:
            del self._lines[waiter.priority]

    def in_order(self, now: float) -> Iterator[Waiter]:
        """Waiters may leave meanwhile."""
        lines = [line.copy() for line in self._lines.values()]
        return iter(heapq.merge(*lines, key=lambda waiter: (waiter.priority_at(now), waiter.turn)))

    def front(self, now: float, count: int = FRONT_WAITERS) -> Iterator[Waiter]:
        return itertools.islice(self.in_order(now), count)

    def note_computed(self, chain: bytes, worker: WorkerState, now: float) -> None:
        """A prompt has ended and left its blocks. The index was asked about the waiters before that."""
        for waiter in self.front(now):
            if isinstance(waiter.work, Candidate) and worker in waiter.work.holdings:
                waiter.work.holdings[worker].keep(chain)
