"""Gives sequences their blocks: finds hits, shares blocks, and takes back those that leave a window.

A cached block is never written where an entry covers it. A hit that ends inside a block, or before a dropped
unit, gets a copy of that block, and a recurrent group works in a copy of the saved state.
"""

from warmroute_index.events import CacheEvent
from warmroute_index.hit_rule import hit_tokens, registration_bound, window_start
from warmroute_index.layout import GroupKind, Layout
from warmroute_workers.cache.budget import Budget
from warmroute_workers.cache.catalog import Catalog
from warmroute_workers.cache.pool import Block
from warmroute_workers.cache.retention import Retention
from warmroute_workers.cache.sequence import Sequence

_GroupHit = tuple[list[Block], Block | None]
"""The start of a group's table, and the block to copy behind it."""


class CacheManager:
    def __init__(self, layout: Layout, budget: Budget, *, prefix_caching: bool = True) -> None:
        self.layout = layout
        self.prefix_caching = prefix_caching
        self.capacity_tokens = budget.tokens(layout)
        self.catalog = Catalog(layout, budget.total_pages)
        self.pool = self.catalog.pool
        self.retention = Retention(layout, budget, self.catalog) if prefix_caching and not layout.is_plain else None
        self.block_pages = budget.block_pages
        self.is_simple = layout == Layout.full_attention(layout.hash_unit_tokens)
        """Whether there is one full-attention group, with a hash for each block and no draft layers."""
        groups = list(enumerate(layout.groups))
        self._attention = [(number, group) for number, group in groups if group.kind is not GroupKind.RECURRENT]
        self._windows = [(number, group) for number, group in groups if group.kind is GroupKind.SLIDING_WINDOW]
        # Without full attention nothing shows where prompts part, so windows then offer every block too.
        self._dense = [(number, group) for number, group in groups if group.kind is GroupKind.FULL] or self._windows

    def as_tokens(self, pages: int) -> int:
        """The share of `capacity_tokens` that this many pages stand for."""
        return -(-pages * self.capacity_tokens // self.pool.total_pages)

    def take_events(self) -> list[CacheEvent]:
        return self.catalog.take_events()

    def hit_tokens(self, sequence: Sequence) -> int:
        if not self.prefix_caching:
            return 0
        sequence.extend_digests(self.layout)
        find = self.catalog.find
        # A long prompt has thousands of blocks, and asking for them one by one would take most of an admission.
        unbroken_units = len(self.pool.find_run(0, sequence.digests)) if self.is_simple else 0
        return hit_tokens(
            self.layout,
            sequence.hit_rule_tokens,
            lambda group, end: bool(find(sequence, group, end)),
            unbroken_tokens=unbroken_units * self.layout.hash_unit_tokens,
        )

    def admit(self, sequence: Sequence, hit: int, tokens: int, step_tokens: int) -> bool:
        """Pin the blocks of the hit, if the cache also has room to reach `tokens` in steps of `step_tokens`."""
        found = [self._blocks_of_hit(sequence, number, hit) for number in range(len(self.layout.groups))]
        if self._pages_to_pin(found, tokens, step_tokens) > self.pool.available_pages:
            return False

        for block in _shared_blocks(found):
            self.pool.pin(block)
        if self.retention:
            self.retention.begin(sequence, hit)
        for group, block_pages, (table, source) in zip(self.layout.groups, self.block_pages, found, strict=True):
            if source or group.kind is GroupKind.RECURRENT:
                table.append(self.pool.allocate(block_pages))
            if source:
                sequence.copies += ((source, table[-1]),)
        sequence.block_tables, sequence.computed_tokens = [table for table, _ in found], hit
        sequence.unchanged_blocks = 0
        return True

    def pages_to_admit(self, sequence: Sequence, hit: int, tokens: int, step_tokens: int) -> int:
        """How many must be available for `admit` to succeed."""
        found = [self._blocks_of_hit(sequence, number, hit) for number in range(len(self.layout.groups))]
        return self._pages_to_pin(found, tokens, step_tokens)

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Give the sequence blocks for its first `tokens`, all or none."""
        if self.is_simple and tokens <= len(sequence.block_tables[0]) * self.layout.hash_unit_tokens:
            return True
        missing = [
            (table, blocks, self.block_pages[number])
            for number, group in self._attention
            if (blocks := -(-tokens // group.block_tokens) - len(table := sequence.block_tables[number])) > 0
        ]
        if missing and sum(blocks * pages for _, blocks, pages in missing) > self.pool.available_pages:
            return False
        for table, blocks, pages in missing:
            table.extend(self.pool.allocate(pages) for _ in range(blocks))
        return True

    def advance(self, sequence: Sequence, computed_tokens: int) -> None:
        """Note that more tokens have KV, and offer what they completed for reuse."""
        before, sequence.computed_tokens = sequence.computed_tokens, computed_tokens
        if self.is_simple and before // (unit := self.layout.hash_unit_tokens) == len(sequence.token_ids) // unit:
            return  # Most steps end no block.
        self._release_sources(sequence)
        if self.prefix_caching:
            sequence.extend_digests(self.layout)
            self._offer_whole_blocks(sequence, before)
        if self.retention:
            self.retention.advance(sequence)
        for number, group in self._windows:
            table = sequence.block_tables[number]
            stop = window_start(group, sequence.latest_position if self.retention else computed_tokens)
            for position in reversed(range(stop // group.block_tokens)):
                if not table[position]:
                    break
                self.pool.release(table[position])
                table[position] = ()

    def release(self, sequence: Sequence) -> None:
        if not sequence.block_tables:
            return
        self._release_sources(sequence)
        pinned = self.retention.end(sequence) if self.retention else []
        for group, table in zip(self.layout.groups, sequence.block_tables, strict=True):
            pinned += [((position + 1) * group.block_tokens, block) for position, block in enumerate(table) if block]
        # Tail first, so that eviction shortens a prefix from its end and never cuts a hole in it.
        for _, block in sorted(pinned, reverse=True):
            self.pool.release(block)
        sequence.block_tables, sequence.computed_tokens = [], 0

    def _pages_to_pin(self, found: list[_GroupHit], tokens: int, step_tokens: int) -> int:
        pages = sum(len(block) for block in _shared_blocks(found) if not self.pool.is_pinned(block))
        for group, block_pages, (table, _) in zip(self.layout.groups, self.block_pages, found, strict=True):
            blocks = 1 if group.kind is GroupKind.RECURRENT else -(-tokens // group.block_tokens) - len(table)
            if group.window_tokens:
                blocks = min(blocks, (group.window_tokens + step_tokens) // group.block_tokens + 2)
            pages += blocks * block_pages
        return pages

    def _blocks_of_hit(self, sequence: Sequence, number: int, hit: int) -> _GroupHit:
        group, covering = self.layout.groups[number], self.catalog.find_covering
        if not hit:
            return [], None
        if group.kind is GroupKind.RECURRENT:
            return [], self.catalog.find(sequence, number, hit)
        size, drop = group.block_tokens, self.layout.drop_tokens(group)
        if self.is_simple:
            return self.pool.find_run(number, sequence.digests[: hit // size]), None
        first = window_start(group, hit) // size
        table: list[Block] = [()] * first
        table += [covering(sequence, number, (position + 1) * size) for position in range(first, hit // size)]
        return table, covering(sequence, number, hit + drop) if drop or hit % size else None

    def _offer_whole_blocks(self, sequence: Sequence, before: int) -> None:
        hashed_tokens = len(sequence.digests) * self.layout.hash_unit_tokens
        for number, group in self._dense:
            table, size = sequence.block_tables[number], group.block_tokens
            bound = min(registration_bound(self.layout, group, sequence.computed_tokens), hashed_tokens)
            for position in range(registration_bound(self.layout, group, before) // size, bound // size):
                if block := table[position]:
                    twin = self.catalog.offer(sequence, number, (position + 1) * size, block)
                    if twin != block:  # The same KV is cached already, and a whole block is never written again.
                        self.pool.exchange(block, twin)
                        table[position] = twin
                        sequence.unchanged_blocks = min(sequence.unchanged_blocks, position)

    def _release_sources(self, sequence: Sequence) -> None:
        for source, _ in sequence.copies:
            self.pool.release(source)
        sequence.copies = ()


def _shared_blocks(found: list[_GroupHit]) -> list[Block]:
    return [block for table, source in found for block in (*table, source) if block]
