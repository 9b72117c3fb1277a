"""Brings a waiting sequence's prefix to the device, from host memory, the disk or a peer.

    device   [a][b]
    host           [c]
    disk           [c][d]
    peer     [a][b][c][d][e]
    a load    pins a and b, and fetches c from the host, d from the disk and e from the peer

Rules:

- A load only adds entries to the device. The sequence is then admitted like any other, with whatever hit the device
  has. So a load that fails halfway costs time, and nothing else.
- It starts when the sequence could be admitted, and holds that room until it ends.
- Sources deliver bytes and never touch a block. Those *land* between steps, a limited amount at a time, and a load
  can let go of its blocks at any moment.
- A sequence that needs an entry which is on its way waits for it.
- A sequence asks its peer once. A store drops an entry that it cannot deliver. So every sequence runs in the end.
"""

import time
from collections import deque
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, Protocol

from warmroute_index.hit_rule import chain_hit_tokens, hit_tokens, resume_ends
from warmroute_proto.link.jobs import TierGauges
from warmroute_proto.link.wire import WantedEntry
from warmroute_workers.cache.manager import CacheManager
from warmroute_workers.cache.pool import Block, BlockName
from warmroute_workers.cache.sequence import Sequence
from warmroute_workers.cache.stores import KvStore, Transfer
from warmroute_workers.cache.tiers import Tiers

PEER = "peer"

_STALL_SECONDS = 0.5
"""A source that gives nothing after this long counts as slow. A quick refusal says nothing of its speed."""


class Peers(Protocol):
    def pull(self, address: str, entries: list[WantedEntry], transfer: Transfer) -> None:
        """Begin to deliver these entries from that worker. This never waits, and the transfer always ends."""


class Readiness(Enum):
    READY = auto()
    """There is nothing to load."""
    LOADED = auto()
    """A load has begun and ended, so the hit has changed."""
    LOADING = auto()
    NO_ROOM = auto()


class _Missing(NamedTuple):
    end: int
    wanted: WantedEntry
    stored_as: BlockName | None

    @property
    def name(self) -> BlockName:
        return self.wanted.group, self.wanted.digests[0]


@dataclass
class _Plan:
    held: list[tuple[int, Block]] = field(default_factory=list)
    """The blocks that the device has, with their ends."""
    missing: dict[KvStore | None, list[_Missing]] = field(default_factory=dict)
    """By source. None is the peer."""
    awaited: BlockName | None = None
    """The last entry that another load is fetching."""


@dataclass
class _Tally:
    tokens: float = 0.0
    seconds: float = 0.0


@dataclass(eq=False)
class _Part:
    """What one source gives to a load."""

    tally: _Tally
    transfer: Transfer
    empty: deque[tuple[_Missing, Block]]
    """The blocks that have yet to be filled."""
    entry_tokens: float
    """The share of the load's tokens that each entry counts for."""
    timed_until: float
    heard_at: float

    @property
    def has_news(self) -> bool:
        return bool(self.empty) and (bool(self.transfer.arrived) or self.transfer.has_ended)


@dataclass(eq=False)
class _Load:
    sequence: Sequence
    hit: int
    """The device's, when it began."""
    pinned: list[tuple[int, Block]]
    parts: list[_Part] = field(default_factory=list)


