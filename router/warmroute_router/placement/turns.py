"""Goes down the line of waiting prompts, and sends those that can start now.

A prompt that stays counts as queued on its cheapest worker, for the prompts behind it.
"""

import math
from collections import Counter
from typing import NamedTuple

from warmroute_router.placement.bookings import Assignment, Bookings
from warmroute_router.placement.fairness import Fairness, slots_of
from warmroute_router.placement.offers import Candidate, Offer, PricingRound
from warmroute_router.placement.tickets import Ticket
from warmroute_router.placement.waiting import FRONT_WAITERS, Share, Waiter, WaitingRoom
from warmroute_router.placement.worker_state import WorkerState

_LEAD_STEPS = 4
_LEAST_LEAD_SECONDS = 0.05
"""A prompt is sent this long before its worker runs out of prefill, so that holding never leaves a worker idle."""

_LEAST_PRICED_WAITERS = 6

_MOST_SENT_FROM_SHARES = 16
"""In one walk. Thousands of one request's prompts could start at once, and sending them would stall every stream."""

_LEAST_PART_SEQUENCES = 256
"""A request's prompts enter a worker in parts of this size, or of all its slots, so that others can go between."""


class _Claim(NamedTuple):
    """Of the first waiter that stays for a worker. A smaller prompt may still go there, unless it is less urgent."""

    account: str
    priority: float


