"""Decides what goes from the device to host memory and to the disk, and hands entries to peers.

- Host memory takes an entry when the device evicts it, so the two sizes add up, and a cache that is not full copies
  nothing. An entry that has returned to the device is the first that host memory gives up.
- The disk takes an entry as soon as it has a name, so that a restart finds what the device held too. A disk that
  could not keep up is offered it again when its last sequence lets go of it, and when it is evicted.

The device releases and evicts a prefix from its end. Both stores therefore shorten prefixes, and cut no holes.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import takewhile
from typing import Protocol, cast

from warmroute_index.events import BlockStored, CacheEvent
from warmroute_index.layout import GroupKind
from warmroute_proto.link.wire import WantedEntry
from warmroute_workers.cache.manager import CacheManager
from warmroute_workers.cache.pool import Block, BlockName
from warmroute_workers.cache.stores import HostStore, KvStore, Transfer, name_of


class KvMemory(Protocol):
    """The bytes behind a cache's pages. It is called between steps."""

    page_bytes: int
    kv_format: str
    """All that decides a block's bytes, beside the model's weights and the layout."""

    def reserve_copies(self, block_bytes: int, count: int, /) -> None:
        """Take host memory for so many copies now."""

    def read_block(self, block: Block, /) -> memoryview:
        """A copy in host memory."""

    def write_block(self, block: Block, payload: memoryview, /) -> None:
        """Raises ValueError if the payload is not the size of such a block."""


def count_block_bytes(cache: CacheManager, memory: KvMemory) -> tuple[int, ...]:
    """For each cache group."""
    return tuple(pages * memory.page_bytes for pages in cache.block_pages)


class Tiers:
    def __init__(
        self, cache: CacheManager, memory: KvMemory, host: HostStore | None = None, disk: KvStore | None = None
    ) -> None:
        """Make this before the cache has an entry."""
        self.memory = memory
        self.host = host
        self.disk = disk
        self.stores: list[KvStore] = [store for store in (host, disk) if store]
        """Fastest first."""
        self.block_bytes = count_block_bytes(cache, memory)
        self.token_bytes = sum(
            size_bytes // group.block_tokens
            for group, size_bytes in zip(cache.layout.groups, self.block_bytes, strict=True)
            if group.kind is not GroupKind.RECURRENT
        )
        """What one token takes in all attention layers."""
        self._pool = cache.pool
        self._entries: dict[BlockName, BlockStored] = {}  # Those on the device.
        if self.stores:
            cache.catalog.watcher = self
        if disk:
            cache.pool.on_idle = self._note_idle

    def as_tokens(self, store: KvStore, size_bytes: int) -> int:
        """How many tokens' KV fits in that much of a store, beside whatever else it keeps for an entry."""
        return size_bytes * sum(self.block_bytes) // sum(store.entry_bytes) // self.token_bytes

    def take_events(self) -> list[CacheEvent]:
        return [event for store in self.stores for event in store.take_events()]

    def find_stored(self, wanted: WantedEntry) -> tuple[KvStore, BlockName] | None:
        for store in self.stores:
            for digest in wanted.digests:
                if (wanted.group, digest) in store:
                    return store, (wanted.group, digest)
        return None

    def export(self, entries: Iterable[WantedEntry], answer: Callable[[list[memoryview]], None]) -> None:
        """Answer once, on any thread, with these entries up to the first that no tier has."""
        found: list[memoryview | None] = []  # None stands for an entry on the disk.
        on_disk: list[BlockName] = []
        for wanted in entries:
            if payload := self._find_in_memory(wanted):
                found.append(payload)
            elif stored := self.find_stored(wanted):
                found.append(None)
                on_disk.append(stored[1])
            else:
                break

        def answer_if_read() -> None:
            if reading.has_ended:
                read = iter(reading.arrived)
                payloads = (payload or next(read, None) for payload in found)
                answer(cast(list[memoryview], list(takewhile(bool, payloads))))

        reading = Transfer(answer_if_read)
        if self.disk and on_disk:
            self.disk.read(on_disk, reading)
        else:
            reading.deliver([], is_last=True)

    def note_loaded(self, entry: BlockStored, payload: memoryview) -> None:
        """Call this before the entry is named on the device. It spares copying it back."""
        if self.host:
            self.host.demote(name_of(entry))
        if self.disk:
            self.disk.keep(entry, lambda: payload)

    def note_named(self, entry: BlockStored, block: Block) -> None:
        self._entries[name_of(entry)] = entry
        if self.disk:
            self.disk.keep(entry, partial(self.memory.read_block, block))

    def note_evicted(self, name: BlockName, block: Block) -> None:
        entry = self._entries.pop(name)
        for store in self.stores:
            store.keep(entry, partial(self.memory.read_block, block))

    def _find_in_memory(self, wanted: WantedEntry) -> memoryview | None:
        for digest in wanted.digests:
            name = wanted.group, digest
            if self.host and name in self.host:
                return self.host.payloads[name]
            if block := self._pool.find(name):
                return self.memory.read_block(block)
        return None

    def _note_idle(self, name: BlockName, block: Block) -> None:
        assert self.disk
        self.disk.keep(self._entries[name], partial(self.memory.read_block, block))
