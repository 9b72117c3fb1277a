"""Makes each worker's *offer* for a prompt: a plan to get its KV, and what that would cost.

Rules:

- A worker always uses what its own tiers hold. It pulls the rest of the longest copy from a peer only if that lowers
  its price, and computes what is left.
- A price uses the true hit. A hybrid worker may match more of a prompt than it can resume from. Running the prompt
  there makes it keep that place, so among the workers with the best true hit, the longest match is preferred.
- Every router sees the same crowded cache. If each moved prompts off it in full, together they would move too many, and
  lose their hits. So a router reacts to memory only by its own share of the sequences in flight.
"""

import math
from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from warmroute_index.members import Member
from warmroute_proto.link.fit import Fit
from warmroute_proto.link.jobs import Pull
from warmroute_proto.replies import Price
from warmroute_router.placement.holdings import Holding, may_hold, offered_tokens
from warmroute_router.placement.loads import Source
from warmroute_router.placement.pricing import Demand, Supply, price
from warmroute_router.placement.sent_chains import common_units
from warmroute_router.placement.speeds import FleetSpeeds
from warmroute_router.placement.tickets import Standard, Ticket
from warmroute_router.placement.worker_state import WorkerState
from warmroute_router.request import Prompt

_PULL_START_SECONDS = 0.005


class Offer(Struct, frozen=True):
    worker: WorkerState
    matched_tokens: int
    predicted_tokens: int
    price: Price | None
    """None if the worker cannot take the prompt."""
    guessed_tokens: int = 0
    """The part of `predicted_tokens` that only this router's memory speaks for."""
    loaded_tokens: Mapping[Source, int] = {}
    """The parts of `predicted_tokens` that are not on the worker's device yet."""
    peer: WorkerState | None = None
    """The worker to pull from."""
    best_match_tokens: int = 0
    """The longest match on any worker."""

    @property
    def pull(self) -> Pull | None:
        return Pull(self.peer.member.pull_address, self.predicted_tokens) if self.peer else None

    @property
    def known_tokens(self) -> int:
        """The prediction that callers are told."""
        return self.predicted_tokens - self.guessed_tokens


Copy = tuple[int, WorkerState]
"""The hit that a pull would give, and from whom."""


class Candidate:
    """A ticket, with what the workers that were priced for it hold. `members` are the kinds of worker in use."""

    def __init__(self, ticket: Ticket, members: list[Member]) -> None:
        self.ticket = ticket
        self.holdings: dict[WorkerState, Holding] = {}
        self._members = members
        self._least_fit = _fit_to_ask(ticket, members)
        self._is_able: dict[WorkerState, bool] = {}

    def can_use(self, worker: WorkerState) -> bool:
        is_able = self._is_able.get(worker)
        if is_able is None:
            fit = self.ticket.prompt.fit_on(worker.member, self.ticket.delivered_tokens)
            is_able = self._is_able[worker] = fit >= self._least_fit
        return is_able and worker.is_fit_for(self.ticket)

    def can_use_any(self, workers: Iterable[WorkerState]) -> bool:
        return any(map(self.can_use, workers))

    def follow(self, members: list[Member]) -> None:
        """Workers may come, go and change while the prompt waits. Each change makes a new list."""
        if members is not self._members:
            self._members = members
            self._least_fit = _fit_to_ask(self.ticket, members)
            self._is_able = {}

    def holding_on(self, worker: WorkerState) -> Holding:
        holding = self.holdings.get(worker) or self._add_holding(worker)
        holding.refresh(worker)
        return holding

    def note_computed(self, chain: bytes, worker: WorkerState) -> None:
        """Another prompt has ended on the worker, and left its blocks there."""
        if common_units(chain, self.ticket.chain_on(worker.member)):
            (self.holdings.get(worker) or self._add_holding(worker)).keep(chain)

    def find_holders(self, workers: list[WorkerState]) -> dict[WorkerState, Holding]:
        """Without those that plainly hold nothing."""
        return {w: self.holding_on(w) for w in workers if w in self.holdings or may_hold(w, self.ticket.match)}

    def _add_holding(self, worker: WorkerState) -> Holding:
        holding = self.holdings[worker] = Holding(worker, self.ticket)
        return holding


