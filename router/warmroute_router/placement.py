"""Chooses a worker for each prompt. A state machine without I/O: prompts, reports and the time go in.

Rules:

- A ticket `arrive`s, gets its worker from a later `assign`, and is `release`d exactly where its job ends, by
  whatever path. Load is the sum over live tickets, so it returns to zero.
- A worker's load is this router's exact count plus what the worker reports of other routers.
- Blocks of prompts already sent to a worker count as held there, since the worker makes a prompt wait for them.
- A hybrid worker may match more of a prompt than it can resume from. Running the prompt there makes it keep that
  place, so among the workers with the best true hit, the longest match is preferred.
- The prompts of one request are placed in an order of their own, so the caller's order changes nothing.
"""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from warmroute_index.hashing import KEY_BYTES
from warmroute_index.hit_rule import chain_hit_tokens
from warmroute_index.layout import Layout
from warmroute_index.members import Member
from warmroute_proto.jobs import Load, Report
from warmroute_proto.replies import Price
from warmroute_router.pricing import Work, price
from warmroute_router.request import Prompt

_UNTIMED_TOKENS_PER_SECOND = 1000.0


class ChainKind(NamedTuple):
    """All that workers may differ in when they hash one prompt."""

    layout: Layout
    adapter_digest: str = ""


def chain_kind(member: Member, adapter: str) -> ChainKind | None:
    """None if the worker can hold no block of a prompt for this adapter."""
    digest = member.adapter_digest(adapter)
    return ChainKind(member.layout, digest) if member.prefix_caching and digest is not None else None


@dataclass(frozen=True)
class Match:
    """What the index said about one prompt."""

    chains: Mapping[ChainKind, bytes] = field(default_factory=dict)
    """The prompt's index keys, end to end."""
    units: Mapping[bytes, int] = field(default_factory=dict)
    """By worker id, how many of those keys the worker's full attention holds."""
    resume_units: Mapping[bytes, int] = field(default_factory=dict)
    """By worker id, the hit on a hybrid layout, which also needs a window or a state."""


@dataclass(eq=False)
class WorkerState:
    member: Member
    report: Report
    own_load: Load = field(default_factory=Load)
    sent_keys: Counter[bytes] = field(default_factory=Counter)
    last_cold_at: float = -math.inf

    @property
    def load(self) -> Load:
        return self.own_load + self.report.others


@dataclass(frozen=True, eq=False)
class Ticket:
    """One attempt to run a prompt."""

    prompt: Prompt
    match: Match
    delivered_tokens: int = 0
    """The most that any of its samples got from earlier attempts."""


@dataclass(frozen=True)
class Offer:
    worker: WorkerState
    matched_tokens: int
    predicted_tokens: int
    price: Price | None
    """None if the worker cannot take the prompt."""


@dataclass(frozen=True)
class Assignment:
    ticket: Ticket
    offer: Offer | None
    """None if no worker can take the prompt."""


class Policy(Protocol):
    def __call__(self, offers: list[Offer], turn: int) -> Offer:
        """Pick among priced offers. `turn` counts the prompts placed so far."""


def _cheapest(offers: list[Offer], turn: int) -> Offer:
    # Among equals, new prefixes take turns, so that every cache keeps its blocks equally long.
    return min(offers, key=lambda offer: (offer.price and offer.price.total_seconds, offer.worker.last_cold_at))


def _round_robin(offers: list[Offer], turn: int) -> Offer:
    return offers[turn % len(offers)]


POLICIES: Mapping[str, Policy] = {"warm": _cheapest, "round-robin": _round_robin}


@dataclass
class _Placed:
    worker: WorkerState
    load: Load
    sent_keys: list[bytes]
    shared_key: bytes


