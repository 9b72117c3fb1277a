"""The size of a KV cache, in pages and in tokens.

A cache *of T tokens* holds that many in every attention group, plus what one sequence needs beside them. A
sequence of T tokens thus always fits. Windows and states are kept sparsely, so such a cache holds more prefixes.
"""

from dataclasses import dataclass
from typing import Self

from warmroute_index.layout import GroupKind, Layout

_SPARE_STATES = 4
"""One to work in, one to start from, and two to save."""


@dataclass(frozen=True)
class Budget:
    total_pages: int
    block_pages: tuple[int, ...]
    """For each cache group, the pages of one block. A recurrent group's block is one state."""

    @classmethod
    def for_tokens(cls, layout: Layout, block_pages: tuple[int, ...], tokens: int) -> Self:
        spare_pages, stride_pages = _costs(layout, block_pages)
        return cls(spare_pages + tokens // layout.scheduler_block_tokens * stride_pages, block_pages)

    def tokens(self, layout: Layout) -> int:
        spare_pages, stride_pages = _costs(layout, self.block_pages)
        return max(0, self.total_pages - spare_pages) // stride_pages * layout.scheduler_block_tokens


def _costs(layout: Layout, block_pages: tuple[int, ...]) -> tuple[int, int]:
    """The pages that a sequence needs at any length, and those for each scheduler block of it."""
    spare_pages = stride_pages = 0
    for group, pages in zip(layout.groups, block_pages, strict=True):
        if group.kind is GroupKind.RECURRENT:
            spare_pages += _SPARE_STATES * pages
        else:
            stride_pages += layout.scheduler_block_tokens // group.block_tokens * pages
            if layout.partial_hits or layout.drop_tokens(group):  # The block that a hit copies.
                spare_pages += pages
    return spare_pages, stride_pages
