"""Gives sequences their blocks: finds hits, shares blocks, and names each block once it is full."""

from warmroute_index.hit_rule import hit_tokens, registration_bound, resume_ends
from warmroute_index.layout import GroupKind, Layout
from warmroute_index.ledger import BlockRemoved, BlockStored, CacheEvent
from warmroute_workers.cache.pool import BlockName, BlockPool
from warmroute_workers.cache.sequence import Sequence

_PUBLISHED_GROUP = 0


class CacheManager:
    def __init__(self, layout: Layout, total_blocks: int, *, prefix_caching: bool = True) -> None:
        if any(group.kind is not GroupKind.FULL for group in layout.groups):
            raise ValueError("the block manager holds full-attention groups only")
        self.layout = layout
        self.prefix_caching = prefix_caching
        self.pool = BlockPool(total_blocks, self._note_eviction)
        self._events: list[CacheEvent] = []

    def as_tokens(self, blocks: int) -> int:
        """The length of a sequence that would fill this many blocks."""
        step = self.layout.scheduler_block_tokens
        return blocks // sum(step // group.block_tokens for group in self.layout.groups) * step

    def take_events(self) -> list[CacheEvent]:
        events, self._events = self._events, []
        return events

    def hit_tokens(self, sequence: Sequence) -> int:
        if not self.prefix_caching:
            return 0
        sequence.extend_digests(self.layout)
        return hit_tokens(
            self.layout,
            sequence.hit_rule_tokens,
            lambda group, end: self.pool.find(self._name(sequence, group, end)) is not None,
        )

    def admit(self, sequence: Sequence, hit: int) -> bool:
        """Pin the blocks of the hit, if the cache also has room for the rest of the sequence's tokens."""
        tables = [
            [self._find(sequence, number, end) for end in resume_ends(self.layout, group, hit) if end <= hit]
            for number, group in enumerate(self.layout.groups)
        ]
        idle_blocks = sum(not self.pool.is_pinned(block) for table in tables for block in table)
        if idle_blocks + sum(self._missing(tables, len(sequence.token_ids))) > self.pool.available_blocks:
            return False
        for table in tables:
            for block in table:
                self.pool.pin(block)
        sequence.block_tables, sequence.computed_tokens = tables, hit
        return True

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Give the sequence blocks for its first `tokens`, all or none."""
        missing = self._missing(sequence.block_tables, tokens)
        if sum(missing) > self.pool.available_blocks:
            return False
        for table, blocks in zip(sequence.block_tables, missing, strict=True):
            table.extend(self.pool.allocate() for _ in range(blocks))
        return True

    def advance(self, sequence: Sequence, computed_tokens: int) -> None:
        """Note that more tokens have KV, and offer the blocks that they filled for reuse."""
        before, sequence.computed_tokens = sequence.computed_tokens, computed_tokens
        if not self.prefix_caching:
            return
        sequence.extend_digests(self.layout)
        for number, group in enumerate(self.layout.groups):
            first, stop = (
                registration_bound(self.layout, group, tokens) // group.block_tokens
                for tokens in (before, computed_tokens)
            )
            for position in range(first, stop):
                self._register(sequence, number, position)

    def release(self, sequence: Sequence) -> None:
        # Tail first, so that eviction shortens a prefix from its end and never cuts a hole in it.
        for table in sequence.block_tables:
            for block in reversed(table):
                self.pool.release(block)
        sequence.block_tables, sequence.computed_tokens = [], 0

    def _register(self, sequence: Sequence, group: int, position: int) -> None:
        table, block_tokens = sequence.block_tables[group], self.layout.groups[group].block_tokens
        start = position * block_tokens
        name = self._name(sequence, group, start + block_tokens)
        twin = self.pool.find(name)
        if twin is None:
            self.pool.name(table[position], name)
            if group == _PUBLISHED_GROUP:
                parent = self._name(sequence, group, start)[1] if start else None
                self._events.append(BlockStored(name[1], parent))
        elif twin != table[position]:
            # The same KV is cached already. A full block is never written again, so share that one.
            self.pool.pin(twin)
            self.pool.release(table[position])
            table[position] = twin

    def _name(self, sequence: Sequence, group: int, end: int) -> BlockName:
        return group, sequence.digests[end // self.layout.hash_unit_tokens - 1]

    def _find(self, sequence: Sequence, group: int, end: int) -> int:
        block = self.pool.find(self._name(sequence, group, end))
        assert block is not None, "the hit names a block that is not cached"
        return block

    def _missing(self, tables: list[list[int]], tokens: int) -> list[int]:
        return [
            -(-tokens // group.block_tokens) - len(table)
            for group, table in zip(self.layout.groups, tables, strict=True)
        ]

    def _note_eviction(self, name: BlockName) -> None:
        if name[0] == _PUBLISHED_GROUP:
            self._events.append(BlockRemoved(name[1]))
