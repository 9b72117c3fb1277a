"""Attention for prompts, as two matrix products for each chunk.

A group's rows lie across the lanes, as the columns of a tile. So a softmax never has to combine lanes, and keys are
used as they lie in the cache. In bfloat16 the weights are rounded before they meet the values; the scores never are.
"""

import math
from functools import cache, partial

import torch

from warmroute_workers.engine.cpu.attention import Operands, Shape
from warmroute_workers.engine.cpu.compiler import Kernel
from warmroute_workers.engine.cpu.language import LANES, Array, Code, Value
from warmroute_workers.engine.cpu.tiles import TILE_COLUMNS, TILE_ROWS, VECTOR_STARTS, Tile

GROUP_ROWS = TILE_COLUMNS
_CHUNK_SLOTS = 64


@cache
def compile_tile_attention(shape: Shape) -> Kernel:
    return Kernel(partial(_attend, shape))


def _attend(shape: Shape, code: Code, item: Value) -> None:
    group = _Group(shape, code, operands := Operands(shape, code, item))
    with code.loop(operands.start, operands.end, _CHUNK_SLOTS) as chunk:
        group.score(chunk)
        group.weigh()
        group.add_values(chunk)
    group.finish()


class _Group:
    """Each array but `_values` is [..., row]. A short group repeats its last row."""

    def __init__(self, shape: Shape, code: Code, operands: Operands) -> None:
        self._code, self._operands, self._dtype, self._width = code, operands, shape.dtype, shape.dimensions
        self._per_word = torch.int32.itemsize // shape.dtype.itemsize
        self._key_words, chunk_words = self._width // self._per_word, _CHUNK_SLOTS // self._per_word
        self._queries = code.scratch(self._key_words * GROUP_ROWS, torch.int32)
        self._weights = code.scratch(chunk_words * GROUP_ROWS, torch.int32)
        self._values = code.scratch(chunk_words * self._width, torch.int32)
        self._scores, self._sums = code.scratch(_CHUNK_SLOTS * GROUP_ROWS), code.scratch(self._width * GROUP_ROWS)
        self._highest, self._totals, self._decays = (code.scratch(GROUP_ROWS) for _ in range(3))
        self._starts, self._ends = (code.scratch(GROUP_ROWS, torch.int32) for _ in range(2))
        with code.loop(0, GROUP_ROWS) as lane:
            row = (operands.first_row + lane).at_most(operands.end_row - 1)
            query = operands.query(row).view(torch.int32)
            with code.loop(0, self._key_words) as word:
                self._queries.store(word * GROUP_ROWS + lane, query.load(word))
            firsts = (*operands.first_softmax(row), *(column.to_int32() for column in operands.seen(row)))
            for array, first in zip((self._highest, self._totals, self._starts, self._ends), firsts, strict=True):
                array.store(lane, first)
        with code.loop(0, self._width * GROUP_ROWS, LANES) as at:
            self._sums.store(at, code.number(0).spread(LANES))

    def score(self, chunk: Value) -> None:
        code = self._code
        with code.loop(0, _CHUNK_SLOTS, TILE_ROWS) as first:
            keys = [self._operands.key(chunk + first + slot).view(torch.int32) for slot in range(TILE_ROWS)]
            tile = Tile(code, self._dtype, [[code.number(0).spread(LANES)] * len(VECTOR_STARTS)] * TILE_ROWS)
            with code.loop(0, self._key_words) as word:
                tile.add_products([key + word for key in keys], _vectors(self._queries + word * GROUP_ROWS))
            scores = self._scores + first * GROUP_ROWS
            for slot, row, products in tile.sums():
                scores.store(slot * GROUP_ROWS + row, products)
            with code.loop(0, TILE_ROWS) as later:
                self._operands.prefetch(chunk + first + later + _CHUNK_SLOTS)
        with code.loop(0, GROUP_ROWS, LANES) as lane:
            starts, ends = self._starts.load(lane, LANES), self._ends.load(lane, LANES)
            highest = code.variable(before := self._highest.load(lane, LANES))
            with code.loop(0, _CHUNK_SLOTS) as number:
                column, at = (chunk + number).to_int32(), number * GROUP_ROWS + lane
                scaled = self._scores.load(at, LANES) * self._operands.scale
                masked = scaled.where((starts < column + 1) & (column < ends), -math.inf)
                self._scores.store(at, masked)
                highest.value = highest.value.at_least(masked)
            self._highest.store(lane, highest.value)
            self._decays.store(lane, (before - highest.value).exp2())

    def weigh(self) -> None:
        code = self._code
        with code.loop(0, GROUP_ROWS, LANES) as lane:
            highest = self._highest.load(lane, LANES)
            total = code.variable(self._totals.load(lane, LANES) * self._decays.load(lane, LANES))
            with code.loop(0, _CHUNK_SLOTS // self._per_word) as word:
                scores = [self._scores.load(slot * GROUP_ROWS + lane, LANES) for slot in self._slots_of(word)]
                weights = [(score - highest).exp2() for score in scores]
                total.value = sum(weights, total.value)
                self._weights.store(word * GROUP_ROWS + lane, _to_words(weights))
            self._totals.store(lane, total.value)

    def add_values(self, chunk: Value) -> None:
        code, width, words = self._code, self._width, _CHUNK_SLOTS // self._per_word
        with code.loop(0, words) as word:
            values = [self._operands.value(chunk + slot) for slot in self._slots_of(word)]
            with code.loop(0, width, LANES) as at:
                self._values.store(word * width + at, _to_words([value.load(at, LANES) for value in values]))
        with code.loop(0, width, TILE_ROWS) as first:
            sums, decays = self._sums + first * GROUP_ROWS, _vectors(self._decays)
            earlier = [_vectors(sums + dimension * GROUP_ROWS) for dimension in range(TILE_ROWS)]
            tile = Tile(code, self._dtype, [map(Value.__mul__, vectors, decays) for vectors in earlier])
            with code.loop(0, words) as word:
                value = self._values + word * width + first
                tile.add_products([value + at for at in range(TILE_ROWS)], _vectors(self._weights + word * GROUP_ROWS))
            for dimension, row, total in tile.sums():
                sums.store(dimension * GROUP_ROWS + row, total)

    def finish(self) -> None:
        code, operands, own = self._code, self._operands, self._code.scratch(self._width)
        with code.loop(0, operands.end_row - operands.first_row) as lane:
            with code.loop(0, self._width) as dimension:
                own.store(dimension, self._sums.load(dimension * GROUP_ROWS + lane))
            output = operands.output(operands.first_row + lane)
            with code.loop(0, self._width, LANES) as at:
                output.store(at, own.load(at, LANES) / self._totals.load(lane))

    def _slots_of(self, word: Value) -> list[Value]:
        return [word * self._per_word + half for half in range(self._per_word)]


def _vectors(rows: Array) -> list[Value]:
    return [rows.load(at, LANES) for at in VECTOR_STARTS]


def _to_words(vectors: list[Value]) -> Value:
    """One vector of float32 as it is, or two rounded to bfloat16."""
    if len(vectors) == 1:
        return vectors[0].as_bits()
    low, high = (vector.as_bits() + 0x8000 for vector in vectors)
    return (low >> 16) + (high & -0x10000)