class Placement:
    def __init__(self, policy: Policy) -> None:
        self.workers: list[WorkerState] = []
        self._policy = policy
        self._turn = 0
        self._waiting: dict[Ticket, None] = {}
        self._placed: dict[Ticket, _Placed] = {}
        self._readers: Counter[bytes] = Counter()  # Prompts in flight, by the key at which their best match ends.

    def add_worker(self, member: Member, report: Report) -> WorkerState:
        """Later reports are stored in the returned state."""
        worker = WorkerState(member, report)
        self.workers = sorted([*self.workers, worker], key=lambda w: (len(w.member.name), w.member.name))
        return worker

    def remove_worker(self, worker: WorkerState) -> None:
        self.workers.remove(worker)

    def arrive(self, tickets: Iterable[Ticket]) -> None:
        """Queue the prompts of one request."""
        self._waiting.update(dict.fromkeys(self._in_order(tickets)))

    def preview(self, tickets: Iterable[Ticket], now: float) -> dict[Ticket, tuple[list[Offer], Offer | None]]:
        """Each prompt's offers and the one that it would take, if the request came now. This changes nothing."""
        turn, cold_times = self._turn, [worker.last_cold_at for worker in self.workers]
        previews = {}
        for ticket in self._in_order(tickets):
            offers = self.offers(ticket)
            previews[ticket] = offers, self._place(ticket, offers, now)
        for ticket in previews:
            self.release(ticket)
        self._turn = turn
        for worker, cold_at in zip(self.workers, cold_times, strict=True):
            worker.last_cold_at = cold_at
        return previews

    def assign(self, now: float) -> list[Assignment]:
        """Place the waiting prompts. Jobs must be submitted in the order returned."""
        waiting, self._waiting = self._waiting, {}
        return [Assignment(ticket, self._place(ticket, self.offers(ticket), now)) for ticket in waiting]

    def prefilled(self, ticket: Ticket) -> None:
        placed = self._placed[ticket]
        if placed.load.prefill_tokens:
            done = Load(prefill_tokens=placed.load.prefill_tokens)
            placed.load -= done
            placed.worker.own_load -= done

    def release(self, ticket: Ticket) -> None:
        self._waiting.pop(ticket, None)
        if placed := self._placed.pop(ticket, None):
            placed.worker.own_load -= placed.load
            _count_out(placed.worker.sent_keys, placed.sent_keys)
            _count_out(self._readers, [placed.shared_key])

    def offers(self, ticket: Ticket) -> list[Offer]:
        # One speed for all: between equal workers, the noise in their timings must not decide.
        speeds = [speed for worker in self.workers if (speed := worker.report.gauges.prefill_tokens_per_second)]
        speed = statistics.fmean(speeds) if speeds else _UNTIMED_TOKENS_PER_SECOND
        matches = [_match_on(worker, ticket) for worker in self.workers]
        longest = max(matches, key=lambda offer: offer.matched_tokens, default=None)
        if longest is None:
            return []
        readers = self._readers[_last_matched_key(longest, ticket)] if longest.matched_tokens else 0
        room, best_hit_tokens = self._room_to_ask(ticket), max(offer.predicted_tokens for offer in matches)
        return [
            _priced(offer, ticket, best_hit_tokens, readers, speed)
            if room <= offer.worker.member.max_sequence_tokens and not ticket.prompt.missing_on(offer.worker.member)
            else offer
            for offer in matches
        ]

    def _in_order(self, tickets: Iterable[Ticket]) -> list[Ticket]:
        """The warmest first, before colder ones load its worker."""

        def order(ticket: Ticket) -> tuple[int, int, bytes]:
            held = max((ticket.match.units.get(worker.report.worker_id, 0) for worker in self.workers), default=0)
            return -held, -ticket.prompt.tokens, ticket.prompt.token_ids

        return sorted(tickets, key=order)

    def _room_to_ask(self, ticket: Ticket) -> int:
        """Room for all of `max_tokens` if any worker has it, so that placement does not cut an output short."""
        prompt = ticket.prompt
        wanted = prompt.tokens + prompt.sampling.max_tokens
        for worker in self.workers:
            member = worker.member
            # A request that may fill the context has set no real limit, and must not shun every smaller cache.
            if wanted < member.context_tokens and wanted <= member.cache_tokens and not prompt.missing_on(member):
                return wanted
        return prompt.least_room_tokens + ticket.delivered_tokens

    def _place(self, ticket: Ticket, offers: list[Offer], now: float) -> Offer | None:
        priced = [offer for offer in offers if offer.price]
        if not priced:
            return None
        offer = self._policy(priced, self._turn)
        self._turn += 1
        worker, prompt = offer.worker, ticket.prompt
        uncached_tokens = prompt.tokens - offer.predicted_tokens
        load = Load(prompt.samples, uncached_tokens + ticket.delivered_tokens, prompt.samples * prompt.tokens)
        # Also the keys that another prompt in flight has brought, since that one may be cancelled.
        chain = _chain_for(worker, ticket)
        first = ticket.match.units.get(worker.report.worker_id, 0) * KEY_BYTES
        keys = [chain[at : at + KEY_BYTES] for at in range(first, len(chain), KEY_BYTES)]
        worker.own_load += load
        worker.sent_keys.update(keys)
        if uncached_tokens > offer.predicted_tokens:
            worker.last_cold_at = now
        shared_key = _last_matched_key(max(offers, key=lambda other: other.matched_tokens), ticket)
        self._readers[shared_key] += 1
        self._placed[ticket] = _Placed(worker, load, keys, shared_key)
        return offer


