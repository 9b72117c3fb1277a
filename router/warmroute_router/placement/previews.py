"""Finds where a request's prompts would go, by booking them one after another and taking them back."""

import math
from collections import Counter

from warmroute_router.placement.bookings import Bookings
from warmroute_router.placement.offers import Candidate, Offer, PricingRound
from warmroute_router.placement.tickets import Ticket
from warmroute_router.placement.worker_state import WorkerState

Preview = tuple[list[Offer], Offer | None]
"""A prompt's offers, and the one that it would take."""


def try_out(
    tickets: list[Ticket], bookings: Bookings, pricing: PricingRound, *, lists_all: bool
) -> dict[Ticket, Preview]:
    """In the order of placing. With `lists_all`, the offers include those that could not have won."""
    workers = pricing.workers
    booked_before = bookings.booked_so_far
    states_before = [(worker.last_cold_at, worker.turnover, worker.prefills.done_at) for worker in workers]
    previews = {}
    for ticket in in_own_order(tickets, workers):
        candidate = Candidate(ticket, pricing.members)
        offers = bookings.offers(candidate, pricing)
        chosen = bookings.choose(ticket, offers)
        if lists_all and len(offers) < len(workers):
            listed = {offer.worker: offer for offer in offers}
            offers = [listed.get(offer.worker, offer) for offer in pricing.offers(candidate, workers)]
        previews[ticket] = offers, chosen
        bookings.book(ticket, chosen, pricing)
    for ticket in previews:
        bookings.release(ticket, pricing.now)
    bookings.booked_so_far = booked_before
    for worker, state in zip(workers, states_before, strict=True):
        worker.last_cold_at, worker.turnover, worker.prefills.done_at = state
    return previews


def in_own_order(tickets: list[Ticket], workers: list[WorkerState]) -> list[Ticket]:
    """The order in which one request's prompts are placed, whatever the caller's.

    Warm ones go before cold ones load their workers. Their holders take turns, so that none looks the busiest.
    """
    if len(tickets) < 2:
        return tickets
    worker_ids = [worker.report.worker_id for worker in workers]
    holders = {
        ticket: max(((ticket.match.units.get(id_, 0), at) for at, id_ in enumerate(worker_ids)), default=(0, 0))
        for ticket in tickets
    }
    seen: Counter[int] = Counter()
    rounds: dict[Ticket, float] = {}
    for ticket in sorted(holders, key=lambda t: (-holders[t][0], -t.prompt.tokens, t.prompt.token_ids)):
        units, holder = holders[ticket]
        seen[holder] += 1
        rounds[ticket] = seen[holder] if units else math.inf
    return sorted(rounds, key=rounds.__getitem__)