class Loader:
    def __init__(
        self, cache: CacheManager, tiers: Tiers, landing_tokens: int, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        """Between two steps, the KV of about `landing_tokens` is copied to the device."""
        self.tiers = tiers
        self.peers: Peers | None = None
        self._wake: Callable[[], None] = lambda: None
        self._cache = cache
        self._pool = cache.pool
        self._clock = clock
        self._landing_bytes = landing_tokens * tiers.token_bytes
        self._spare_bytes = self._landing_bytes
        self._loads: dict[Sequence, _Load] = {}
        self._incoming: set[BlockName] = set()
        self._awaited: dict[Sequence, BlockName] = {}
        self._tallies: dict[KvStore | None, _Tally] = {source: _Tally() for source in (*tiers.stores, None)}

    @property
    def awaits_sources(self) -> bool:
        """Whether there are loads, and none can get further without news from a source."""
        return bool(self._loads) and not any(part.has_news for load in self._loads.values() for part in load.parts)

    @property
    def gauges(self) -> tuple[TierGauges, ...]:
        return tuple(
            TierGauges(
                store.tier.value if store else PEER,
                self.tiers.as_tokens(store, store.used_bytes) if store else None,
                round(tally.tokens),
                tally.seconds,
            )
            for store, tally in self._tallies.items()
        )

    def wake_by(self, wake: Callable[[], None]) -> None:
        """It will be called, on any thread, when there is something to `advance` or a store has lost an entry."""
        self._wake = wake
        for store in self.tiers.stores:
            store.on_failure = wake

    def holds_back(self, sequence: Sequence) -> bool:
        return sequence in self._loads or self._awaited.get(sequence) in self._incoming

    def expected_hit(self, sequence: Sequence, hit: int) -> int:
        """What loads can make of the device's `hit`, if all goes well."""
        return max(self._local_hit(sequence, hit), self._peer_hit(sequence))

    def prepare(self, sequence: Sequence, hit: int, tokens: int, step_tokens: int) -> Readiness:
        """Load what would raise the device's `hit`. The other arguments are those of `CacheManager.admit`."""
        self._awaited.pop(sequence, None)
        if not (self.tiers.stores or self._incoming or sequence.pull):
            return Readiness.READY
        # This comes first because it is quick, and a full cache asks at every step.
        admission_pages = self._cache.pages_to_admit(sequence, hit, tokens, step_tokens)
        if admission_pages > self._pool.available_pages:
            return Readiness.NO_ROOM
        local_hit = self._local_hit(sequence, hit)
        target = max(local_hit, self._peer_hit(sequence))
        if target <= hit:
            return Readiness.READY
        plan = self._plan(sequence, target, pulls=target > local_hit)
        if plan.awaited:
            self._awaited[sequence] = plan.awaited
            return Readiness.LOADING
        pages = self._pages_of(plan)
        if pages > self._pool.available_pages:
            return Readiness.NO_ROOM
        load = self._begin(sequence, plan, hit, target)
        if self._land(load):
            return Readiness.LOADED
        if admission_pages > pages:
            load.pinned.append((tokens, self._pool.allocate(admission_pages - pages)))
        return Readiness.LOADING

    def advance(self) -> bool:
        """Land what has arrived. Call this once before each step. Returns whether a load has ended."""
        self._spare_bytes = self._landing_bytes
        ended = [load for load in list(self._loads.values()) if self._land(load)]
        return bool(ended)

    def forget(self, sequence: Sequence) -> None:
        """End its load, if it has one. What has landed stays cached."""
        self._awaited.pop(sequence, None)
        load = self._loads.pop(sequence, None)
        if load is None:
            return
        for part in load.parts:
            part.transfer.is_cancelled = True
            for missing, block in part.empty:
                self._incoming.remove(missing.name)
                self._pool.release(block)
        for _, block in sorted(load.pinned, reverse=True):  # Tail first, as when a sequence ends.
            self._pool.release(block)

    def forget_all(self) -> None:
        for sequence in list(self._loads):
            self.forget(sequence)

    def _local_hit(self, sequence: Sequence, hit: int) -> int:
        """The hit of all this worker's tiers together, with the entries that are on their way."""
        if not (self.tiers.stores or self._incoming):
            return hit
        layout = self._cache.layout
        holders: tuple[Container[BlockName], ...] = (self._pool, *self.tiers.stores, self._incoming)

        def holds(group: int, end: int) -> bool:
            name = group, sequence.digests[end // layout.hash_unit_tokens - 1]
            for holder in holders:  # noqa: SIM110 (A generator would double the time, for thousands of blocks.)
                if name in holder:
                    return True
            return False

        return hit_tokens(layout, sequence.hit_rule_tokens, holds, unbroken_tokens=hit)

    def _peer_hit(self, sequence: Sequence) -> int:
        if sequence.pull is None or self.peers is None:
            return 0
        layout = self._cache.layout
        longest = chain_hit_tokens(layout, sequence.hit_rule_tokens, sequence.hit_rule_tokens)
        return min(longest, sequence.pull.tokens - sequence.pull.tokens % layout.alignment_tokens)

    def _plan(self, sequence: Sequence, target: int, *, pulls: bool) -> _Plan:
        catalog = self._cache.catalog
        layout = self._cache.layout
        plan = _Plan()
        for number, group in enumerate(layout.groups):
            for end in resume_ends(layout, group, target):
                if block := catalog.find(sequence, number, end):
                    plan.held.append((end, block))
                    continue
                wanted = WantedEntry(number, tuple(catalog.covering_digests(sequence, number, end)))
                names = [(number, digest) for digest in wanted.digests]
                if incoming := self._incoming.intersection(names):
                    plan.awaited = incoming.pop()
                elif stored := self.tiers.find_stored(wanted):
                    store, name = stored
                    plan.missing.setdefault(store, []).append(_Missing(end, wanted, name))
                elif pulls:
                    plan.missing.setdefault(None, []).append(_Missing(end, wanted, None))
                else:
                    plan.held.append((end, catalog.find_covering(sequence, number, end)))
        return plan

    def _pages_of(self, plan: _Plan) -> int:
        held = sum(len(block) for _, block in plan.held if not self._pool.is_pinned(block))
        groups = (missing.wanted.group for entries in plan.missing.values() for missing in entries)
        return held + sum(self._cache.block_pages[group] for group in groups)

    def _begin(self, sequence: Sequence, plan: _Plan, hit: int, target: int) -> _Load:
        load = self._loads[sequence] = _Load(sequence, hit, plan.held)
        for _, block in plan.held:
            self._pool.pin(block)
        entry_tokens = (target - hit) / sum(map(len, plan.missing.values()))
        # Reads come before blocks, since what those evict could push the wanted entries out of a store.
        load.parts = [self._ask(sequence, source, entries, entry_tokens) for source, entries in plan.missing.items()]
        for part, entries in zip(load.parts, plan.missing.values(), strict=True):
            for missing in entries:
                part.empty.append((missing, self._pool.allocate(self._cache.block_pages[missing.wanted.group])))
                self._incoming.add(missing.name)
        return load

    def _ask(self, sequence: Sequence, store: KvStore | None, entries: list[_Missing], entry_tokens: float) -> _Part:
        def note_news() -> None:
            part.heard_at = self._clock()
            self._wake()

        now = self._clock()
        part = _Part(self._tallies[store], Transfer(note_news), deque(), entry_tokens, now, now)
        if store:
            store.read([missing.stored_as for missing in entries if missing.stored_as], part.transfer)
        else:
            assert self.peers
            assert sequence.pull
            self.peers.pull(sequence.pull.address, [missing.wanted for missing in entries], part.transfer)
            sequence.pull = None
        return part

    def _land(self, load: _Load) -> bool:
        """Returns whether the load has ended, whole or not."""
        failed = [part for part in load.parts if not self._land_part(load, part)]
        if not failed and any(part.empty for part in load.parts):
            return False
        self.forget(load.sequence)
        for store in self.tiers.stores:
            store.drop_failed()
        load.sequence.loaded_tokens += max(0, self._cache.hit_tokens(load.sequence) - load.hit)
        return True

    def _land_part(self, load: _Load, part: _Part) -> bool:
        """Returns False if the source has failed."""
        transfer = part.transfer
        has_ended = transfer.has_ended  # First, since the source may deliver its last bytes at any moment.
        if transfer.arrived and self._spare_bytes > 0:
            # A source's time is that until its bytes are here, and that of the copy. The wait for a step is not.
            began_at = self._clock()
            part.tally.seconds += max(0.0, part.heard_at - part.timed_until)
            while part.empty and transfer.arrived and self._spare_bytes > 0:
                if not self._fill_next(load, part):
                    return False
            copy_seconds = self._clock() - began_at
            part.tally.seconds += copy_seconds
            part.timed_until = part.heard_at + copy_seconds
        has_failed = has_ended and bool(part.empty) and not transfer.arrived
        if has_failed and (waited_seconds := part.heard_at - part.timed_until) > _STALL_SECONDS:
            part.tally.seconds += waited_seconds
        return not has_failed

    def _fill_next(self, load: _Load, part: _Part) -> bool:
        catalog = self._cache.catalog
        missing, block = part.empty[0]
        payload = part.transfer.arrived.popleft()
        try:
            self.tiers.memory.write_block(block, payload)
        except ValueError:
            return False
        part.empty.popleft()
        part.tally.tokens += part.entry_tokens
        self._spare_bytes -= len(block) * self.tiers.memory.page_bytes
        self._incoming.remove(missing.name)
        self.tiers.note_loaded(catalog.describe(load.sequence, missing.wanted.group, missing.end), payload)
        named = catalog.offer(load.sequence, missing.wanted.group, missing.end, block)
        if named != block:  # Another sequence has computed it meanwhile.
            self._pool.exchange(block, named)
        load.pinned.append((missing.end, named))
        return True
