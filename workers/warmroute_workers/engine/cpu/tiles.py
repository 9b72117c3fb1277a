"""The inner step of a matrix product. A *tile* is a few rows of three vectors of sums, in AVX-512's 32 registers.

Factors come as *words* of 32 bits: a float32, or two bfloat16s that are neighbours along the summed dimension.
"""

from collections.abc import Iterable, Sequence

import torch

from warmroute_workers.engine.cpu.language import LANES, Array, Code, Value
from warmroute_workers.engine.cpu.support import has_instructions, has_kernels

TILE_ROWS = 8
TILE_COLUMNS = 3 * LANES
VECTOR_STARTS = range(0, TILE_COLUMNS, LANES)


def has_tiles(device: torch.device, dtype: torch.dtype) -> bool:
    if not has_kernels(device, dtype) or not has_instructions("avx512_f"):
        return False
    # Where torch has AMX, its bfloat16 products are out of a vector's reach.
    return dtype is torch.float32 or (has_instructions("avx512_bf16") and not has_instructions("amx_tile"))


class Tile:
    def __init__(self, code: Code, dtype: torch.dtype, first_sums: Iterable[Iterable[Value]]) -> None:
        self._has_pairs = dtype is torch.bfloat16
        self._sums = [[code.variable(vector) for vector in row] for row in first_sums]

    def add_products(self, rows: Sequence[Array], vectors: Sequence[Value]) -> None:
        """Of the first word of each of `rows`, and each of `vectors` of words."""
        for sums, row in zip(self._sums, rows, strict=True):
            word = row.view(torch.int32).load(0).spread(LANES)
            for total, words in zip(sums, vectors, strict=True):
                if self._has_pairs:
                    total.value = total.value.plus_pair_products(words, word)
                else:
                    total.value = total.value.plus_product(words.as_float(), word.as_float())

    def sums(self) -> list[tuple[int, int, Value]]:
        """Each vector, behind its row and its first column."""
        return [
            (row, column, total.value)
            for row, sums in enumerate(self._sums)
            for column, total in zip(VECTOR_STARTS, sums, strict=True)
        ]
