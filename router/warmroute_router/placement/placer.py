"""Chooses a worker for each prompt, and a moment. A state machine without I/O: prompts, reports and the time go in.

Rules:

- A ticket `arrive`s, gets its worker from a later `assign`, and is `release`d exactly where its job ends, by
  whatever path. Load is the sum over live tickets, so it returns to zero.
- A worker's load is this router's exact count plus what the worker reports of other routers.
- A prompt that could not start on its cheapest worker waits here instead of there. Shorter and more urgent prompts
  can then pass it, and it is priced again whenever something changes. followers.py has the one exception.
- The prompts of one request get their workers together and for good, in an order of their own. So neither the
  caller's order nor the timing of the workers changes what is cached.
- No call takes long. A request of many prompts is placed over many calls of `assign`, and others pass it meanwhile.
"""

import math
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from warmroute_index.members import Capability, Member
from warmroute_proto.link.jobs import Report
from warmroute_proto.replies import Usage
from warmroute_router.placement.bookings import Assignment, Bookings
from warmroute_router.placement.followers import call_followers
from warmroute_router.placement.loads import settle_load_speeds
from warmroute_router.placement.offers import Candidate, Offer, PricingRound
from warmroute_router.placement.policies import Policy
from warmroute_router.placement.previews import (
    ORDERING_OFFERS,
    Preview,
    Rehearsal,
    Steps,
    cost_of_placing,
    in_own_order,
    take_turn,
)
from warmroute_router.placement.speeds import FleetSpeeds, settle_speeds
from warmroute_router.placement.splitting import Split, book_split
from warmroute_router.placement.tickets import Ticket
from warmroute_router.placement.turns import Turns, can_start, open_at
from warmroute_router.placement.waiting import Share, WaitingRoom
from warmroute_router.placement.worker_state import WorkerState
from warmroute_router.request import Prompt

_RECHECK_SECONDS = 1.0

_SPEEDS_SECONDS = 0.1
"""Speeds change slowly, so a busy router compares them only this often."""

_USE_SECONDS = 15.0
"""Long enough to take in the conversations that are between two turns."""


class _Batch(NamedTuple):
    """The prompts of one request, while they are being placed."""

    tickets: dict[Ticket, None]
    """Those that have been neither placed nor released."""
    steps: Steps


class _Outcome(NamedTuple):
    """Of the present call of `assign`."""

    pricing: PricingRound
    assignments: list[Assignment]
    entered: list[Ticket]
    """Those that have come into the waiting room, and may be followers."""


