"""Chooses among a prompt's offers, and counts the prompt as load on its worker until it is released."""

import math
from collections.abc import Mapping

from msgspec import Struct

from warmroute_proto.link.jobs import Load
from warmroute_router.placement.offers import Candidate, Offer, PricingRound
from warmroute_router.placement.policies import Policy
from warmroute_router.placement.shortlist import Shortlister
from warmroute_router.placement.tickets import Ticket
from warmroute_router.placement.worker_state import WorkerState


class Assignment(Struct, frozen=True):
    ticket: Ticket
    offer: Offer | None
    """None if no worker can take the prompt."""


class Booking(Struct):
    worker: WorkerState
    load: Load
    chain: bytes


class Bookings:
    def __init__(self, policy: Policy) -> None:
        self.booked_so_far = 0
        self._policy = policy
        self._bookings: dict[Ticket, Booking] = {}
        self._shortlister = Shortlister()

    def for_copies(self, copies: Mapping[WorkerState, WorkerState]) -> "Bookings":
        """One that goes on from here with each worker's copy, and has no prompt to release."""
        twin = Bookings(self._policy)
        twin.booked_so_far = self.booked_so_far
        twin._shortlister = self._shortlister.for_copies(copies)
        return twin

    def offers(self, candidate: Candidate, pricing: PricingRound) -> list[Offer]:
        """Those that the policy may choose. A worker that cannot be the cheapest may be left out."""
        if not self._policy.goes_by_price:
            return pricing.offers(candidate, pricing.workers)
        return pricing.close_offers(candidate, self._shortlister.pick(candidate, pricing))

    def choose(self, ticket: Ticket, offers: list[Offer]) -> Offer | None:
        priced = [offer for offer in offers if offer.price]
        return self._policy.choose(ticket, priced, self.booked_so_far) if priced else None

    def book(self, ticket: Ticket, offer: Offer | None, pricing: PricingRound) -> Assignment:
        if offer is None:
            return Assignment(ticket, None)
        self.booked_so_far += 1
        worker = offer.worker
        prompt = ticket.prompt
        uncached_tokens = prompt.tokens - offer.predicted_tokens
        load = Load(prompt.samples, uncached_tokens + ticket.delivered_tokens, prompt.samples * prompt.tokens)
        chain = ticket.chain_on(worker.member)
        self._bookings[ticket] = Booking(worker, load, chain)
        self._shortlister.note_sent(chain, worker)
        worker.own_load += load
        worker.sent_keys.add(chain)
        worker.prefills.add(ticket, pricing.prefill_seconds(ticket, offer), pricing.now)
        if uncached_tokens > offer.predicted_tokens:
            worker.last_cold_at = pricing.now
        _count_turnover(worker, uncached_tokens, pricing.workers)
        return Assignment(ticket, offer)

    def prefilled(self, ticket: Ticket, now: float) -> None:
        booking = self._bookings[ticket]
        if booking.load.prefill_tokens:
            done = Load(prefill_tokens=booking.load.prefill_tokens)
            booking.load -= done
            booking.worker.own_load -= done
            booking.worker.prefills.reach(ticket, now)

    def release(self, ticket: Ticket, now: float) -> Booking | None:
        """None if the prompt was not booked."""
        booking = self._bookings.pop(ticket, None)
        if booking:
            worker = booking.worker
            worker.own_load -= booking.load
            worker.sent_keys.remove(booking.chain)
            worker.prefills.discard(ticket, now)
            self._shortlister.note_ended(booking.chain, worker)
        return booking


def _count_turnover(worker: WorkerState, new_tokens: int, workers: list[WorkerState]) -> None:
    fading = math.exp(-new_tokens / sum([other.member.cache_tokens for other in workers]))
    for other in workers:
        other.turnover *= fading
    worker.turnover += new_tokens / worker.member.cache_tokens
