"""A guess at a server's cache from what was sent to it: an LRU cache of the same size, for what events cannot show."""

from collections import OrderedDict
from collections.abc import Sequence

from warmroute_index.events import BlockRemoved, BlockStored, CacheEvent
from warmroute_index.layout import Layout


class SentBlocks:
    def __init__(self, layout: Layout, cache_tokens: int) -> None:
        self.layout = layout
        self._stride_units = layout.scheduler_block_tokens // layout.hash_unit_tokens
        self._capacity = cache_tokens // layout.scheduler_block_tokens
        # By the last hash of a stretch that all groups end a block with, how to withdraw it. The oldest come first.
        self._held: OrderedDict[bytes, list[BlockRemoved]] = OrderedDict()

    @property
    def used_tokens(self) -> int:
        return len(self._held) * self.layout.scheduler_block_tokens

    def holds(self, digest: bytes) -> bool:
        return digest in self._held

    def add(self, digests: list[bytes]) -> list[CacheEvent]:
        events: list[CacheEvent] = []
        ends = range(self._stride_units, len(digests) + 1, self._stride_units)[: self._capacity]
        for end in ends:
            if digests[end - 1] not in self._held:
                stores = [
                    block
                    for number in range(len(self.layout.groups))
                    for block in whole_blocks(self.layout, number, digests, end - self._stride_units, end)
                ]
                self._held[digests[end - 1]] = [BlockRemoved(store.digests[-1], store.group) for store in stores]
                events += stores
        for end in reversed(ends):  # A tail goes before its head.
            self._held.move_to_end(digests[end - 1])
        return events + self._evict(self._capacity)

    def clear(self) -> list[CacheEvent]:
        return self._evict(0)

    def _evict(self, keep: int) -> list[CacheEvent]:
        return [removal for _ in range(len(self._held) - keep) for removal in self._held.popitem(last=False)[1]]


def whole_blocks(layout: Layout, number: int, digests: Sequence[bytes], start: int, end: int) -> list[BlockStored]:
    """The blocks of one group that lie between two places in a prompt's hashes."""
    unit = layout.hash_unit_tokens
    units = layout.groups[number].block_tokens // unit
    return [
        BlockStored(tuple(digests[at : at + units]), digests[at - 1] if at else None, number, (at + units) * unit)
        for at in range(start, end, units)
    ]