class Placer:
    _outcome: _Outcome

    def __init__(self, policy: Policy, *, pulls: bool = True) -> None:
        self.workers: list[WorkerState] = []
        self.speeds_stretch = 1.0
        """How many times as rarely as usual it compares speeds. A router with many models does so for each."""
        self.wake_at: float | None = None
        """When `assign` wants to be called again if nothing happens before. None while nothing waits."""
        self._members: list[Member] | None = None
        self._policy = policy
        self._pulls = pulls and policy.goes_by_price
        self._arrivals: list[dict[Ticket, None]] = []
        self._batches: deque[_Batch] = deque()
        self._room = WaitingRoom()
        self._bookings = Bookings(policy)
        self._speeds = settle_speeds([], [])
        self._speeds_at = -math.inf

    @property
    def members(self) -> list[Member]:
        """The kinds of worker: one member for all that can run the same prompts. Each change makes a new list."""
        if self._members is None:
            self._members = list({worker.member.kind: worker.member for worker in self.workers}.values())
        return self._members

    @property
    def waiting_prompts(self) -> int:
        return len(self._room) + sum(len(batch.tickets) for batch in self._batches)

    def backlog_seconds(self, now: float) -> float:
        """The prefill that this router's prompts still need, here or on their workers."""
        waiting = sum(waiter.seconds for waiter in self._room.in_order(now))
        return waiting + sum(worker.prefills.seconds_left(now) for worker in self.workers)

    def add_worker(self, member: Member, report: Report) -> WorkerState:
        """Later reports go to the returned state."""
        worker = WorkerState(member, report)
        self._set_workers(sorted([*self.workers, worker], key=lambda w: (len(w.member.name), w.member.name)))
        return worker

    def set_member(self, worker: WorkerState, member: Member) -> None:
        worker.member = member
        self._members = None

    def remove_worker(self, worker: WorkerState) -> None:
        self._set_workers([other for other in self.workers if other is not worker])
        self.place_anew(worker)

    def place_anew(self, worker: WorkerState) -> None:
        """Choose again for the prompts that were waiting for this worker."""
        for share in self._room.shares_of(worker):
            self.arrive(share.offers)
            for ticket in list(share.offers):
                self._room.leave(ticket)

    def arrive(self, tickets: Iterable[Ticket]) -> None:
        """Queue the prompts of one request."""
        self._arrivals.append(dict.fromkeys(tickets))

    def preview(self, tickets: list[Ticket], now: float) -> dict[Ticket, Preview]:
        """Each prompt's offers and the one that it would take, if the request came now. This changes nothing."""
        rehearsal = self.rehearsal(now)
        deque(rehearsal.steps(tickets), maxlen=0)
        return rehearsal.previews

    def rehearsal(self, now: float) -> Rehearsal:
        """For a preview that is made in turns."""
        return Rehearsal(self._bookings, self._pricing_at(now), lists_all=True)

    def assign(self, now: float) -> list[Assignment]:
        """Call this after every change, and at `wake_at`. Jobs must be submitted in the order returned."""
        self.wake_at = None
        if not self._arrivals and not self._room and not self._batches:
            return []
        pricing = self._pricing_at(now)
        _, assignments, entered = self._outcome = _Outcome(pricing, [], [])
        if self._batches:
            self._advance(self._batches.popleft())
        arrivals = self._arrivals
        self._arrivals = []
        for tickets in arrivals:
            if len(tickets) > 1:
                admit = self._admit_together if self._policy.goes_by_price else self._admit_in_order
                self._advance(_Batch(tickets, admit(tickets)))
            elif tickets:
                self._admit(*tickets)
        is_cut_short = False
        if self._room:
            turns = Turns(self._room, self._bookings, pricing)
            turns.call_waiters()
            call_followers(turns, self._room, pricing, entered, assignments + turns.sent)
            assignments += turns.sent
            is_cut_short = turns.is_cut_short
        if is_cut_short or self._batches or self._arrivals:
            self.wake_at = now
        elif self._room:
            moments = [open_at(worker, pricing) for worker in self.workers] + self._room.fairness.guards_end_at()
            self.wake_at = min([now + _RECHECK_SECONDS, *(moment for moment in moments if moment > now)])
        del self._outcome  # It would keep long prompts alive.
        return assignments

    def split(self, ticket: Ticket, offer: Offer, now: float) -> Split | None:
        """Book a prefill leg for a ticket that has just been assigned, if that pays. Release that too in the end."""
        if not offer.worker.member.takes_handoffs:
            return None
        return book_split(ticket, offer, self._bookings, self._pricing_at(now))

    def rebook(self, ticket: Ticket, offer: Offer, now: float) -> None:
        """The ticket's worker is to do other work for it than was booked. It must still be in use."""
        self._bookings.release(ticket, now)
        self._bookings.book(ticket, offer, self._pricing_at(now))

    def prefilled(self, ticket: Ticket, now: float) -> None:
        """Note a prompt's first token. Later calls change nothing."""
        self._bookings.prefilled(ticket, now)
        self._room.fairness.prefilled(ticket)

    def release(self, ticket: Ticket, now: float) -> None:
        for tickets in self._arrivals:
            tickets.pop(ticket, None)
        for batch in self._batches:
            batch.tickets.pop(ticket, None)
        if ticket in self._room:
            self._room.leave(ticket)
        self._room.fairness.release(ticket)
        booking = self._bookings.release(ticket, now)
        if booking and self._room and not booking.load.prefill_tokens:
            self._room.note_computed(booking.chain, booking.worker, now)

    def settle(self, prompt: Prompt, usage: Usage) -> None:
        """Charge a request's account for what it really used. `prompt` is any of its prompts."""
        if self.workers:
            self._room.fairness.settle(prompt, usage, self.workers[0], self._speeds.typical)

    def speeds_at(self, now: float) -> FleetSpeeds:
        """In the order of `workers`."""
        if not 0 <= now - self._speeds_at < _SPEEDS_SECONDS * self.speeds_stretch:
            gauges = [worker.report.gauges for worker in self.workers]
            are_old = [worker.timing_age.is_old(worker.report.gauges.speeds, now) for worker in self.workers]
            self._speeds = settle_speeds(gauges, are_old)
            self._learn_load_speeds(now)
            self._follow_use(now - self._speeds_at)
            self._speeds_at = now
        return self._speeds

    def _learn_load_speeds(self, now: float) -> None:
        loading = [w for w in self.workers if w.member.tiers or w.member.kv_digest or w.member.takes_handoffs]
        for worker in loading:
            worker.loader.follow(worker.report.gauges.tiers, now)
        settle_load_speeds([worker.loader for worker in loading], now)

    def _follow_use(self, seconds: float) -> None:
        kept = math.exp(-abs(seconds) / _USE_SECONDS)
        for worker in self.workers:
            if worker.member.tiers:
                use = worker.load.context_tokens / worker.member.cache_tokens
                worker.recent_use = kept * worker.recent_use + (1 - kept) * use

    def _set_workers(self, workers: list[WorkerState]) -> None:
        self.workers = workers
        self._members = None
        self._speeds_at = -math.inf

    def _pricing_at(self, now: float) -> PricingRound:
        may_pull = self._pulls and any(Capability.PULL in member.capabilities for member in self.members)
        regret = self._bookings.regret.share if may_pull else None
        return PricingRound(self.workers, self.members, self.speeds_at(now), now, regret)

    def _advance(self, batch: _Batch) -> None:
        if batch.tickets and not take_turn(batch.steps):
            self._batches.append(batch)

    def _admit(self, ticket: Ticket) -> None:
        """Send a new prompt, or put it in the waiting room."""
        pricing, assignments, entered = self._outcome
        candidate = Candidate(ticket, pricing.members)
        offers = self._bookings.offers(candidate, pricing)
        offer = self._bookings.choose(ticket, offers)
        if offer and self._policy.goes_by_price and not self._goes_at_once(ticket, offer, pricing):
            seconds = min(pricing.prefill_seconds(ticket, other) for other in offers if other.price)
            is_cold = 2 * offer.best_match_tokens < ticket.prompt.tokens
            self._room.enter(candidate, ticket.prompt.priority, pricing.now, seconds, is_cold=is_cold)
            entered.append(ticket)
        else:
            self._room.fairness.charge(ticket, offer, pricing)
            assignments.append(self._bookings.book(ticket, offer, pricing))

    def _goes_at_once(self, ticket: Ticket, offer: Offer, pricing: PricingRound) -> bool:
        room = self._room
        if not room:
            return can_start(ticket, offer, pricing, room.fairness)
        return room.fairness.passes_a_flood(ticket, offer) and not room.goes_by_priority(pricing.now)

    def _admit_in_order(self, tickets: dict[Ticket, None]) -> Steps:
        for ticket in (yield from in_own_order(list(tickets), self.workers)):
            if ticket in tickets:
                del tickets[ticket]
                self._admit(ticket)
                yield cost_of_placing(self.workers)

    def _admit_together(self, tickets: dict[Ticket, None]) -> Steps:
        """Put each worker's share of a request in the waiting room."""
        first_pricing = self._outcome.pricing
        rehearsal = Rehearsal(self._bookings, first_pricing, lists_all=False)
        yield from rehearsal.steps(list(tickets))
        shares: dict[WorkerState, Share] = {}
        refused = []
        for ticket, (_, offer) in rehearsal.previews.items():
            if offer is None:
                refused.append(ticket)
            else:
                share = shares.setdefault(offer.worker, Share(offer.worker, {}, 0.0))
                share.offers[ticket] = offer
                share.seconds += first_pricing.prefill_seconds(ticket, offer)
            yield ORDERING_OFFERS
        self._outcome.assignments.extend([Assignment(ticket, None) for ticket in refused if ticket in tickets])
        for share in shares.values():
            self._enter(share, tickets, first_pricing.now)

    def _enter(self, share: Share, wanted: dict[Ticket, None], arrived_at: float) -> None:
        """Since the share was planned, its prompts may have been released, and its worker removed."""
        share.offers = {ticket: offer for ticket, offer in share.offers.items() if ticket in wanted}
        if share.worker not in self.workers:
            self.arrive(share.offers)
        elif share.offers:
            first = next(iter(share.offers))
            self._room.enter(share, first.prompt.priority, arrived_at, share.seconds)
            if not share.worker.member.layout.is_plain:
                self._outcome.entered.extend(share.offers)
