"""Finds where a request's prompts would go, by booking them one after another on copies of the workers.

For thousands of prompts that takes seconds. So it goes in *steps*, between which others may have a turn.
"""

import math
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from copy import copy
from itertools import repeat
from typing import TypeVar

from msgspec.structs import replace

from warmroute_router.placement.bookings import Bookings
from warmroute_router.placement.offers import Candidate, Offer, PricingRound
from warmroute_router.placement.splitting import book_split
from warmroute_router.placement.tickets import Ticket
from warmroute_router.placement.worker_state import WorkerState

Preview = tuple[Sequence[Offer], Offer | None]
"""A prompt's offers, and the one that it would take."""

Steps = Iterator[float]
"""Each gives what it has cost, in offers made."""

_TURN_OFFERS = 128
"""About 2 ms."""
_BOOKING_OFFERS = 2
ORDERING_OFFERS = 0.1

_Part = TypeVar("_Part")


def take_turn(steps: Steps) -> bool:
    """Returns whether the last step has been taken."""
    offers = 0.0
    for cost in steps:
        offers += cost
        if offers > _TURN_OFFERS:
            return False
    return True


def cost_of_placing(workers: list[WorkerState]) -> float:
    return len(workers) + _BOOKING_OFFERS


class Rehearsal:
    """It sees the workers as they were when it was made."""

    def __init__(self, bookings: Bookings, pricing: PricingRound, *, lists_all: bool) -> None:
        """With `lists_all`, a preview has an offer of every worker, and splits are tried. Otherwise only the choice."""
        self.previews: dict[Ticket, Preview] = {}
        """In the order of placing."""
        self.prefill_offers: dict[Ticket, Offer] = {}
        """Of the prompts that would be split."""
        copies = {worker: _copy_of(worker) for worker in pricing.workers}
        self._originals = {twin: worker for worker, twin in copies.items()}
        self._bookings = bookings.for_copies(copies)
        self._pricing = pricing.for_copies(copies)
        self._lists_all = lists_all

    def steps(self, tickets: list[Ticket]) -> Steps:
        workers = self._pricing.workers
        for ticket in (yield from in_own_order(tickets, workers)):
            self._try_out(ticket)
            yield cost_of_placing(workers)

    def _try_out(self, ticket: Ticket) -> None:
        pricing = self._pricing
        candidate = Candidate(ticket, pricing.members)
        offers = self._bookings.offers(candidate, pricing)
        chosen = self._bookings.choose(ticket, offers)
        if not self._lists_all:
            offers = []
        elif len(offers) < len(pricing.workers):
            listed = {offer.worker: offer for offer in offers}
            offers = [listed.get(offer.worker, offer) for offer in pricing.offers(candidate, pricing.workers)]
        real = {offer.worker: self._of_original(offer) for offer in offers}
        choice = (real.get(chosen.worker) or self._of_original(chosen)) if chosen else None
        self.previews[ticket] = tuple(real.values()), choice
        self._bookings.book(ticket, chosen, pricing)
        if chosen and self._lists_all and (split := book_split(ticket, chosen, self._bookings, pricing)):
            self.prefill_offers[ticket] = self._of_original(split.prefill)

    def _of_original(self, offer: Offer) -> Offer:
        peer = offer.peer and self._originals[offer.peer]
        return replace(offer, worker=self._originals[offer.worker], peer=peer)


def _copy_of(worker: WorkerState) -> WorkerState:
    """It shares all that a booking leaves alone."""
    twin = copy(worker)
    twin.sent_keys = _with_own_containers(worker.sent_keys)
    twin.prefills = _with_own_containers(worker.prefills)
    twin.loader = _with_own_containers(worker.loader)
    return twin


def _with_own_containers(original: _Part) -> _Part:
    twin = copy(original)
    vars(twin).update({name: copy(value) for name, value in vars(original).items()})
    return twin


def in_own_order(tickets: list[Ticket], workers: list[WorkerState]) -> Generator[float, None, list[Ticket]]:
    """Steps that return the order in which one request's prompts are placed, whatever the caller's.

    Warm ones go before cold ones load their workers. Their holders take turns, so that none looks the busiest.
    """
    worker_ids = [worker.holder_id for worker in workers]
    holders = {}
    ranks = {}
    for ticket in tickets:
        held_units = map(ticket.match.units.get, worker_ids, repeat(0))
        holders[ticket] = max(zip(held_units, range(len(workers)), strict=True), default=(0, 0))
        ranks[ticket] = -holders[ticket][0], -ticket.prompt.tokens, ticket.prompt.token_ids
        yield ORDERING_OFFERS
    seen: Counter[int] = Counter()
    rounds: dict[Ticket, float] = {}
    for ticket in sorted(ranks, key=ranks.__getitem__):
        units, holder = holders[ticket]
        seen[holder] += 1
        rounds[ticket] = seen[holder] if units else math.inf
        yield ORDERING_OFFERS
    return sorted(rounds, key=rounds.__getitem__)
