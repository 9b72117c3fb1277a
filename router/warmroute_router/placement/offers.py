"""Finds what each worker holds of a prompt, and what it would cost there.

Rules:

- Blocks of prompts already sent to a worker count as held there, since the worker makes a prompt wait for them.
- A price uses the true hit. A hybrid worker may match more of a prompt than it can resume from. Running the prompt
  there makes it keep that place, so among the workers with the best true hit, the longest match is preferred.
- Every router sees the same crowded cache. If each moved prompts off it in full, together they would move too many, and
  lose their hits. So a router reacts to memory only by its own share of the sequences in flight.
"""

import math
from collections.abc import Iterable, Mapping

from msgspec import Struct

from warmroute_index.hit_rule import chain_hit_tokens
from warmroute_index.members import Member
from warmroute_proto.link.fit import Fit
from warmroute_proto.replies import Price
from warmroute_router.placement.pricing import Demand, Supply, price
from warmroute_router.placement.sent_chains import common_units
from warmroute_router.placement.speeds import FleetSpeeds
from warmroute_router.placement.tickets import Ticket
from warmroute_router.placement.worker_state import WorkerState
from warmroute_router.request import Prompt


class Offer(Struct, frozen=True):
    worker: WorkerState
    matched_tokens: int
    predicted_tokens: int
    price: Price | None
    """None if the worker cannot take the prompt."""
    guessed_tokens: int = 0
    """The part of `predicted_tokens` that only this router's memory speaks for."""

    @property
    def known_tokens(self) -> int:
        """The prediction that callers are told."""
        return self.predicted_tokens - self.guessed_tokens


class Holding:
    """What one worker holds of one prompt. The index is asked once, so what is sent later is added here."""

    def __init__(self, worker: WorkerState, ticket: Ticket) -> None:
        self.chain = ticket.chain_on(worker.member)
        self.pinned_tokens = 0
        """The start of the prompt that this router's prompts in flight have too."""
        self._layout = worker.member.layout
        self._prompt = ticket.prompt
        worker_id = worker.report.worker_id
        self._kept_units = self._indexed_units = ticket.match.units.get(worker_id, 0)
        self._resume_tokens = ticket.match.resume_units.get(worker_id, 0) * self._layout.hash_unit_tokens
        self._guessed_units = worker.history.guess_units(self.chain, is_blind=not ticket.match.is_answered)
        self._units = 0
        self.guessed_tokens = 0
        self.matched_tokens = self.predicted_tokens = self._resume_tokens
        self.future_hit_tokens = 0
        """The hit of a later prompt, once this one has run."""

    def refresh(self, worker: WorkerState) -> None:
        unit = self._layout.hash_unit_tokens
        sent_units = worker.sent_keys.shared_units(self.chain)
        self.pinned_tokens = sent_units * unit
        units = max(sent_units, self._kept_units)
        if units != self._units:
            self._units = units
            self.future_hit_tokens = chain_hit_tokens(self._layout, self._prompt.reusable_tokens, units * unit)
            # A prompt that is still being computed keeps a window or a state for one that waits for it.
            resumes = self._layout.is_plain or sent_units > self._indexed_units
            self.predicted_tokens = max(self._resume_tokens, self.future_hit_tokens * resumes)
            self.matched_tokens = max(units * unit, self.predicted_tokens)
            self.guessed_tokens = 0
        if self._guessed_units > units:
            hit_tokens = chain_hit_tokens(self._layout, self._prompt.reusable_tokens, self._guessed_units * unit)
            self.guessed_tokens += max(0, hit_tokens - self.predicted_tokens)
            self.predicted_tokens = max(hit_tokens, self.predicted_tokens)
            self.matched_tokens = max(self._guessed_units * unit, self.matched_tokens)

    def keep(self, computed_chain: bytes) -> None:
        """Note a prompt that has ended on the worker, and left its blocks there."""
        self._kept_units = max(self._kept_units, common_units(self.chain, computed_chain))


class Candidate:
    """A ticket, with what each worker that was priced for it holds. `members` are the kinds of worker in use."""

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
        holding = self.holdings.get(worker)
        if holding is None:
            holding = self.holdings[worker] = Holding(worker, self.ticket)
        holding.refresh(worker)
        return holding


class PricingRound:
    """Makes offers at one moment."""

    def __init__(self, workers: list[WorkerState], members: list[Member], speeds: FleetSpeeds, now: float) -> None:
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
        return PricingRound([copies[worker] for worker in self.workers], self.members, self._fleet_speeds, self.now)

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

    def offers(self, candidate: Candidate, workers: list[WorkerState]) -> list[Offer]:
        holdings = {worker: candidate.holding_on(worker) for worker in workers}
        demand = self._demand(candidate.ticket.prompt, holdings)
        return [self._offer(candidate, demand, worker, held) for worker, held in holdings.items()]

    def close_offers(self, candidate: Candidate, workers: list[WorkerState]) -> list[Offer]:
        """Without those workers where the prefill alone costs more than the best hit's whole price."""
        holdings = {worker: candidate.holding_on(worker) for worker in workers}
        demand = self._demand(candidate.ticket.prompt, holdings)
        best = None
        bound_seconds = math.inf
        for worker, held in holdings.items():
            if held.predicted_tokens == demand.best_hit_tokens:
                best = self._offer(candidate, demand, worker, held)
                bound_seconds = best.price.total_seconds if best.price else math.inf
                break
        offers = []
        for worker, held in holdings.items():
            if best and worker is best.worker:
                offers.append(best)
            elif self.speeds[worker].prefill_seconds(held.predicted_tokens, demand.prompt_tokens) <= bound_seconds:
                offers.append(self._offer(candidate, demand, worker, held))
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
        return Demand(prompt.tokens, prompt.sampling.max_tokens, best_hit_tokens, readers, read_share)

    def _offer(self, candidate: Candidate, demand: Demand, worker: WorkerState, held: Holding) -> Offer:
        its_price = self._price(demand, worker, held) if candidate.can_use(worker) else None
        return Offer(worker, held.matched_tokens, held.predicted_tokens, its_price, held.guessed_tokens)

    def _price(self, demand: Demand, worker: WorkerState, holding: Holding) -> Price:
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
        supply = Supply(
            hit_tokens,
            max(0, holding.future_hit_tokens - hit_tokens) if hit_tokens == demand.best_hit_tokens else 0,
            load,
            queue_seconds,
            max(0, wanted_tokens - member.cache_tokens) * self._own_share,
            # A worker that keeps nothing has nothing to evict.
            member.cache_tokens - gauges.used_tokens * member.prefix_caching,
            1 + (worker.turnover - 1) * self._own_share,
        )
        return price(demand, supply, speeds, self._typical)


def _fit_to_ask(ticket: Ticket, members: list[Member]) -> Fit:
    """Room for all of `max_tokens` if any worker has it, so that placement does not cut an output short.

    A request that may fill the context has set no real limit, and must not shun every smaller cache.
    """
    for member in members:
        if ticket.prompt.fit_on(member, ticket.delivered_tokens) is Fit.WHOLE:
            return Fit.WHOLE
    return Fit.SHORT
