"""What one account has spent, here and at other routers, and whether it may spend more. There is no I/O here.

Rules:

- A limit for a minute holds for any 60 seconds, give or take one.
- A router tells the others all that it has spent, never a change. So a lost or repeated message, a flushed Redis and
  a dead router all mend themselves.
- Together, routers may spend `_UNTOLD_PART` of a limit before they have told each other.
- A router that cannot hear the others keeps to an even part of each limit, and to what they had left.
"""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from msgspec import Struct

from warmroute_host.settings import TenantEntry

MINUTE_SECONDS = 60
SILENCE_SECONDS = 10.0
"""A router that has said nothing for so long is dead, and runs no request."""

_SLOT_SECONDS = 2
_UNTOLD_PART = 0.04


class Amounts(NamedTuple):
    """Each is named as its limit is."""

    requests_per_minute: float = 0
    tokens_per_minute: float = 0
    concurrency: float = 0

    @classmethod
    def allowed_by(cls, entry: TenantEntry) -> "Amounts":
        return cls(*[getattr(entry, name) or math.inf for name in cls._fields])


class Refusal(NamedTuple):
    limit_name: str
    limit: int
    seconds: float
    """Until the request would fit. Endless if it never would."""


class Standing(NamedTuple):
    """Where an account stands, for the headers of a reply."""

    limits: Amounts
    left: Amounts
    reset_seconds: float


class Reserved(Protocol):
    """What a request holds of its account's budget."""

    @property
    def standing(self) -> Standing: ...

    def settle(self, used_tokens: int) -> None:
        """This is safe more than once."""


class Notice(Struct, frozen=True, array_like=True):
    """What one router tells the others."""

    running: int
    slots: list[tuple[float, int, int]]
    """For how many seconds each still counts, its requests, and its tokens."""


@dataclass(slots=True, order=True)
class Slot:
    ends_at: float
    requests: int = 0
    tokens: int = 0


class _Spending:
    def __init__(self, slots: Iterable[Slot] = (), running: int = 0) -> None:
        self.slots = deque(sorted(slots))
        self.requests = sum([slot.requests for slot in self.slots])
        self.tokens = sum([slot.tokens for slot in self.slots])
        self.running = running

    def amounts_at(self, now: float) -> Amounts:
        while self.slots and self.slots[0].ends_at <= now:
            slot = self.slots.popleft()
            self.requests -= slot.requests
            self.tokens -= slot.tokens
        return Amounts(self.requests, self.tokens, self.running)

    def slot_at(self, now: float) -> Slot:
        ends_at = round(now / _SLOT_SECONDS) * _SLOT_SECONDS + MINUTE_SECONDS
        if not self.slots or self.slots[-1].ends_at < ends_at:
            self.slots.append(Slot(ends_at))
        return self.slots[-1]

    def add(self, slot: Slot, requests: int, tokens: int) -> None:
        """Nothing happens to a slot that has ended."""
        if self.slots and slot.ends_at >= self.slots[0].ends_at:
            slot.requests += requests
            slot.tokens += tokens
            self.requests += requests
            self.tokens += tokens


class Budget:
    def __init__(self) -> None:
        self.taken = Amounts()
        """Ever, by this router. The last is what runs now."""
        self._told = Amounts()
        self._own = _Spending()
        self._others = _Spending()

    @property
    def is_shared(self) -> bool:
        """Whether other routers have spent any of it."""
        return bool(self._others.slots or self._others.running)

    def is_in_use(self, now: float) -> bool:
        return any(self._own.amounts_at(now))

    def own_with(self, tokens: int, now: float) -> Amounts:
        """What this router would have spent with one more request."""
        requests, spent_tokens, running = self._own.amounts_at(now)
        return Amounts(requests + 1, spent_tokens + tokens, running + 1)

    def find_own_refusal(self, limits: Amounts, own: Amounts, now: float) -> Refusal | None:
        """One that stands whatever the others have spent."""
        if own[0] <= limits[0] and own[1] <= limits[1] and own[2] <= limits[2]:
            return None
        return self.find_refusal(limits, own, now)

    def find_refusal(self, limits: Amounts, own: Amounts, now: float) -> Refusal | None:
        others = self._others.amounts_at(now)
        for at, limit in enumerate(limits):
            if (excess := own[at] + others[at] - limit) > 0:
                slots = sorted([*self._own.slots, *self._others.slots])
                return Refusal(limits._fields[at], int(limit), _seconds_until_freed(slots, at, excess, now))
        return None

    def find_refusal_alone(
        self, limits: Amounts, own: Amounts, tokens: int, routers: int, now: float
    ) -> Refusal | None:
        """For a router that cannot hear the others. Its part always holds one request."""
        self._others.running = 0
        if refusal := self.find_refusal(limits, own, now):
            return refusal
        for at, least in enumerate((1, tokens, 1)):
            if (excess := own[at] - max(limits[at] / routers, least)) > 0:
                seconds = _seconds_until_freed(self._own.slots, at, excess, now)
                return Refusal(limits._fields[at], int(limits[at]), seconds)
        return None

    def left(self, limits: Amounts, now: float) -> Amounts:
        own = self._own.amounts_at(now)
        others = self._others.amounts_at(now)
        return Amounts(*[max(0, limit - own[at] - others[at]) for at, limit in enumerate(limits)])

    def seconds_until_whole(self, now: float) -> float:
        return max(
            [spending.slots[-1].ends_at - now for spending in (self._own, self._others) if spending.slots] or [0]
        )

    def take(self, tokens: int, now: float) -> Slot:
        slot = self._own.slot_at(now)
        self._own.add(slot, 1, tokens)
        self._own.running += 1
        self.taken = Amounts(self.taken[0] + 1, self.taken[1] + tokens, self._own.running)
        return slot

    def give_back(self, slot: Slot, requests: int, tokens: int, now: float) -> None:
        """A request has ended. If it used more than it took, `tokens` is negative, and the rest counts from now."""
        self._own.running -= 1
        self._own.add(slot if tokens >= 0 else self._own.slot_at(now), -requests, -tokens)
        self.taken = Amounts(self.taken[0], self.taken[1] + max(0, -tokens), self._own.running)

    def must_tell(self, limits: Amounts, routers: int) -> bool:
        part = _UNTOLD_PART / routers
        taken = self.taken
        told = self._told
        if taken[0] - told[0] > part * limits[0] or taken[1] - told[1] > part * limits[1]:
            return True
        return max(1, abs(taken[2] - told[2])) > part * limits[2]

    def notice_at(self, now: float) -> Notice:
        self._own.amounts_at(now)
        return Notice(self._own.running, [(slot.ends_at - now, slot.requests, slot.tokens) for slot in self._own.slots])

    def hear(self, told: Amounts, notices: list[tuple[float, Notice]], now: float) -> None:
        """`told` is what `taken` was when our notice left. Each of the others' comes with its age in seconds."""
        self._told = told
        slots = [Slot(now - age + seconds, *spent) for age, notice in notices for seconds, *spent in notice.slots]
        self._others = _Spending(slots, sum([notice.running for age, notice in notices if age < SILENCE_SECONDS]))


def _seconds_until_freed(slots: Iterable[Slot], at: int, excess: float, now: float) -> float:
    """`at` is the place of a limit in `Amounts`."""
    if Amounts._fields[at] == "concurrency":
        return 0
    for slot in slots:
        excess -= (slot.requests, slot.tokens)[at]
        if excess <= 0:
            return slot.ends_at - now
    return math.inf
