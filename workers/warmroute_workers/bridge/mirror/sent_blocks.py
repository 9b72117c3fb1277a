"""A guess at a server's cache from what was sent to it: an LRU cache of the same size, for what events cannot show.

A prompt uses all its blocks, and a tail is evicted before its head. So what is held is a tree, of which only leaves go,
and it is enough to keep the order of the prompts' *tips*. A turn then costs only as much as is new in it.

    [ system ][ task A ][ turn 2 ]*     * tips
              [ task B ]*
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence

import msgspec

from warmroute_index.events import BlockRemoved, BlockStored, CacheEvent
from warmroute_index.layout import Layout


class _Stretch(msgspec.Struct, gc=False):
    """Tokens that all groups end a block with. It is known by its last hash."""

    blocks: tuple[BlockStored, ...]
    """The collector of garbage would go through a list again and again."""
    children: int = 0


class SentBlocks:
    def __init__(self, layout: Layout, cache_tokens: int) -> None:
        self.layout = layout
        self._stride_units = layout.scheduler_block_tokens // layout.hash_unit_tokens
        self._capacity = cache_tokens // layout.scheduler_block_tokens
        self._held: dict[bytes, _Stretch] = {}
        self._tips: OrderedDict[bytes, None] = OrderedDict()  # The oldest come first.

    @property
    def used_tokens(self) -> int:
        return len(self._held) * self.layout.scheduler_block_tokens

    def holds(self, digest: bytes) -> bool:
        return digest in self._held

    def add(self, digests: Sequence[bytes]) -> list[CacheEvent]:
        stride = self._stride_units
        ends = range(stride, len(digests) + 1, stride)[: self._capacity]
        if not ends:
            return []
        first_new = bisect_left(ends, True, key=lambda end: digests[end - 1] not in self._held)
        stores = self._hold(digests, first_new * stride, ends[-1])
        tip = digests[ends[-1] - 1]
        self._tips[tip] = None
        self._tips.move_to_end(tip)
        return [*stores, *self._evict(self._capacity)]

    def clear(self) -> list[CacheEvent]:
        return self._evict(0)

    def _hold(self, digests: Sequence[bytes], start: int, end: int) -> list[BlockStored]:
        stretches: list[list[BlockStored]] = [[] for _ in range(start, end, self._stride_units)]
        for number, group in enumerate(self.layout.groups):
            blocks_each = self.layout.scheduler_block_tokens // group.block_tokens
            for at, block in enumerate(whole_blocks(self.layout, number, digests, start, end)):
                stretches[at // blocks_each].append(block)
        for blocks in stretches:
            if parent := blocks[0].parent:
                self._held[parent].children += 1
            self._held[blocks[-1].digests[-1]] = _Stretch(tuple(blocks))
        return [block for blocks in stretches for block in blocks]

    def _evict(self, keep: int) -> list[CacheEvent]:
        removals: list[CacheEvent] = []
        while len(self._held) > keep:
            tip, _ = self._tips.popitem(last=False)
            if self._held[tip].children:  # A later prompt has gone on from here.
                continue
            blocks = self._held.pop(tip).blocks
            removals += [BlockRemoved(block.digests[-1], block.group) for block in blocks]
            if parent := blocks[0].parent:
                self._held[parent].children -= 1
                self._mark_oldest(parent)
        return removals

    def _mark_oldest(self, digest: bytes) -> None:
        if digest not in self._tips:
            self._tips[digest] = None
            self._tips.move_to_end(digest, last=False)


def whole_blocks(layout: Layout, number: int, digests: Sequence[bytes], start: int, end: int) -> list[BlockStored]:
    """The blocks of one group that lie between two places in a prompt's hashes."""
    unit = layout.hash_unit_tokens
    units = layout.groups[number].block_tokens // unit
    own = digests[start:end]
    parents = [digests[start - 1] if start else None, *own]
    return [
        BlockStored(tuple(own[at : at + units]), parents[at], number, (start + at + units) * unit)
        for at in range(0, len(own), units)
    ]
