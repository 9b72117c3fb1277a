"""Counts the seconds of workers' time that each account has had, and keeps part of every worker for light users.

Rules:

- An account's *position* is the seconds that it has had, over its weight. The lowest position has the next turn. One
  that was idle catches up to just behind the others, so it cannot save up.
- A prompt is charged when it is sent: its uncached tokens, and its account's usual output. Real usage settles that
  later. If long outputs were paid for only at their end, accounts would take turns by the minute.
- A turn is worth nothing if the worker is full of long outputs. So the last sixteenth of its cache and of its slots
  for sequences is a *reserve*, which only a *modest* account may use: one with few prompts waiting, which
  has few on that worker or is light.
- An account is *light* if few of its prompts wait, and no waiting account has a lower position. In a flood, its prompt
  queues at the worker at once. Until its first token only light ones follow it, since the others would share its step.
  That costs throughput, so on one worker it happens only every so often.
- A prompt without a stake has the cluster to itself, and nothing here applies to it.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from warmroute_proto.link.jobs import Speeds
from warmroute_proto.replies import Usage
from warmroute_router.placement.offers import Offer, PricingRound
from warmroute_router.placement.tickets import Ticket
from warmroute_router.placement.worker_state import WorkerState
from warmroute_router.request import Prompt
from warmroute_router.tenants import Stake

_Key = TypeVar("_Key")

_BURST_SECONDS = 1.0
"""How much work an account that was idle may send before it takes turns."""
_RESERVE = 1 / 16
_FEW_WAITING = 4
_MODEST_PART = 1 / 4
"""Of a worker's sequences."""
_FIRST_OUTPUT_TOKENS = 1024.0
"""What an account's outputs are expected to reach, until one has ended."""
_LEARNING_RATE = 0.1
_LEAST_GROWTH_PART = 0.5
_GROWTH_PART_STEP = 1 / 8
_GUARD_SECONDS = 0.5
"""Past the time at which a light prompt's first token is expected, others stop waiting for it."""
_STEPS_BETWEEN_GUARDS = 60
"""Waiting for a light prompt leaves the worker without prefill for a few steps, which must stay a small part."""
_USUAL_SLOTS = 256
"""vLLM's lowest default."""


@dataclass
class Account:
    position: float = -math.inf
    served_at: float = -math.inf
    output_tokens: float | None = None
    """The mean of its recent outputs."""
    sequences: Counter[WorkerState] = field(default_factory=Counter)
    prepaid_tokens: int = 0
    """The output that its ended prompts were charged for, until that is settled."""


class _Growth:
    """The room that the outputs on one worker will take.

    Outputs that began together all reach their length together, and staggered ones hold half as much. So the part to
    plan for follows how full the cache got while the last round of them ran.
    """

    def __init__(self) -> None:
        self.part = 1.0
        self.prompts = 0
        self.tokens = 0
        self._ended_prompts = 0
        self._most_pinned_tokens = 0

    def add(self, tokens: int) -> None:
        self.prompts += 1
        self.tokens += tokens

    def remove(self, tokens: int, worker: WorkerState) -> None:
        self.prompts -= 1
        self.tokens -= tokens
        self._ended_prompts += 1
        self._most_pinned_tokens = max(self._most_pinned_tokens, worker.report.gauges.pinned_tokens)
        if self._ended_prompts < self.prompts:
            return
        free_part = 1 - self._most_pinned_tokens / worker.member.cache_tokens
        if free_part > 3 * _RESERVE:
            self.part = max(self.part - _GROWTH_PART_STEP, _LEAST_GROWTH_PART)
        elif free_part < _RESERVE / 2:
            self.part = min(self.part + _GROWTH_PART_STEP, 1.0)
        self._ended_prompts = 0
        self._most_pinned_tokens = 0


class _Running(NamedTuple):
    account: Account
    worker: WorkerState
    growth_tokens: int


