"""The spans of a step as arrays, which is how the kernels' plans take them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmroute_workers.engine.gpu.tables import BlockTables
from warmroute_workers.engine.spans import Span

Integers = NDArray[np.int64]


class Padding(NamedTuple):
    """A size of step. Each array of a padded step is as long as any step of that size could need."""

    tokens: int
    is_decode: bool
    """Whether each span has one token."""


class Batch:
    def __init__(self, tables: BlockTables, spans: list[Span], padding: Padding | None = None) -> None:
        self.tables = tables
        self.padding = padding
        self.table_rows = np.array([tables.row_of(span.block_tables) for span in spans], np.int64)
        self.starts = np.array([span.start for span in spans], np.int64)
        self.lengths = np.array([span.end for span in spans], np.int64) - self.starts
        self.first_tokens = self.lengths.cumsum() - self.lengths
        self.token_spans, offsets = spread(self.lengths)
        self.positions = self.starts[self.token_spans] + offsets
        self.tokens = padding.tokens if padding else len(self.positions)
        """With the padding."""


def spread(counts: Integers) -> tuple[Integers, Integers]:
    """Number the members of groups of these sizes: each one's group, and its place in that. 2, 1 gives 001 and 010."""
    groups = np.arange(len(counts)).repeat(counts)
    return groups, np.arange(len(groups)) - (counts.cumsum() - counts)[groups]


def as_records(rows: int, *fields: NDArray[Any] | int, fill: int = 0) -> NDArray[np.int32]:
    """The fields side by side, with rows of `fill` up to that many. The first field is an array."""
    records = np.full((rows, len(fields)), fill, np.int32)
    real = records[: np.size(fields[0])]
    for column, field in enumerate(fields):
        real[:, column] = field
    return records
