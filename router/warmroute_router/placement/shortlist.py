"""In a large fleet, finds the few workers that are worth pricing for a prompt.

The cheapest worker either holds more of the prompt than most, or has less to do than most.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable, Mapping
from heapq import nlargest
from itertools import islice
from operator import itemgetter

from warmroute_router.placement.offers import Candidate, PricingRound
from warmroute_router.placement.worker_state import WorkerState

_SMALL_FLEET = 32
_LEAST_BUSY = 12
_BEST_MATCHES = 8
_NEIGHBOURS = 2

_chain = itemgetter(0)


class Shortlister:
    def __init__(self) -> None:
        # Sorted by chain, so the prompts in flight that share the most with a new one are its neighbours.
        self._sent: list[tuple[bytes, WorkerState]] = []

    def for_copies(self, copies: Mapping[WorkerState, WorkerState]) -> "Shortlister":
        twin = Shortlister()
        if len(copies) > _SMALL_FLEET:
            twin._sent = [(chain, copies.get(worker, worker)) for chain, worker in self._sent]
        return twin

    def note_sent(self, chain: bytes, worker: WorkerState) -> None:
        insort(self._sent, (chain, worker), key=_chain)

    def note_ended(self, chain: bytes, worker: WorkerState) -> None:
        del self._sent[self._sent.index((chain, worker), bisect_left(self._sent, chain, key=_chain))]

    def pick(self, candidate: Candidate, pricing: PricingRound) -> list[WorkerState]:
        """It has a worker that can take the prompt, if the fleet has one."""
        if len(pricing.workers) <= _SMALL_FLEET:
            return pricing.workers
        match = candidate.ticket.match
        holdings = candidate.holdings
        by_load = sorted(pricing.workers, key=pricing.busyness)
        picked = [*islice(filter(candidate.can_use, by_load), _LEAST_BUSY)]
        for units in filter(None, (match.units, match.resume_units)):
            by_match = _by_match(by_load, units)
            picked.append(by_match[0])  # Even if it cannot take the prompt, another may pull from it.
            picked += islice(filter(candidate.can_use, by_match), _BEST_MATCHES)
        for chain in match.chains.values():
            at = bisect_left(self._sent, chain, key=_chain)
            picked += (worker for _, worker in self._sent[max(0, at - _NEIGHBOURS) : at + _NEIGHBOURS])
        # Prompts that ended while this one waited have left blocks, which the index was not asked about.
        picked += nlargest(_NEIGHBOURS, holdings, key=lambda worker: holdings[worker].matched_tokens)
        return [worker for worker in dict.fromkeys(picked) if worker in pricing.speeds]


def _by_match(workers: Iterable[WorkerState], units: Mapping[bytes, int]) -> list[WorkerState]:
    """Equals keep their order."""
    return sorted(workers, key=lambda worker: -units.get(worker.holder_id, 0))
