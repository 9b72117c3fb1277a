"""Finds what each worker holds of a prompt, and what it would cost there.

Rules:

- Blocks of prompts already sent to a worker count as held there, since the worker makes a prompt wait for them.
- A price uses the true hit. A hybrid worker may match more of a prompt than it can resume from. Running the prompt
  there makes it keep that place, so among the workers with the best true hit, the longest match is preferred.
- Every router sees the same crowded cache. If each moved prompts off it in full, together they would move too many, and
  lose their hits. So a router reacts to memory only by its own share of the sequences in flight.
"""

import math
from collections.abc import Iterable

from msgspec import Struct

from warmroute_index.hit_rule import chain_hit_tokens
from warmroute_proto.link.jobs import Speeds
from warmroute_proto.replies import Price
from warmroute_router.placement.pricing import Demand, FleetSpeeds, Supply, price
from warmroute_router.placement.sent_chains import common_units
from warmroute_router.placement.tickets import Ticket
from warmroute_router.placement.worker_state import WorkerState
from warmroute_router.request import Prompt


class Offer(Struct, frozen=True):
    worker: WorkerState
    matched_tokens: int
    predicted_tokens: int
    price: Price | None
    """None if the worker cannot take the prompt."""


class Holding:
    """What one worker holds of one prompt. The index is asked once, so what is sent later is added here."""

    def __init__(self, worker: WorkerState, ticket: Ticket) -> None:
        self.chain = ticket.chain_on(worker.member)
        self.pinned_tokens = 0
        """The start of the prompt that this router's prompts in flight have too."""
        self._layout, self._prompt = worker.member.layout, ticket.prompt
        worker_id, unit = worker.report.worker_id, self._layout.hash_unit_tokens
        self._kept_units = self._indexed_units = ticket.match.units.get(worker_id, 0)
        self._resume_tokens = ticket.match.resume_units.get(worker_id, 0) * unit
        self._units = 0
        self.matched_tokens = self.predicted_tokens = self._resume_tokens
        self.future_hit_tokens = 0
        """The hit of a later prompt, once this one has run."""

    def refresh(self, worker: WorkerState) -> None:
        sent_units, unit = worker.sent_keys.shared_units(self.chain), self._layout.hash_unit_tokens
        self.pinned_tokens = sent_units * unit
        if (units := max(sent_units, self._kept_units)) != self._units:
            self._units = units
            self.future_hit_tokens = chain_hit_tokens(self._layout, self._prompt.reusable_tokens, units * unit)
            # A prompt that is still being computed keeps a window or a state for one that waits for it.
            resumes = self._layout.is_plain or sent_units > self._indexed_units
            self.predicted_tokens = max(self._resume_tokens, self.future_hit_tokens * resumes)
            self.matched_tokens = max(units * unit, self.predicted_tokens)

    def keep(self, computed_chain: bytes) -> None:
        """Note a prompt that has ended on the worker, and left its blocks there."""
        self._kept_units = max(self._kept_units, common_units(self.chain, computed_chain))


class Candidate:
    """A ticket, with what each worker that was priced for it holds."""

    def __init__(self, ticket: Ticket, workers: list[WorkerState]) -> None:
        self.ticket = ticket
        self.holdings: dict[WorkerState, Holding] = {}
        self._workers = workers
        self._room_tokens = _room_to_ask(ticket, workers)
        self._is_able: dict[WorkerState, bool] = {}

    def can_use(self, worker: WorkerState) -> bool:
        if (is_able := self._is_able.get(worker)) is None:
            fits = self._room_tokens <= worker.member.max_sequence_tokens
            is_able = self._is_able[worker] = fits and not self.ticket.prompt.missing_on(worker.member)
        return is_able

    def can_use_any(self, workers: Iterable[WorkerState]) -> bool:
        return any(map(self.can_use, workers))

    def follow(self, workers: list[WorkerState]) -> None:
        """Workers may come and go while the prompt waits. Each change makes a new list."""
        if workers is not self._workers:
            self._workers, self._room_tokens, self._is_able = workers, _room_to_ask(self.ticket, workers), {}

    def holding_on(self, worker: WorkerState) -> Holding:
        if (holding := self.holdings.get(worker)) is None:
            holding = self.holdings[worker] = Holding(worker, self.ticket)
        holding.refresh(worker)
        return holding