class Turns:
    """One walk down the line."""

    def __init__(self, room: WaitingRoom, bookings: Bookings, pricing: PricingRound) -> None:
        self.sent: list[Assignment] = []
        self.is_cut_short = False
        """Whether more could have been sent."""
        self._sends_left = _MOST_SENT_FROM_SHARES
        self._room = room
        self._bookings = bookings
        self._pricing = pricing
        self._now = pricing.now
        self._open_workers = {worker for worker in pricing.workers if open_at(worker, pricing) <= self._now}
        self._claims: dict[WorkerState, _Claim] = {}
        self._goes_by_priority = room.goes_by_priority(self._now)

    def call_waiters(self) -> None:
        # Pricing a prompt that stays is lost work. A long line gets less of it, so an overloaded router does less.
        most_prices = min(max(_LEAST_PRICED_WAITERS, FRONT_WAITERS**2 // len(self._room)), FRONT_WAITERS)
        if all(map(self._lacks_room, self._room.front(self._now, most_prices))):
            return
        prices = Counter[str]()
        closed_accounts: set[str] = set()
        for waiter in self._room.in_order(self._now, closed_accounts):
            if self._pricing.workers and not self._open_workers:
                break
            if isinstance(waiter.work, Share):
                self._send_what_can_start(waiter)
            elif not self._needs_a_closed_worker(waiter.work) and not self._send_what_can_start(waiter):
                prices[waiter.account] += 1
                if prices[waiter.account] == most_prices or prices.total() >= FRONT_WAITERS:
                    closed_accounts.add(waiter.account)

    def next_of(self, waiter: Waiter) -> Assignment | None:
        """The waiter's next prompt, if it has one left, and where that would go now."""
        work = waiter.work
        if isinstance(work, Share):
            return next((Assignment(ticket, offer) for ticket, offer in work.offers.items()), None)
        if work.ticket not in self._room:
            return None
        offers = self._bookings.offers(work, self._pricing)
        return Assignment(work.ticket, self._bookings.choose(work.ticket, offers))

    def send(self, waiter: Waiter, ticket: Ticket, offer: Offer | None) -> None:
        self._room.fairness.charge(ticket, offer, self._pricing)
        if offer:
            self._room.note_sending(waiter, self._now, len(self._pricing.workers))
        self._room.leave(ticket)
        self.sent.append(self._bookings.book(ticket, offer, self._pricing))
        if offer and isinstance(waiter.work, Share):
            waiter.work.seconds -= self._pricing.prefill_seconds(ticket, offer)

    def _send_what_can_start(self, waiter: Waiter) -> bool:
        """Returns whether the waiter has left."""
        while next_up := self.next_of(waiter):
            offer = next_up.offer
            if offer and not self._has_turn(waiter, next_up.ticket, offer):
                self._keep_waiting(waiter, next_up.ticket, offer)
                return False
            if isinstance(waiter.work, Share):
                if not self._sends_left:
                    self.is_cut_short = True
                    return False
                self._sends_left -= 1
            self.send(waiter, next_up.ticket, offer)
            if offer and open_at(offer.worker, self._pricing) > self._now:
                self._open_workers.discard(offer.worker)
        return True

    def _has_turn(self, waiter: Waiter, ticket: Ticket, offer: Offer) -> bool:
        worker = offer.worker
        if worker not in self._open_workers or self._is_claimed_before(waiter, ticket, worker):
            return False
        if isinstance(waiter.work, Share) and worker.own_load.sequences >= max(slots_of(worker), _LEAST_PART_SEQUENCES):
            return False
        return can_start(ticket, offer, self._pricing, self._room.fairness, is_overdue=waiter.is_overdue(self._now))

    def _is_claimed_before(self, waiter: Waiter, ticket: Ticket, worker: WorkerState) -> bool:
        claim = self._claims.get(worker)
        if claim is None:
            return False
        if claim.account == waiter.account or self._goes_by_priority:
            return waiter.is_rationed(self._now) or waiter.priority_at(self._now) > claim.priority
        return not self._room.fairness.is_modest(ticket, worker)

    def _keep_waiting(self, waiter: Waiter, ticket: Ticket, offer: Offer) -> None:
        work = waiter.work
        worker = offer.worker
        seconds = work.seconds if isinstance(work, Share) else self._pricing.prefill_seconds(ticket, offer)
        self._pricing.count_ahead(worker, seconds, worker.unpinned_tokens(ticket))
        claim = self._claims.setdefault(worker, _Claim(waiter.account, waiter.priority_at(self._now)))
        if not waiter.is_overdue(self._now):
            return
        if ticket.prompt.stake and not self._room.fairness.is_modest(ticket, worker):
            self._claims[worker] = claim._replace(priority=-math.inf)  # The reserve stays open.
        else:
            self._open_workers.discard(worker)

    def _needs_a_closed_worker(self, candidate: Candidate) -> bool:
        candidate.follow(self._pricing.members)
        return candidate.can_use_any(self._pricing.workers) and not candidate.can_use_any(self._open_workers)

    def _lacks_room(self, waiter: Waiter) -> bool:
        """Whether it would surely stay. In a fleet that is out of memory, most walks end here."""
        work = waiter.work
        if isinstance(work, Share):
            return False
        work.follow(self._pricing.members)
        if not work.can_use_any(self._open_workers):
            return False
        fairness = self._room.fairness
        workers = (worker for worker in self._open_workers if fairness.leaves_reserve(work.ticket, worker, self._now))
        if waiter.is_overdue(self._now):
            return not any(workers)
        return not any(
            worker.may_have_room(work.ticket, work.holding_on(worker).predicted_tokens) for worker in workers
        )


def open_at(worker: WorkerState, pricing: PricingRound) -> float:
    """When this router's own prompts leave the worker ready for another."""
    return worker.prefills.done_at - _lead_seconds(worker, pricing)


def can_start(
    ticket: Ticket, offer: Offer, pricing: PricingRound, fairness: Fairness, *, is_overdue: bool = False
) -> bool:
    worker = offer.worker
    if worker.prefills.done_at > pricing.now and open_at(worker, pricing) > pricing.now:
        return False
    if not fairness.leaves_reserve(ticket, worker, pricing.now):
        return False
    if fairness.is_flooding(ticket) and worker.prefills.unstarted_seconds > _lead_seconds(worker, pricing):
        return False  # The worker may be slower than we think. A flood must not pile up there.
    if is_overdue and not worker.prefills:  # Other routers may take every opening, so queue at the worker.
        return True
    if worker.report.others.sequences and _gives_way_to_other_routers(ticket, offer, pricing, fairness):
        return False
    return worker.may_have_room(ticket, offer.predicted_tokens)


def _gives_way_to_other_routers(ticket: Ticket, offer: Offer, pricing: PricingRound, fairness: Fairness) -> bool:
    if fairness.is_light(ticket):  # A flood at another router leaves no opening.
        return False
    worker = offer.worker
    lead_seconds = _lead_seconds(worker, pricing)
    if fairness.is_flooding(ticket) and pricing.prefill_seconds(ticket, offer) > lead_seconds:
        # Theirs may be a light prompt, which this one would hold up by sharing its step. Ours must let them in too.
        return bool(worker.report.others.prefill_tokens or worker.prefills)
    return worker.others_prefill_seconds(pricing.speeds[worker]) > lead_seconds


def _lead_seconds(worker: WorkerState, pricing: PricingRound) -> float:
    load = worker.own_load
    step_seconds = pricing.speeds[worker].decode_seconds(load.sequences, load.context_tokens)
    return max(_LEAD_STEPS * step_seconds, _LEAST_LEAD_SECONDS)
