"""Goes down the line of waiting prompts, and sends those that can start now.

A prompt that stays counts as queued on its cheapest worker, for the prompts behind it.
"""

from warmroute_router.placement.bookings import Assignment, Bookings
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
        # A worker that lacks room for one prompt may take a smaller one, unless that is less urgent.
        self._least_priority: dict[WorkerState, int] = {}

    def call_waiters(self) -> None:
        # Pricing a prompt that stays is lost work. A long line gets less of it, so an overloaded router does less.
        prices_left = min(max(_LEAST_PRICED_WAITERS, FRONT_WAITERS**2 // len(self._room)), FRONT_WAITERS)
        if all(map(self._lacks_room, self._room.front(self._now, prices_left))):
            return
        for waiter in self._room.in_order(self._now):
            if not prices_left or (self._pricing.workers and not self._open_workers):
                break
            if isinstance(waiter.work, Share):
                self._send_what_can_start(waiter)
            elif not self._needs_a_closed_worker(waiter.work) and not self._send_what_can_start(waiter):
                prices_left -= 1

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
        priority = waiter.priority_at(self._now)
        if offer.worker not in self._open_workers or priority > self._least_priority.get(offer.worker, priority):
            return False
        return can_start(ticket, offer, self._pricing, is_overdue=waiter.is_overdue(self._now))

    def _keep_waiting(self, waiter: Waiter, ticket: Ticket, offer: Offer) -> None:
        work = waiter.work
        worker = offer.worker
        seconds = work.seconds if isinstance(work, Share) else self._pricing.prefill_seconds(ticket, offer)
        self._pricing.count_ahead(worker, seconds, worker.unpinned_tokens(ticket))
        self._least_priority.setdefault(worker, waiter.priority_at(self._now))
        if waiter.is_overdue(self._now):
            self._open_workers.discard(worker)

    def _needs_a_closed_worker(self, candidate: Candidate) -> bool:
        candidate.follow(self._pricing.members)
        return candidate.can_use_any(self._pricing.workers) and not candidate.can_use_any(self._open_workers)

    def _lacks_room(self, waiter: Waiter) -> bool:
        """Whether it would surely stay. In a fleet that is out of memory, most walks end here."""
        work = waiter.work
        if isinstance(work, Share) or waiter.is_overdue(self._now):
            return False
        work.follow(self._pricing.members)
        return work.can_use_any(self._open_workers) and not any(
            worker.may_have_room(work.ticket, work.holding_on(worker).predicted_tokens) for worker in self._open_workers
        )


def open_at(worker: WorkerState, pricing: PricingRound) -> float:
    """When this router's own prompts leave the worker ready for another."""
    return worker.prefills.done_at - _lead_seconds(worker, pricing)


def can_start(ticket: Ticket, offer: Offer, pricing: PricingRound, *, is_overdue: bool = False) -> bool:
    worker = offer.worker
    if worker.prefills.done_at > pricing.now and open_at(worker, pricing) > pricing.now:
        return False
    if is_overdue and not worker.prefills:  # Other routers may take every opening, so queue at the worker.
        return True
    if worker.report.others.prefill_tokens and (
        worker.others_prefill_seconds(pricing.speeds[worker]) > _lead_seconds(worker, pricing)
    ):
        return False
    return worker.may_have_room(ticket, offer.predicted_tokens)


def _lead_seconds(worker: WorkerState, pricing: PricingRound) -> float:
    load = worker.own_load
    step_seconds = pricing.speeds[worker].decode_seconds(load.sequences, load.context_tokens)
    return max(_LEAD_STEPS * step_seconds, _LEAST_LEAD_SECONDS)
