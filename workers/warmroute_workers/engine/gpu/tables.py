"""The block tables of the running sequences, kept on the device and changed by differences.

Each sequence has a row. It lists every cache group in turn, block by block, with all the pages of each block.
"""

from bisect import bisect_left
from collections.abc import Callable
from itertools import accumulate, chain

import numpy as np
import torch
from torch import Tensor

from warmroute_workers.cache.pool import Block
from warmroute_workers.cache.sequence import Sequence
from warmroute_workers.engine.pages import Geometry, Pages
from warmroute_workers.engine.upload import Upload


def table_columns(geometry: Geometry, longest_tokens: int) -> list[int]:
    """The length of a row, for each group."""
    blocks = longest_tokens // geometry.block_tokens + 1
    return [
        pages * (1 if group == geometry.state_group else blocks) for group, pages in enumerate(geometry.block_pages)
    ]


class BlockTables:
    def __init__(self, pages: Pages, upload: Upload, sequences: int, longest_tokens: int) -> None:
        self.pages = pages
        self.upload = upload
        *self._first_columns, self.row_stride = accumulate(table_columns(pages.geometry, longest_tokens), initial=0)
        self._memory = torch.zeros(sequences * self.row_stride, dtype=torch.int32, device=pages.device)
        self._starts = [
            [self._memory[first + page :] for page in range(block_pages)]
            for first, block_pages in zip(self._first_columns, pages.geometry.block_pages, strict=True)
        ]
        self._free_rows = list(range(sequences))
        # Each admission makes new tables, so their identity stands for it. They are held, so that it is not reused.
        self._rows: dict[int, tuple[int, list[list[Block]]]] = {}

    def start_of(self, group: int, page: int = 0) -> Tensor:
        """The memory from that page of the group's first block, in the first row."""
        return self._starts[group][page]

    def row_of(self, block_tables: list[list[Block]]) -> int:
        return self._rows[id(block_tables)][0]

    def assign_rows(self, sequences: list[Sequence]) -> None:
        """To these sequences, and to no others."""
        running = {id(sequence.block_tables): sequence for sequence in sequences}
        for key in self._rows.keys() - running.keys():
            self._free_rows.append(self._rows.pop(key)[0])
        for key in running.keys() - self._rows.keys():
            self._rows[key] = (self._free_rows.pop(), running[key].block_tables)
            running[key].unchanged_blocks = 0

    def plan_update(self, sequences: list[Sequence]) -> Callable[[], object]:
        """Add what has changed in their tables to the upload. Call the result once that is sent."""
        geometry = self.pages.geometry
        places: list[int] = []
        pages: list[int] = []
        for sequence in sequences:
            tables, unchanged = sequence.block_tables, sequence.unchanged_blocks
            if unchanged == len(tables[0]):
                continue
            row_start = self.row_of(tables) * self.row_stride
            for group, table in enumerate(tables):
                first = bisect_left(table, True, min(unchanged, len(table)), key=bool)  # Past what a window has left.
                start = row_start + self._first_columns[group]
                block_pages = geometry.block_pages[group]
                places += range(start + first * block_pages, start + len(table) * block_pages)
                pages += chain.from_iterable(table[first:])
            sequence.unchanged_blocks = len(tables[0])
        if not places:
            return lambda: None
        index = self.upload.add(np.array(places, np.int64))
        values = self.upload.add(np.array(pages, np.int32))
        return lambda: self._memory.index_copy_(0, index, values)
