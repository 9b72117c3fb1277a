"""The rules for picking one of a prompt's offers."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from warmroute_router.placement.offers import Offer
from warmroute_router.placement.tickets import Ticket


class Policy(NamedTuple):
    choose: Callable[[Ticket, list[Offer], int], Offer]
    """Picks among priced offers. The number counts the prompts placed so far."""
    goes_by_price: bool = False
    """Only then do prompts wait at the router, and a large fleet is priced in part."""


def _cheapest(ticket: Ticket, offers: list[Offer], turn: int) -> Offer:
    if len(offers) == 1:
        return offers[0]
    # Among equals, new prefixes take turns, so that every cache keeps its blocks equally long.
    return min(offers, key=lambda offer: (offer.price and offer.price.total_seconds, offer.worker.last_cold_at))


def _round_robin(ticket: Ticket, offers: list[Offer], turn: int) -> Offer:
    return offers[turn % len(offers)]


POLICIES: Mapping[str, Policy] = {"warm": Policy(_cheapest, goes_by_price=True), "round-robin": Policy(_round_robin)}
