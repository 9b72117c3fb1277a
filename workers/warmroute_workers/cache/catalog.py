"""Names blocks after the prefixes that they complete, finds them again, and reports each change.

An *entry* is a name in one cache group, given by its end in a sequence. It stands for a whole block, for the
start of one (a partial entry), or for a recurrent state.
"""

from collections import Counter
from typing import Protocol

from warmroute_index.events import BlockRemoved, BlockStored, CacheEvent
from warmroute_index.layout import GroupKind, Layout
from warmroute_workers.cache.pool import Block, BlockName, BlockPool
from warmroute_workers.cache.sequence import Sequence


class Watcher(Protocol):
    """May copy the block during either call."""

    def note_named(self, entry: BlockStored, block: Block) -> None: ...

    def note_evicted(self, name: BlockName, block: Block) -> None: ...


class Catalog:
    def __init__(self, layout: Layout, total_pages: int) -> None:
        self.pool = BlockPool(total_pages, self._note_eviction)
        self.watcher: Watcher | None = None
        self._layout = layout
        self._unit = layout.hash_unit_tokens
        self._events: list[CacheEvent] = []
        # With partial hits, prompts part inside blocks. These know the units within full attention's entries.
        self._spans: dict[BlockName, tuple[bytes, ...]] = {}
        self._spanned_units: Counter[bytes] = Counter()

    def take_events(self) -> list[CacheEvent]:
        events, self._events = self._events, []
        return events

    def find(self, sequence: Sequence, group: int, end: int) -> Block | None:
        return self.pool.find((group, sequence.digests[end // self._unit - 1]))

    def find_covering(self, sequence: Sequence, group: int, end: int) -> Block:
        """A block with the sequence's KV up to `end` at least. The hit rule must have found one."""
        for digest in self.covering_digests(sequence, group, end):
            if block := self.pool.find((group, digest)):
                return block
        raise AssertionError("the hit needs a block that is not cached")

    def covering_digests(self, sequence: Sequence, group: int, end: int) -> list[bytes]:
        """Of the entry at `end`, and of the longer ones in its block. No other state can stand in for a state."""
        cache_group = self._layout.groups[group]
        last = end if cache_group.kind is GroupKind.RECURRENT else end + -end % cache_group.block_tokens
        return sequence.digests[end // self._unit - 1 : last // self._unit]

    def matched_tokens(self, sequence: Sequence, hit: int) -> int:
        """How far full attention holds the sequence's prefix, whether or not it could resume there."""
        number = self._layout.chain_group
        if number is None:
            return hit
        block_tokens, hashed_tokens = self._layout.groups[number].block_tokens, len(sequence.digests) * self._unit
        end = hit - hit % block_tokens
        while end + block_tokens <= hashed_tokens and self.find(sequence, number, end + block_tokens):
            end += block_tokens
        while end < hashed_tokens and sequence.digests[end // self._unit] in self._spanned_units:
            end += self._unit
        return end

    def offer(self, sequence: Sequence, group: int, end: int, block: Block) -> Block:
        """Make `block` the entry at `end`, unless there is one. Returns the block that has the name."""
        name = group, sequence.digests[end // self._unit - 1]
        if twin := self.pool.find(name):
            return twin
        self.pool.name(block, name)
        entry = self.describe(sequence, group, end)
        self._events.append(entry)
        if self._layout.partial_hits and group == self._layout.chain_group:
            self._spans[name] = entry.digests
            self._spanned_units.update(entry.digests)
        if self.watcher:
            self.watcher.note_named(entry, block)
        return block

    def describe(self, sequence: Sequence, group: int, end: int) -> BlockStored:
        digests = sequence.digests
        block_tokens = self._layout.groups[group].block_tokens
        start = (end - 1) // block_tokens * block_tokens // self._unit
        return BlockStored(tuple(digests[start : end // self._unit]), digests[start - 1] if start else None, group, end)

    def _note_eviction(self, name: BlockName, block: Block) -> None:
        if self.watcher:
            self.watcher.note_evicted(name, block)
        self._events.append(BlockRemoved(name[1], name[0]))
        for digest in self._spans.pop(name, ()):
            self._spanned_units[digest] -= 1
            if not self._spanned_units[digest]:
                del self._spanned_units[digest]
