"""The order of the prompts that wait at the router.

Rules:

- A lower `priority` goes first, as in vLLM.
- Within one priority, short work goes before long, which lowers the mean wait. Each waiter is *due* at its arrival
  plus a multiple of its prefill time, and the earliest due goes first. So none that comes after that can pass it.
- A waiter rises by one priority for every `PATIENCE_SECONDS` that it is past due, so low priorities end too.
- A prompt is *cold* if no worker holds half of it. Under overload, starting every cold one would evict the
  conversations that are under way. So once cold prompts fall due while warm ones keep coming, they are *rationed*:
  each that is sent makes the next due later, and until then none passes a prompt that waits for the same worker.
  Those that pass the first of them do not put that one off, or a large one would never be overdue.
- Each account has a line of its own in that order. Lines take turns by their positions in fairness.py, but one that has
  been passed over for `PATIENCE_SECONDS` goes first. Lines that heed each other's priorities are as one, until a waiter
  is overdue.
"""

import heapq
import itertools
import math
from bisect import bisect_left, insort
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from warmroute_router.placement.fairness import Fairness
from warmroute_router.placement.offers import Candidate, Offer
from warmroute_router.placement.tickets import Ticket
from warmroute_router.placement.worker_state import WorkerState
from warmroute_router.tenants import Stake

PATIENCE_SECONDS = 30.0

FRONT_WAITERS = 32
"""Work that is done for each waiter is done for this many at most, so that a long line costs no more."""

_SLACK = 20
"""A waiter lets shorter work pass for this many times its own prefill time."""

_RATION = 20
"""Rationed prompts still get one part in this many of the workers' time, and all that warm ones leave."""

_SOLE = Stake("", heeds_priorities=True)


@dataclass(eq=False)
class Share:
    """The prompts of one request that are bound for one worker, in the order in which they must be sent."""

    worker: WorkerState
    offers: dict[Ticket, Offer]
    seconds: float
    """The prefill of those that are left."""


@dataclass(eq=False)
class _Queue:
    """One account's cold waiters of one priority, or all its others."""

    key: tuple[int, bool]
    waiters: list["Waiter"] = field(default_factory=list)
    rationed_until: float = -math.inf
    first_due_at: float = -math.inf
    """What `rationed_until` was when the waiter before the first one left."""