class Outlook(Struct):
    """A worker during one round of placing."""

    speeds: Speeds
    ahead_seconds: float = 0.0
    """The prefill of the prompts that wait at the router for it, and come earlier in the line."""
    ahead_tokens: int = 0
    """The room that those need."""


class Market:
    """Makes offers at one moment."""

    def __init__(self, workers: list[WorkerState], speeds: FleetSpeeds, now: float) -> None:
        self.workers, self.now, self._typical = workers, now, speeds.typical
        self.outlooks = dict(zip(workers, map(Outlook, speeds.each), strict=True))
        own_sequences, others_sequences = 1, 0
        for worker in workers:
            own_sequences += worker.own_load.sequences
            others_sequences += worker.report.others.sequences
        self._own_share = own_sequences / (own_sequences + others_sequences)

    def busyness(self, worker: WorkerState) -> tuple[float, int, float]:
        """A rough order of workers, for a fraction of what their prices take to work out."""
        own, others, outlook = worker.own_load, worker.report.others, self.outlooks[worker]
        tokens = own.prefill_tokens + others.prefill_tokens
        seconds = outlook.ahead_seconds + tokens * outlook.speeds.prefill_token_seconds
        return seconds, own.context_tokens + others.context_tokens, worker.last_cold_at

    def prefill_seconds(self, ticket: Ticket, offer: Offer) -> float:
        end = ticket.prompt.tokens + ticket.delivered_tokens
        return self.outlooks[offer.worker].speeds.prefill_seconds(offer.predicted_tokens, end)

    def offers(self, candidate: Candidate, workers: list[WorkerState]) -> list[Offer]:
        holdings = {worker: candidate.holding_on(worker) for worker in workers}
        demand = self._demand(candidate.ticket.prompt, holdings)
        return [self._offer(candidate, demand, worker, held) for worker, held in holdings.items()]

    def close_offers(self, candidate: Candidate, workers: list[WorkerState]) -> list[Offer]:
        """Without those workers where the prefill alone costs more than the best hit's whole price."""
        holdings = {worker: candidate.holding_on(worker) for worker in workers}
        demand, best, bound_seconds = self._demand(candidate.ticket.prompt, holdings), None, math.inf
        for worker, held in holdings.items():
            if held.predicted_tokens == demand.best_hit_tokens:
                best = self._offer(candidate, demand, worker, held)
                bound_seconds = best.price.total_seconds if best.price else math.inf
                break
        offers = []
        for worker, held in holdings.items():
            if best and worker is best.worker:
                offers.append(best)
            elif (
                self.outlooks[worker].speeds.prefill_seconds(held.predicted_tokens, demand.prompt_tokens)
                <= bound_seconds
            ):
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
        heat = readers and readers * longest_tokens / sum(worker.own_load.context_tokens for worker in self.workers)
        return Demand(prompt.tokens, prompt.sampling.max_tokens, best_hit_tokens, readers, heat)

    def _offer(self, candidate: Candidate, demand: Demand, worker: WorkerState, held: Holding) -> Offer:
        its_price = self._price(demand, worker, held) if candidate.can_use(worker) else None
        return Offer(worker, held.matched_tokens, held.predicted_tokens, its_price)

    def _price(self, demand: Demand, worker: WorkerState, holding: Holding) -> Price:
        outlook, member, hit_tokens = self.outlooks[worker], worker.member, holding.predicted_tokens
        others, gauges = worker.report.others, worker.report.gauges
        load, queue_seconds = worker.own_load, worker.prefills.seconds_left(self.now) + outlook.ahead_seconds
        if others.sequences:
            load += others
            queue_seconds += worker.others_prefill_seconds(outlook.speeds)
        pinned_tokens = max(gauges.pinned_tokens, worker.sent_tokens) if load.sequences else 0
        wanted_tokens = pinned_tokens + outlook.ahead_tokens + demand.prompt_tokens - holding.pinned_tokens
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
        return price(demand, supply, outlook.speeds, self._typical)


def _room_to_ask(ticket: Ticket, workers: list[WorkerState]) -> int:
    """Room for all of `max_tokens` if any worker has it, so that placement does not cut an output short."""
    prompt = ticket.prompt
    wanted = prompt.tokens + prompt.sampling.max_tokens
    for worker in workers:
        member = worker.member
        # A request that may fill the context has set no real limit, and must not shun every smaller cache.
        if wanted < member.context_tokens and wanted <= member.cache_tokens and not prompt.missing_on(member):
            return wanted
    return prompt.least_room_tokens + ticket.delivered_tokens
