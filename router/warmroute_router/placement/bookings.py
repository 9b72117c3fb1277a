"""Chooses among a prompt's offers, and counts the prompt as load on its worker until it is released."""

import math
from collections.abc import Mapping

from msgspec import Struct

from warmroute_proto.link.jobs import Load
from warmroute_router.placement.loads import Source
from warmroute_router.placement.offers import Candidate, Offer, PricingRound
from warmroute_router.placement.policies import Policy
from warmroute_router.placement.regret import Regret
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
    offer: Offer
    due_at: float
    """When its first token would come if it had nothing to load."""


class Bookings:
    def __init__(self, policy: Policy) -> None:
        self.booked_so_far = 0
        self.goes_by_price = policy.goes_by_price
        self._policy = policy
        self._bookings: dict[Ticket, Booking] = {}
        self._shortlister = Shortlister()
        self.regret = Regret()
        self._is_real = True

    def for_copies(self, copies: Mapping[WorkerState, WorkerState]) -> "Bookings":
        """One that goes on from here with each worker's copy, and has no prompt to release."""
        twin = Bookings(self._policy)
        twin.booked_so_far = self.booked_so_far
        twin._is_real = False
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
        uncached_tokens = max(1, prompt.tokens - offer.predicted_tokens)
        load = Load(prompt.samples, uncached_tokens + ticket.delivered_tokens, prompt.samples * prompt.tokens)
        chain = ticket.chain_on(worker.member)
        self._shortlister.note_sent(chain, worker)
        worker.own_load += load
        worker.sent_keys.add(chain)
        worker.prefills.add(ticket, pricing.prefill_seconds(ticket, offer), pricing.now)
        self._bookings[ticket] = Booking(worker, load, chain, offer, worker.prefills.done_at)
        _order_loads(offer, 1)
        if pricing.regret is not None and self._is_real:
            self.regret.note_miss(chain, offer.best_match_tokens, worker.member.layout.hash_unit_tokens)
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
            _order_loads(booking.offer, -1)
            _time_loads(booking, now)

    def release(self, ticket: Ticket, now: float) -> Booking | None:
        """None if the prompt was not booked."""
        booking = self._bookings.pop(ticket, None)
        if booking:
            worker = booking.worker
            worker.own_load -= booking.load
            if booking.load.prefill_tokens:
                _order_loads(booking.offer, -1)
            worker.sent_keys.remove(booking.chain)
            worker.prefills.discard(ticket, now)
            self._shortlister.note_ended(booking.chain, worker)
        return booking


def _order_loads(offer: Offer, sign: int) -> None:
    for source, tokens in offer.loaded_tokens.items():
        offer.worker.loader.ordered_tokens[source] += sign * tokens
    if offer.peer:
        offer.peer.loader.serving_tokens += sign * offer.loaded_tokens[Source.PEER]


def _time_loads(booking: Booking, now: float) -> None:
    """A late first token is put down to the slowest source that the prompt used, unless the worker times that."""
    loader = booking.worker.loader
    peer = booking.offer.peer
    if peer and peer.member.forwards and peer.member.address not in loader.met_peers:
        loader.met_peers.add(peer.member.address)  # Their handshake can take seconds, and happens only once.
    elif booking.offer.loaded_tokens:
        *faster, (source, tokens) = booking.offer.loaded_tokens.items()
        faster_seconds = sum(count * loader.token_seconds.get(other, 0.0) for other, count in faster)
        if not loader.meters[source].is_self_timed:
            loader.meters[source].add(tokens, now - booking.due_at - faster_seconds, now)


def _count_turnover(worker: WorkerState, new_tokens: int, workers: list[WorkerState]) -> None:
    fading = math.exp(-new_tokens / sum([other.member.cache_tokens for other in workers]))
    for other in workers:
        other.turnover *= fading
    worker.turnover += new_tokens / worker.member.cache_tokens