class _Guard(NamedTuple):
    """Of a light prompt's prefill."""

    ticket: Ticket
    until: float


class Fairness:
    def __init__(self) -> None:
        self.accounts: defaultdict[str, Account] = defaultdict(Account)
        self._position = 0.0  # The highest at which a prompt was sent.
        self._waiting_prompts = Counter[str]()  # By account.
        self._running: dict[Ticket, _Running] = {}
        self._growths: defaultdict[WorkerState, _Growth] = defaultdict(_Growth)
        self._guards: dict[WorkerState, _Guard] = {}

    def position_of(self, stake: Stake) -> float:
        return max(self.accounts[stake.account].position, self._position - _BURST_SECONDS / stake.weight)

    def count_waiting(self, account: str, change: int) -> None:
        _add_to(self._waiting_prompts, account, change)

    def is_light(self, ticket: Ticket) -> bool:
        stake = ticket.prompt.stake
        if stake is None or self._waiting_prompts[stake.account] > _FEW_WAITING:
            return False
        position = self.accounts[stake.account].position
        return all(position <= self.accounts[other].position for other in self._waiting_prompts)

    def is_modest(self, ticket: Ticket, worker: WorkerState) -> bool:
        stake = ticket.prompt.stake
        if stake is None or self._waiting_prompts[stake.account] > _FEW_WAITING:
            return False
        is_few_there = self.accounts[stake.account].sequences[worker] <= _MODEST_PART * worker.load.sequences
        return is_few_there or (self._do_others_wait(stake) and self.is_light(ticket))

    def is_flooding(self, ticket: Ticket) -> bool:
        stake = ticket.prompt.stake
        return stake is not None and self._waiting_prompts[stake.account] > _FEW_WAITING

    def passes_a_flood(self, ticket: Ticket, offer: Offer) -> bool:
        """Whether a prompt that has just come goes to its worker at once."""
        stake = ticket.prompt.stake
        if stake is None or stake.account in self._waiting_prompts:
            return False
        if max(self._waiting_prompts.values(), default=0) <= _FEW_WAITING or not self.is_light(ticket):
            return False
        return offer.worker.may_have_room(ticket, offer.predicted_tokens)

    def leaves_reserve(self, ticket: Ticket, worker: WorkerState, now: float) -> bool:
        """Whether the prompt may go there for all that other accounts care."""
        stake = ticket.prompt.stake
        load = worker.load
        if stake is None or not load.sequences:
            return True
        guard = self._guards.get(worker)
        if guard and now < guard.until:
            return self.is_light(ticket)
        if self.is_modest(ticket, worker):
            return True
        account = self.accounts[stake.account]
        # A router with less of the worker gets further into the reserve. Else one could keep all that it once took.
        part = 1 - _RESERVE * (1 + worker.own_load.sequences / load.sequences) / 2
        if load.sequences + ticket.prompt.samples > math.ceil(part * slots_of(worker)):
            return False
        if not account.sequences[worker]:
            return True
        growth = self._growths[worker]
        growth_tokens = growth.part * growth.tokens * load.sequences / worker.own_load.sequences
        held_tokens = max(worker.sent_tokens + growth_tokens, worker.report.gauges.pinned_tokens)
        wanted_tokens = held_tokens + worker.unpinned_tokens(ticket) + _growth_of(ticket.prompt, account)
        return wanted_tokens <= part * worker.member.cache_tokens

    def guards_end_at(self) -> list[float]:
        return [guard.until for guard in self._guards.values()]

    def charge(self, ticket: Ticket, offer: Offer | None, pricing: PricingRound) -> None:
        """Call this just before the prompt is booked."""
        prompt = ticket.prompt
        stake = prompt.stake
        if stake is None or offer is None:
            return
        account = self.accounts[stake.account]
        worker = offer.worker
        prefill_seconds = pricing.prefill_seconds(ticket, offer)
        if pricing.now >= worker.next_guard_at and self._do_others_wait(stake) and self.is_light(ticket):
            step_seconds = pricing.speeds[worker].decode_seconds(worker.load.sequences, worker.load.context_tokens)
            worker.next_guard_at = pricing.now + _STEPS_BETWEEN_GUARDS * step_seconds
            until = max(worker.prefills.done_at, pricing.now) + prefill_seconds + _GUARD_SECONDS
            self._guards[worker] = _Guard(ticket, until)
        growth_tokens = _growth_of(prompt, account)
        mean_context_tokens = prompt.tokens + growth_tokens / prompt.samples / 2
        output_seconds = growth_tokens * _token_seconds(mean_context_tokens, worker, pricing.speeds[worker])
        start = self.position_of(stake)
        self._position = max(self._position, start)
        account.position = start + (prefill_seconds + output_seconds) / stake.weight
        account.served_at = pricing.now
        account.sequences[worker] += prompt.samples
        self._running[ticket] = _Running(account, worker, growth_tokens)
        self._growths[worker].add(growth_tokens)

    def prefilled(self, ticket: Ticket) -> None:
        running = self._running.get(ticket)
        guard = self._guards.get(running.worker) if running else None
        if running and guard and guard.ticket is ticket:
            del self._guards[running.worker]

    def release(self, ticket: Ticket) -> None:
        self.prefilled(ticket)
        if running := self._running.pop(ticket, None):
            running.account.prepaid_tokens += running.growth_tokens
            _add_to(running.account.sequences, running.worker, -ticket.prompt.samples)
            growth = self._growths[running.worker]
            growth.remove(running.growth_tokens, running.worker)
            if not growth.prompts:
                del self._growths[running.worker]

    def settle(self, prompt: Prompt, usage: Usage, worker: WorkerState, speeds: Speeds) -> None:
        """A request has ended. `prompt` stands for all of its prompts, and `worker` for all of their workers."""
        stake = prompt.stake
        if stake is None or not usage.prompts:
            return
        account = self.accounts[stake.account]
        prompts = len(usage.prompts)
        output_tokens = usage.completion_tokens / prompts / prompt.samples
        extra_tokens = usage.completion_tokens - account.prepaid_tokens
        account.prepaid_tokens = 0
        seconds = extra_tokens * _token_seconds(usage.prompt_tokens / prompts + output_tokens / 2, worker, speeds)
        for used in usage.prompts:
            if used.cached_tokens is not None and used.cached_tokens < used.predicted_cached_tokens:
                seconds += speeds.prefill_seconds(used.cached_tokens, used.predicted_cached_tokens)
        account.position += seconds / stake.weight
        mean_tokens = output_tokens if account.output_tokens is None else account.output_tokens
        account.output_tokens = mean_tokens + _LEARNING_RATE * (output_tokens - mean_tokens)

    def _do_others_wait(self, stake: Stake) -> bool:
        return len(self._waiting_prompts) > (stake.account in self._waiting_prompts)


def slots_of(worker: WorkerState) -> int:
    return worker.report.gauges.slots or _USUAL_SLOTS


def _growth_of(prompt: Prompt, account: Account) -> int:
    expected_tokens = _FIRST_OUTPUT_TOKENS if account.output_tokens is None else account.output_tokens
    return int(prompt.samples * min(prompt.sampling.max_tokens, expected_tokens))


def _token_seconds(context_tokens: float, worker: WorkerState, speeds: Speeds) -> float:
    """What one token of output costs. It pays for as much of a step as it takes of a full worker."""
    part = max(context_tokens / worker.member.cache_tokens, 1 / slots_of(worker))
    return part * speeds.step_seconds + speeds.prefill_token_seconds + context_tokens * speeds.decode_context_seconds


def _add_to(counts: Counter[_Key], key: _Key, change: int) -> None:
    """A key goes when its count is 0."""
    counts[key] += change
    if not counts[key]:
        del counts[key]
