"""Decides whether a prompt that has its worker is computed on a prefill server first.

Rules:

- A prompt that is mostly cached on its worker stays whole. A split would bill the other server's hit, and move KV for
  nothing.
- Else it is split if the cheapest prefill server's price and the hand-off cost less than its prefill does here.
  Here it also stalls the sequences that decode, and those that come meanwhile.
- The prefill server keeps the KV only for a lease, and nobody is told when that began. So it counts from the moment
  that the leg is sent, and a leg that would use up half of it is not sent.
"""

from msgspec import Struct
from msgspec.structs import replace

from warmroute_proto.replies import Price
from warmroute_router.placement.bookings import Bookings
from warmroute_router.placement.loads import Source
from warmroute_router.placement.offers import Candidate, Offer, PricingRound
from warmroute_router.placement.tickets import Ticket

LEASE_SECONDS = 20.0
"""vLLM's is 30 s by default. The rest is for the decode leg to get there."""

_HANDOFF_SECONDS = 0.02
"""For a second request, and the start of the transfer."""
_STALL_WEIGHT = 0.25
"""For each sequence that decodes. Servers are set apart for prefill to spare those."""


class Split(Struct, frozen=True):
    leg: Ticket
    """For the prefill server."""
    prefill: Offer
    whole: Offer
    """That of the prompt's own worker, if it computes the prompt itself."""
    tokens: int

    @property
    def waiting(self) -> Offer:
        """The worker's part while the prefill leg runs."""
        return replace(self.whole, predicted_tokens=self.tokens, loaded_tokens={}, peer=None)

    @property
    def receiving(self) -> Offer:
        """Its part once that has ended."""
        lacking_tokens = self.tokens - self.whole.predicted_tokens
        return replace(self.waiting, loaded_tokens={Source.PEER: lacking_tokens}, peer=self.prefill.worker)

    @property
    def billed(self) -> Offer:
        """What the caller is told: the prefill server's hit, on the worker that answers."""
        return replace(self.prefill, worker=self.whole.worker)


def book_split(ticket: Ticket, offer: Offer, bookings: Bookings, pricing: PricingRound) -> Split | None:
    """`offer` is the one that the ticket is booked for. If a split pays, the bookings change to that."""
    split = _find_split(ticket, offer, pricing) if bookings.goes_by_price else None
    if split:
        bookings.book(split.leg, split.prefill, pricing)
        bookings.release(ticket, pricing.now)
        bookings.book(ticket, split.waiting, pricing)
    return split


def _find_split(ticket: Ticket, offer: Offer, pricing: PricingRound) -> Split | None:
    prompt = ticket.prompt
    worker = offer.worker
    if not (offer.price and worker.member.takes_handoffs and _can_split(ticket)):
        return None
    if 2 * offer.predicted_tokens > prompt.tokens:
        return None
    leg_prompt = replace(prompt, sampling=replace(prompt.sampling, max_tokens=1), is_prefill_leg=True)
    leg = Ticket(leg_prompt, ticket.match, may_pull=False)
    servers = [other for other in pricing.workers if other.member.only_prefills]
    priced = [(each, each.price) for each in pricing.offers(Candidate(leg, pricing.members), servers) if each.price]
    if not priced:
        return None
    best, its_price = min(priced, key=lambda each: _until_computed(each[1]))
    if its_price.queue_seconds + pricing.prefill_seconds(leg, best) > LEASE_SECONDS / 2:
        return None
    lacking_tokens = prompt.tokens - offer.predicted_tokens
    handoff_seconds = _HANDOFF_SECONDS + pricing.load_seconds(worker, Source.PEER, lacking_tokens)
    other_sequences = worker.load.sequences - prompt.samples
    stall_seconds = pricing.prefill_seconds(ticket, offer) * (1 + _STALL_WEIGHT * other_sequences)
    if _until_computed(its_price) + handoff_seconds >= _until_computed(offer.price) + stall_seconds:
        return None
    return Split(leg, best, offer, prompt.tokens)


def _can_split(ticket: Ticket) -> bool:
    prompt = ticket.prompt
    is_plain = prompt.samples == 1 and not prompt.skips_cache and prompt.score_from is None
    return is_plain and prompt.sampling.max_tokens > 1 and not prompt.is_moved


def _until_computed(price: Price) -> float:
    """The worker decodes the output and holds the blocks either way."""
    return price.queue_seconds + price.prefill_seconds + price.load_seconds
