"""Attention for decoding. A group of rows is one token's, and a chunk has a slot for each lane of a vector."""

import operator
from functools import cache, partial

from warmroute_workers.engine.cpu.attention import Operands, Shape
from warmroute_workers.engine.cpu.compiler import Kernel
from warmroute_workers.engine.cpu.language import LANES, Code, Value

_SUM_REGISTERS = 16


@cache
def compile_token_attention(shape: Shape) -> Kernel:
    return Kernel(partial(_attend, shape))


def _attend(shape: Shape, code: Code, item: Value) -> None:
    group = _Token(shape, code, operands := Operands(shape, code, item))
    with code.loop(operands.start, operands.end, LANES) as chunk:
        group.multiply_keys(chunk)
        group.weigh(chunk)
        group.add_values(chunk)
    group.finish()


class _Token:
    def __init__(self, shape: Shape, code: Code, operands: Operands) -> None:
        self._code, self._operands = code, operands
        rows, width = self._rows, self._width = shape.heads_per_kv_head, shape.dimensions
        self._queries, self._sums = code.scratch(rows * width), code.scratch(rows * width)
        self._products = code.scratch(rows * LANES * LANES)
        # A vector for each row. A total is the sum of its lanes.
        self._highest, self._totals, self._weights, self._decays = (code.scratch(rows * LANES) for _ in range(4))
        with code.loop(0, rows) as row:
            query = operands.query(operands.first_row + row)
            with code.loop(0, width, LANES) as at:
                self._queries.store(row * width + at, query.load(at, LANES) * operands.scale)
                self._sums.store(row * width + at, code.number(0).spread(LANES))
            highest, total = operands.first_softmax(operands.first_row + row)
            self._highest.store(row * LANES, highest.spread(LANES))
            self._totals.store(row * LANES, total.spread(LANES) / LANES)

    def multiply_keys(self, chunk: Value) -> None:
        """For each row and slot, a vector whose lanes add up to the score."""
        with self._code.loop(0, LANES) as slot:
            self._operands.prefetch(chunk + slot + LANES)
            key = self._operands.key(chunk + slot)
            parts = {at: key.load(at, LANES) for at in range(0, self._width, LANES)}
            with self._code.loop(0, self._rows) as row:
                product, query = self._code.number(0), self._queries + row * self._width
                for at, part in parts.items():
                    product = product.plus_product(part, query.load(at, LANES))
                self._products.store((row * LANES + slot) * LANES, product)

    def weigh(self, chunk: Value) -> None:
        is_seen = self._code.lane_numbers() < self._operands.end - chunk
        with self._code.loop(0, self._rows * LANES, LANES) as at:
            products = self._products + at * LANES
            scores = _sum_each([products.load(slot * LANES, LANES) for slot in range(LANES)])
            before = self._highest.load(at, LANES)
            highest = scores.across(Value.at_least).at_least(before)
            weights, decay = (scores - highest).exp2().where(is_seen, 0), (before - highest).exp2()
            self._highest.store(at, highest)
            self._totals.store(at, weights.plus_product(self._totals.load(at, LANES), decay))
            self._weights.store(at, weights)
            self._decays.store(at, decay)

    def add_values(self, chunk: Value) -> None:
        """As many dimensions at a time as leave all rows' sums in registers."""
        code, width, rows = self._code, self._width, range(self._rows)
        fitting = range(LANES, max(1, _SUM_REGISTERS // self._rows) * LANES + 1, LANES)
        step = max(dimensions for dimensions in fitting if width % dimensions == 0)
        with code.loop(0, width, step) as first:
            sums, decays = self._sums + first, [self._decays.load(row * LANES, LANES) for row in rows]
            places = [(row, at) for row in rows for at in range(0, step, LANES)]
            running = [code.variable(sums.load(row * width + at, LANES) * decays[row]) for row, at in places]
            with code.loop(0, LANES) as slot:
                value = self._operands.value(chunk + slot) + first
                parts = {at: value.load(at, LANES) for at in range(0, step, LANES)}
                weights = [(self._weights + slot).load(row * LANES).spread(LANES) for row in rows]
                for (row, at), total in zip(places, running, strict=True):
                    total.value = total.value.plus_product(parts[at], weights[row])
            for (row, at), total in zip(places, running, strict=True):
                sums.store(row * width + at, total.value)

    def finish(self) -> None:
        with self._code.loop(0, self._rows) as row:
            output = self._operands.output(self._operands.first_row + row)
            total = self._totals.load(row * LANES, LANES).across(operator.add)
            with self._code.loop(0, self._width, LANES) as at:
                output.store(at, self._sums.load(row * self._width + at, LANES) / total)


def _sum_each(vectors: list[Value]) -> Value:
    """One vector with the sum of each one's lanes. A round adds neighbouring lanes, and packs two vectors into one."""
    evens, odds = range(0, 2 * LANES, 2), range(1, 2 * LANES, 2)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [left.shuffle(evens, right) + left.shuffle(odds, right) for left, right in pairs]
    return vectors[0]