class PricingRound:
    """Makes offers at one moment."""

    def __init__(
        self, workers: list[WorkerState], members: list[Member], speeds: FleetSpeeds, now: float, regret: float | None
    ) -> None:
        """`regret` is None where nothing may be pulled."""
        self.regret = regret
        self.workers = workers
        self.members = members
        self.now = now
        self.speeds = dict(zip(workers, speeds.each, strict=True))
        self._fleet_speeds = speeds
        self._typical = speeds.typical
        self._ahead_seconds: dict[WorkerState, float] = {}
        self._ahead_tokens: dict[WorkerState, int] = {}
        own_sequences = 1
        others_sequences = 0
        for worker in workers:
            own_sequences += worker.own_load.sequences
            others_sequences += worker.report.others.sequences
        self._own_share = own_sequences / (own_sequences + others_sequences)

    def for_copies(self, copies: Mapping[WorkerState, WorkerState]) -> "PricingRound":
        workers = [copies[worker] for worker in self.workers]
        return PricingRound(workers, self.members, self._fleet_speeds, self.now, self.regret)

    def count_ahead(self, worker: WorkerState, prefill_seconds: float, tokens: int) -> None:
        """Note a prompt that waits at the router for this worker. Later offers queue behind it."""
        self._ahead_seconds[worker] = self._ahead_seconds.get(worker, 0.0) + prefill_seconds
        self._ahead_tokens[worker] = self._ahead_tokens.get(worker, 0) + tokens

    def busyness(self, worker: WorkerState) -> tuple[float, int, float]:
        """A rough order of workers, for a fraction of what their prices take to work out."""
        own = worker.own_load
        others = worker.report.others
        tokens = own.prefill_tokens + others.prefill_tokens
        seconds = self._ahead_seconds.get(worker, 0.0) + tokens * self.speeds[worker].prefill_token_seconds
        return seconds, own.context_tokens + others.context_tokens, worker.last_cold_at

    def prefill_seconds(self, ticket: Ticket, offer: Offer) -> float:
        end = ticket.prompt.tokens + ticket.delivered_tokens
        return self.speeds[offer.worker].prefill_seconds(offer.predicted_tokens, end)

    def load_seconds(self, worker: WorkerState, source: Source, tokens: float) -> float:
        return worker.loader.seconds(source, tokens, worker.member.kv_token_bytes, self.speeds[worker])

    def offers(self, candidate: Candidate, workers: list[WorkerState]) -> list[Offer]:
        holdings = {worker: candidate.holding_on(worker) for worker in workers}
        demand = self._demand(candidate.ticket.prompt, holdings)
        copies = self._find_copies(candidate.ticket, workers, holdings)
        return [self._offer(candidate, demand, worker, held, copies) for worker, held in holdings.items()]

    def close_offers(self, candidate: Candidate, workers: list[WorkerState]) -> list[Offer]:
        """Without those workers where the prefill alone costs more than the best hit's whole price."""
        holdings = candidate.find_holders(workers)
        demand = self._demand(candidate.ticket.prompt, holdings)
        copies = self._find_copies(candidate.ticket, workers, holdings)
        copied_tokens = copies[0][0] if copies else 0
        hits = {worker: held.predicted_tokens for worker, held in holdings.items()}
        best = None
        bound_seconds = math.inf
        for worker in workers:
            if hits.get(worker, 0) == demand.best_hit_tokens:
                held = holdings.get(worker) or candidate.holding_on(worker)
                best = self._offer(candidate, demand, worker, held, copies)
                bound_seconds = best.price.total_seconds if best.price else math.inf
                break
        offers = []
        for worker in workers:
            hit_tokens = max(hits.get(worker, 0), copied_tokens)
            if best and worker is best.worker:
                offers.append(best)
            elif self.speeds[worker].prefill_seconds(hit_tokens, demand.prompt_tokens) <= bound_seconds:
                held = holdings.get(worker) or candidate.holding_on(worker)
                offers.append(self._offer(candidate, demand, worker, held, copies))
        return offers

    def _demand(self, prompt: Prompt, holdings: dict[WorkerState, Holding]) -> Demand:
        longest_tokens = best_hit_tokens = readers = 0
        for holding in holdings.values():
            if holding.matched_tokens:
                longest_tokens = max(longest_tokens, holding.matched_tokens)
                best_hit_tokens = max(best_hit_tokens, holding.predicted_tokens)
        for worker, holding in holdings.items():
            if 0 < longest_tokens == holding.pinned_tokens:
                units = longest_tokens // worker.member.layout.hash_unit_tokens
                readers += worker.sent_keys.count_readers(holding.chain, units)
        read_share = 0.0
        if readers:
            read_share = readers * longest_tokens / sum(worker.own_load.context_tokens for worker in self.workers)
        return Demand(prompt.tokens, prompt.sampling.max_tokens, best_hit_tokens, readers, read_share, longest_tokens)

    def _find_copies(
        self, ticket: Ticket, workers: list[WorkerState], holdings: dict[WorkerState, Holding]
    ) -> list[Copy]:
        """The longest first, and among equals the one whose link has the least to do."""
        if self.regret is None or not ticket.may_pull or any(worker.loader.is_trying_link for worker in workers):
            return []
        copies = [
            (offered_tokens(peer, ticket), peer)
            for peer, holding in holdings.items()
            if holding.matched_tokens and peer.meets(Standard.ANSWERING) and peer.member.address not in ticket.failed_at
        ]
        return sorted(copies, key=lambda copy: (-copy[0], copy[1].loader.serving_tokens))

    def _offer(
        self, candidate: Candidate, demand: Demand, worker: WorkerState, held: Holding, copies: list[Copy]
    ) -> Offer:
        if not candidate.can_use(worker):
            return Offer(worker, held.matched_tokens, held.predicted_tokens, None, held.guessed_tokens)
        loaded_tokens = held.loaded_tokens()
        supply = self._supply(demand, worker, held, loaded_tokens)
        own_price = price(demand, supply, self.speeds[worker], self._typical)
        offer = Offer(
            worker,
            held.matched_tokens,
            held.predicted_tokens,
            own_price,
            held.guessed_tokens,
            loaded_tokens,
            best_match_tokens=demand.best_match_tokens,
        )
        for tokens, peer in copies:
            if tokens <= held.predicted_tokens:
                break
            if peer is not worker and worker.member.can_pull_from(peer.member):
                return self._with_pull_if_cheaper(offer, demand, supply, (tokens, peer))
        return offer

    def _with_pull_if_cheaper(self, offer: Offer, demand: Demand, supply: Supply, copy: Copy) -> Offer:
        assert offer.price
        tokens, peer = copy
        worker = offer.worker
        pulled_tokens = tokens - offer.predicted_tokens
        ahead_tokens = max(worker.loader.ordered_tokens[Source.PEER], peer.loader.serving_tokens)
        seconds = _PULL_START_SECONDS + self.load_seconds(worker, Source.PEER, ahead_tokens + pulled_tokens)
        supply = replace(supply, hit_tokens=tokens, seeded_tokens=0, pulled_tokens=pulled_tokens, pull_seconds=seconds)
        its_price = price(demand, supply, self.speeds[worker], self._typical)
        if its_price.total_seconds >= offer.price.total_seconds:
            return offer
        loaded_tokens = {**offer.loaded_tokens, Source.PEER: pulled_tokens}
        return replace(
            offer, predicted_tokens=tokens, price=its_price, guessed_tokens=0, loaded_tokens=loaded_tokens, peer=peer
        )

    def _supply(self, demand: Demand, worker: WorkerState, holding: Holding, loaded: Mapping[Source, int]) -> Supply:
        speeds = self.speeds[worker]
        member = worker.member
        hit_tokens = holding.predicted_tokens
        others = worker.report.others
        gauges = worker.report.gauges
        load = worker.own_load
        queue_seconds = worker.prefills.seconds_left(self.now) + self._ahead_seconds.get(worker, 0.0)
        if others.sequences:
            load += others
            queue_seconds += worker.others_prefill_seconds(speeds)
        pinned_tokens = max(gauges.pinned_tokens, worker.sent_tokens) if load.sequences else 0
        wanted_tokens = pinned_tokens + self._ahead_tokens.get(worker, 0) + demand.prompt_tokens - holding.pinned_tokens
        load_seconds = 0.0
        for source, tokens in loaded.items():
            load_seconds += self.load_seconds(worker, source, worker.loader.ordered_tokens[source] + tokens)
        return Supply(
            hit_tokens,
            max(0, holding.future_hit_tokens - hit_tokens) if hit_tokens == demand.best_hit_tokens else 0,
            load,
            queue_seconds,
            max(0, wanted_tokens - member.cache_tokens) * self._own_share,
            # A worker that keeps nothing has nothing to evict.
            member.cache_tokens - gauges.used_tokens * member.prefix_caching,
            1 + (worker.turnover - 1) * self._own_share,
            self.regret or 0.0,
            worker.recent_use if member.tiers else None,
            load_seconds,
        )


def _fit_to_ask(ticket: Ticket, members: list[Member]) -> Fit:
    """Room for all of `max_tokens` if any worker has it, so that placement does not cut an output short.

    A request that may fill the context has set no real limit, and must not shun every smaller cache.
    """
    for member in members:
        if ticket.prompt.fit_on(member, ticket.delivered_tokens) is Fit.WHOLE:
            return Fit.WHOLE
    return Fit.SHORT