def _match_on(worker: WorkerState, ticket: Ticket) -> Offer:
    layout, chain, worker_id = worker.member.layout, _chain_for(worker, ticket), worker.report.worker_id
    units = indexed_units = ticket.match.units.get(worker_id, 0)
    while chain[units * KEY_BYTES : (units + 1) * KEY_BYTES] in worker.sent_keys:
        units += 1
    matched_tokens = units * layout.hash_unit_tokens
    predicted_tokens = ticket.match.resume_units.get(worker_id, 0) * layout.hash_unit_tokens
    # A prompt that is still being computed keeps a window or a state for one that waits for it.
    if units and (layout.is_plain or units > indexed_units):
        predicted_tokens = max(
            predicted_tokens, chain_hit_tokens(layout, ticket.prompt.reusable_tokens, matched_tokens)
        )
    return Offer(worker, max(matched_tokens, predicted_tokens), predicted_tokens, price=None)


def _priced(offer: Offer, ticket: Ticket, best_hit_tokens: int, readers: int, tokens_per_second: float) -> Offer:
    worker, prompt = offer.worker, ticket.prompt
    copied_tokens, seeded_tokens = best_hit_tokens - offer.predicted_tokens, 0
    if not copied_tokens and not worker.member.layout.is_plain:
        future_hit = chain_hit_tokens(worker.member.layout, prompt.reusable_tokens, offer.matched_tokens)
        seeded_tokens = max(0, future_hit - offer.predicted_tokens)
    uncached_tokens = prompt.tokens - offer.predicted_tokens
    work = Work(uncached_tokens, prompt.sampling.max_tokens, copied_tokens, readers, seeded_tokens)
    # A worker that keeps nothing has nothing to evict.
    kept_tokens = worker.report.gauges.used_tokens if worker.member.prefix_caching else 0
    return replace(offer, price=price(work, worker.load, worker.member.cache_tokens - kept_tokens, tokens_per_second))


def _last_matched_key(offer: Offer, ticket: Ticket) -> bytes:
    end = offer.matched_tokens // offer.worker.member.layout.hash_unit_tokens * KEY_BYTES
    return _chain_for(offer.worker, ticket)[:end][-KEY_BYTES:]


def _count_out(counts: Counter[bytes], keys: list[bytes]) -> None:
    for key in keys:
        counts[key] -= 1
        if not counts[key]:
            del counts[key]


def _chain_for(worker: WorkerState, ticket: Ticket) -> bytes:
    kind = chain_kind(worker.member, ticket.prompt.adapter)
    return ticket.match.chains.get(kind, b"") if kind else b""
