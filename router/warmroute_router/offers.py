"""Finds what each worker holds of a prompt, and what it would cost there.

Rules:

- Blocks of prompts already sent to a worker count as held there, since the worker makes a prompt wait for them.
- A price uses the true hit. A hybrid worker may match more of a prompt than it can resume from. Running the prompt
  there makes it keep that place, so among the workers with the best true hit, the longest match is preferred.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from warmroute_index.hit_rule import chain_hit_tokens
from warmroute_proto.jobs import Speeds
from warmroute_proto.replies import Price
from warmroute_router.fleet_speeds import settle_speeds
from warmroute_router.pricing import Demand, Supply, price
from warmroute_router.sent_chains import common_units
from warmroute_router.tickets import Ticket
from warmroute_router.worker_state import WorkerState


class Offer(NamedTuple):
    worker: WorkerState
    matched_tokens: int
    predicted_tokens: int
    price: Price | None
    """None if the worker cannot take the prompt."""


class Holding:
    """What one worker holds of one prompt. The index is asked once, so what is sent later is added here."""

    def __init__(self, worker: WorkerState, ticket: Ticket) -> None:
        self.chain = ticket.chain_on(worker.member)
        self.is_able = False
        self.pinned_tokens = 0
        """The start of the prompt that this router's prompts in flight have too."""
        self._layout, self._reusable_tokens = worker.member.layout, ticket.prompt.reusable_tokens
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
            self.future_hit_tokens = chain_hit_tokens(self._layout, self._reusable_tokens, units * unit)
            # A prompt that is still being computed keeps a window or a state for one that waits for it.
            resumes = self._layout.is_plain or sent_units > self._indexed_units
            self.predicted_tokens = max(self._resume_tokens, self.future_hit_tokens * resumes)
            self.matched_tokens = max(units * unit, self.predicted_tokens)

    def keep(self, computed_chain: bytes) -> None:
        """Note a prompt that has ended on the worker, and left its blocks there."""
        self._kept_units = max(self._kept_units, common_units(self.chain, computed_chain))


class Candidate:
    """A ticket, with what each worker holds of it."""

    def __init__(self, ticket: Ticket, workers: list[WorkerState]) -> None:
        self.ticket = ticket
        self.holdings: dict[WorkerState, Holding] = {}
        self._workers: list[WorkerState] = []
        self.follow(workers)

    def can_use_any(self, workers: Iterable[WorkerState]) -> bool:
        return any(self.holdings[worker].is_able for worker in workers)

    def follow(self, workers: list[WorkerState]) -> None:
        """Workers may come and go while the prompt waits."""
        if workers != self._workers:
            self._workers, ticket = workers, self.ticket
            self.holdings = {worker: self.holdings.get(worker) or Holding(worker, ticket) for worker in workers}
            room = _room_to_ask(ticket, workers)
            for worker, holding in self.holdings.items():
                member = worker.member
                holding.is_able = room <= member.max_sequence_tokens and not ticket.prompt.missing_on(member)


@dataclass(slots=True)
class Outlook:
    """A worker during one round of placing."""

    speeds: Speeds
    ahead_seconds: float = 0.0
    """The prefill of the prompts that wait at the router for it, and come earlier in the line."""
    ahead_tokens: int = 0
    """The room that those need."""


class Market:
    """Makes offers at one moment."""

    def __init__(self, workers: list[WorkerState], now: float) -> None:
        self.now = now
        each, self._typical = settle_speeds([worker.report.gauges for worker in workers])
        self.outlooks = {worker: Outlook(speeds) for worker, speeds in zip(workers, each, strict=True)}

    def prefill_seconds(self, ticket: Ticket, offer: Offer) -> float:
        end = ticket.prompt.tokens + ticket.delivered_tokens
        return self.outlooks[offer.worker].speeds.prefill_seconds(offer.predicted_tokens, end)

    def offers(self, candidate: Candidate) -> list[Offer]:
        prompt, holdings = candidate.ticket.prompt, candidate.holdings
        longest_tokens = best_hit_tokens = 0
        for worker, holding in holdings.items():
            holding.refresh(worker)
            longest_tokens = max(longest_tokens, holding.matched_tokens)
            best_hit_tokens = max(best_hit_tokens, holding.predicted_tokens)
        readers = sum(
            worker.sent_keys.count_readers(holding.chain, longest_tokens // worker.member.layout.hash_unit_tokens)
            for worker, holding in holdings.items()
            if 0 < longest_tokens == holding.pinned_tokens
        )
        heat = readers and readers * longest_tokens / sum(worker.own_load.context_tokens for worker in holdings)
        demand = Demand(prompt.tokens, prompt.sampling.max_tokens, best_hit_tokens, readers, heat)
        return [
            Offer(worker, held.matched_tokens, held.predicted_tokens, self._price(demand, worker, held))
            for worker, held in holdings.items()
        ]

    def _price(self, demand: Demand, worker: WorkerState, holding: Holding) -> Price | None:
        if not holding.is_able:
            return None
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
            max(0, wanted_tokens - member.cache_tokens),
            # A worker that keeps nothing has nothing to evict.
            member.cache_tokens - gauges.used_tokens * member.prefix_caching,
            worker.turnover,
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
