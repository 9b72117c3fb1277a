"""Our reading of other routers' placement rules, for comparison. These are not those routers' code.

Like `warm`, each sees the index, its own prompts and the workers' reports. None holds a prompt back, and none pulls.
A token in host memory counts for a fixed share of one on the GPU.
"""

import random
import statistics
from collections.abc import Callable, Sequence

from warmroute_index.hashing import KEY_BYTES
from warmroute_router.placement.loads import Source
from warmroute_router.placement.offers import Offer
from warmroute_router.placement.policies import POLICIES, Policy
from warmroute_router.placement.tickets import Ticket

Rule = Callable[[Ticket, list[Offer]], Sequence[float]]
"""Gives each offer a cost. The lowest wins, and ties are drawn."""

_SMG_LEAST_MATCH, _SMG_BUSY_RATIO, _SMG_BUSY_MARGIN = 0.3, 1.5, 64
_PRECISE_LEAST_MATCH, _PRECISE_BACKLOG_TOKENS = 0.8, 287_000
_DYNAMO_HOST_WEIGHT = 0.75
_LLM_D_HOST_WEIGHT = 0.8


def _smg(ticket: Ticket, offers: list[Offer]) -> list[float]:
    """The longest match, unless it is short or its worker is far busier than the mean. Then the fewest requests."""
    matches = [_indexed_tokens(ticket, offer) for offer in offers]
    loads = [offer.worker.load.sequences for offer in offers]
    longest, mean = max(matches), statistics.fmean(loads)
    costs = [load if match == longest else float("inf") for match, load in zip(matches, loads, strict=True)]
    is_busy = min(costs) > max(_SMG_BUSY_RATIO * mean, mean + _SMG_BUSY_MARGIN)
    return [*loads] if is_busy or longest <= _SMG_LEAST_MATCH * ticket.prompt.tokens else costs


def _dynamo(ticket: Ticket, offers: list[Offer]) -> list[float]:
    """The prefill that the worker would have to do, plus the distinct prompt tokens that it would be decoding from."""
    return [
        _backlog_tokens(offer, ticket.prompt.tokens - _indexed_tokens(ticket, offer, _DYNAMO_HOST_WEIGHT))
        + offer.worker.sent_tokens
        + offer.worker.report.others.context_tokens
        + offer.worker.unpinned_tokens(ticket)
        for offer in offers
    ]


def _llm_d(ticket: Ticket, offers: list[Offer]) -> list[float]:
    """Weighs the share of the prompt that matches, a short queue and a free cache as 3 to 2 to 2."""
    queues = [len(offer.worker.prefills) + bool(offer.worker.report.others.prefill_tokens) for offer in offers]
    longest, spread, costs = max(queues), max(queues) - min(queues), []
    for offer, queue in zip(offers, queues, strict=True):
        member = offer.worker.member
        hashed_tokens = len(ticket.chain_on(member)) // KEY_BYTES * member.layout.hash_unit_tokens
        match = _llm_d_tokens(offer) / max(1, hashed_tokens)
        free = 1 - offer.worker.report.gauges.pinned_tokens / member.cache_tokens
        costs.append(-(3 * match + 2 * ((longest - queue) / spread if spread else 1) + 2 * free))
    return costs


def _llm_d_precise(ticket: Ticket, offers: list[Offer]) -> list[float]:
    """The least prefill among the workers that match most of the prompt, unless they are far behind the rest."""
    tokens = ticket.prompt.tokens
    near = [_llm_d_tokens(offer) >= _PRECISE_LEAST_MATCH * tokens for offer in offers]
    queues = [offer.worker.load.prefill_tokens for offer in offers]
    near_queues = [queue for queue, is_near in zip(queues, near, strict=True) if is_near]
    takes_any = not near_queues or min(near_queues) > min(queues) + _PRECISE_BACKLOG_TOKENS
    return [
        _backlog_tokens(offer, tokens - _llm_d_tokens(offer)) if is_near or takes_any else float("inf")
        for offer, is_near in zip(offers, near, strict=True)
    ]


def _lmetric(ticket: Ticket, offers: list[Offer]) -> list[float]:
    """The prefill that the worker would have to do, times the requests that it would have."""
    return [
        _backlog_tokens(offer, ticket.prompt.tokens - _indexed_tokens(ticket, offer))
        * (offer.worker.load.sequences + 1)
        for offer in offers
    ]


def _indexed_tokens(ticket: Ticket, offer: Offer, host_weight: float = 1.0) -> float:
    """The match by the workers' events alone. A rule that has no weight of its own is given the tier in full."""
    worker = offer.worker
    device_units = ticket.match.units.get(worker.report.worker_id, 0)
    host_units = ticket.match.units.get(worker.holder_id, 0) - device_units
    return (device_units + host_weight * host_units) * worker.member.layout.hash_unit_tokens


def _llm_d_tokens(offer: Offer) -> float:
    """llm-d also counts the prompts that it has just sent."""
    return offer.matched_tokens - (1 - _LLM_D_HOST_WEIGHT) * offer.loaded_tokens.get(Source.HOST, 0)


def _backlog_tokens(offer: Offer, uncached_tokens: float) -> float:
    return offer.worker.load.prefill_tokens + uncached_tokens


PEER_RULES: dict[str, Rule] = {
    "smg": _smg,
    "dynamo": _dynamo,
    "llm-d": _llm_d,
    "llm-d-precise": _llm_d_precise,
    "lmetric": _lmetric,
}
POLICY_NAMES = (*POLICIES, *PEER_RULES)


def make_policy(name: str, rng: random.Random) -> Policy:
    if name in POLICIES:
        return POLICIES[name]

    def choose(ticket: Ticket, offers: list[Offer], turn: int) -> Offer:
        costs = PEER_RULES[name](ticket, offers)
        lowest = min(costs)
        return rng.choice([offer for offer, cost in zip(offers, costs, strict=True) if cost == lowest])

    return Policy(choose)
