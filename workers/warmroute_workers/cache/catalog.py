"""Names blocks after the prefixes that they complete, finds them again, and reports each change.

An *entry* is a name in one cache group, given by its end in a sequence. It stands for a whole block, for the
start of one (a partial entry), or for a recurrent state.
"""

from collections import Counter

from warmroute_index.events import BlockRemoved, BlockStored, CacheEvent
from warmroute_index.layout import Layout
from warmroute_workers.cache.pool import Block, BlockName, BlockPool
from warmroute_workers.cache.sequence import Sequence


class Catalog:
    def __init__(self, layout: Layout, total_pages: int) -> None:
        self.pool = BlockPool(total_pages, self._note_eviction)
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
        last = min(end + -end % self._layout.groups[group].block_tokens, len(sequence.digests) * self._unit)
        for entry_end in range(end, last + 1, self._unit):
            if block := self.find(sequence, group, entry_end):
                return block
        raise AssertionError("the hit needs a block that is not cached")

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
        digests, stop = sequence.digests, end // self._unit
        name = group, digests[stop - 1]
        if twin := self.pool.find(name):
            return twin
        self.pool.name(block, name)
        block_tokens = self._layout.groups[group].block_tokens
        start = (end - 1) // block_tokens * block_tokens // self._unit
        span = tuple(digests[start:stop])
        self._events.append(BlockStored(span, digests[start - 1] if start else None, group, end))
        if self._layout.partial_hits and group == self._layout.chain_group:
            self._spans[name] = span
            self._spanned_units.update(span)
        return block

    def _note_eviction(self, name: BlockName) -> None:
        self._events.append(BlockRemoved(name[1], name[0]))
        for digest in self._spans.pop(name, ()):
            self._spanned_units[digest] -= 1
            if not self._spanned_units[digest]:
                del self._spanned_units[digest]