@dataclass(eq=False, frozen=True)
class Waiter:
    work: Candidate | Share
    priority: int
    turn: tuple[float, int]
    """When it is due unless it is rationed, and a number that keeps equals in order."""
    account: str
    seconds: float
    """Its prefill, as expected when it came."""
    is_cold: bool
    queue: _Queue

    @property
    def due_at(self) -> float:
        queue = self.queue
        is_first = queue.waiters and queue.waiters[0] is self
        return max(self.turn[0], min(queue.first_due_at, queue.rationed_until) if is_first else queue.rationed_until)

    def is_rationed(self, now: float) -> bool:
        return now < self.queue.rationed_until

    def priority_at(self, now: float) -> int:
        return self.priority - int(max(0.0, now - self.due_at) // PATIENCE_SECONDS)

    def is_overdue(self, now: float) -> bool:
        return now - self.due_at >= PATIENCE_SECONDS


_turn = attrgetter("turn")


class _Line:
    """One account's waiters."""

    def __init__(self, stake: Stake) -> None:
        self.stake = stake
        self.queues: dict[tuple[int, bool], _Queue] = {}
        self.warm_at = -math.inf
        """When a warm prompt last came."""

    @property
    def due_at(self) -> float:
        return min([queue.waiters[0].due_at for queue in self.queues.values()])

    def remove(self, waiter: Waiter) -> None:
        waiters = waiter.queue.waiters
        if waiter is waiters[0]:
            waiter.queue.first_due_at = waiter.queue.rationed_until
        del waiters[bisect_left(waiters, waiter.turn, key=_turn)]
        if not waiters:
            del self.queues[waiter.queue.key]

    def in_order(self, now: float) -> Iterator[Waiter]:
        copies = [queue.waiters.copy() for queue in self.queues.values()]
        return iter(heapq.merge(*copies, key=lambda waiter: (waiter.priority_at(now), waiter.due_at, waiter.turn)))


class WaitingRoom:
    """Its length is the number of prompts."""

    def __init__(self) -> None:
        self.fairness = Fairness()
        self._lines: dict[str, _Line] = {}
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

    def enter(
        self,
        work: Candidate | Share,
        priority: int,
        arrived_at: float,
        prefill_seconds: float,
        *,
        is_cold: bool = False,
    ) -> None:
        tickets = list(work.offers) if isinstance(work, Share) else [work.ticket]
        stake = tickets[0].prompt.stake or _SOLE
        turn = (arrived_at + _SLACK * prefill_seconds, next(self._numbers))
        line = self._lines.get(stake.account) or self._lines.setdefault(stake.account, _Line(stake))
        line.stake = stake  # Its weight may have been changed.
        if isinstance(work, Candidate) and not is_cold:
            line.warm_at = arrived_at
        queue = line.queues.setdefault((priority, is_cold), _Queue((priority, is_cold)))
        waiter = Waiter(work, priority, turn, stake.account, prefill_seconds, is_cold, queue)
        insort(queue.waiters, waiter, key=_turn)
        self._waiters |= dict.fromkeys(tickets, waiter)
        self.fairness.count_waiting(stake.account, len(tickets))

    def note_sending(self, waiter: Waiter, now: float, workers: int) -> None:
        """Call this before the waiter leaves."""
        if waiter.is_cold and waiter.turn[0] < now < self._lines[waiter.account].warm_at + PATIENCE_SECONDS:
            waiter.queue.rationed_until = now + _RATION * waiter.seconds / workers

    def leave(self, ticket: Ticket) -> None:
        """A share keeps its place until its last prompt has left."""
        waiter = self._waiters.pop(ticket)
        self.fairness.count_waiting(waiter.account, -1)
        if isinstance(waiter.work, Share):
            del waiter.work.offers[ticket]
            if waiter.work.offers:
                return
        line = self._lines[waiter.account]
        line.remove(waiter)
        if not line.queues:
            del self._lines[waiter.account]

    def goes_by_priority(self, now: float) -> bool:
        """Whether priorities count between accounts now."""
        return all(
            line.stake.heeds_priorities and now - line.due_at < PATIENCE_SECONDS for line in self._lines.values()
        )

    def in_order(self, now: float, closed_accounts: Container[str] = ()) -> Iterator[Waiter]:
        """Meanwhile waiters may leave, and accounts may be charged, or closed to skip the rest of their lines."""
        if len(self._lines) == 1:
            (line,) = self._lines.values()
            return itertools.takewhile(lambda waiter: waiter.account not in closed_accounts, line.in_order(now))
        return self._take_turns(now, closed_accounts)

    def front(self, now: float, count: int = FRONT_WAITERS) -> Iterator[Waiter]:
        """About `count` waiters, from the heads of all lines."""
        for line in list(self._lines.values()):
            yield from itertools.islice(line.in_order(now), max(1, count // len(self._lines)))

    def note_computed(self, chain: bytes, worker: WorkerState, now: float) -> None:
        """A prompt has ended and left its blocks. The index was asked about the waiters before that."""
        for waiter in self.front(now):
            if isinstance(waiter.work, Candidate):
                waiter.work.note_computed(chain, worker)

    def _take_turns(self, now: float, closed_accounts: Container[str]) -> Iterator[Waiter]:
        goes_by_priority = self.goes_by_priority(now)
        heads: list[tuple[float, tuple[float, int], Waiter, _Line, Iterator[Waiter], float]] = []

        def line_up(line: _Line, rest: Iterator[Waiter], seconds_ahead: float) -> None:
            if line.queues and line.stake.account not in closed_accounts and (waiter := next(rest, None)):
                rank = waiter.priority if goes_by_priority else self._rank_of(line, seconds_ahead, now)
                heapq.heappush(heads, (rank, waiter.turn, waiter, line, rest, seconds_ahead))

        for line in self._lines.values():
            line_up(line, line.in_order(now), 0.0)
        while heads:
            _, _, waiter, line, rest, seconds_ahead = heapq.heappop(heads)
            yield waiter
            has_stayed = waiter.work.offers if isinstance(waiter.work, Share) else waiter.work.ticket in self
            line_up(line, rest, seconds_ahead + waiter.seconds * bool(has_stayed))

    def _rank_of(self, line: _Line, seconds_ahead: float, now: float) -> float:
        """`seconds_ahead` is the work of its waiters that have had their turn in this walk, and stayed."""
        stake = line.stake
        passed_over_since = max(line.due_at, self.fairness.accounts[stake.account].served_at)
        if not seconds_ahead and now - passed_over_since >= PATIENCE_SECONDS:
            return -math.inf
        return self.fairness.position_of(stake) + seconds_ahead / stake.weight
