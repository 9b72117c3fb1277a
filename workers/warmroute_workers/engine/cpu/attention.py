"""What the two attention kernels share: the shape that they are compiled for, and how they find their operands.

Both read the paged cache in place, a *chunk* of slots at a time, and keep a running softmax in powers of two. A chunk
that would reach past the last slot repeats it, so nothing else is ever read. A *row* is one token's query in one of
the heads that share a KV head.
"""

import math
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from warmroute_workers.engine.cpu.compiler import Kernel
from warmroute_workers.engine.cpu.language import Array, Code, Value

_LOG2_E = math.log2(math.e)
_CACHE_LINE_BYTES = 64
_LOWEST_SCORE = -1e30
"""Finite, so that a row can begin with a chunk of which it sees nothing."""


class Shape(NamedTuple):
    dtype: torch.dtype
    kv_heads: int
    heads_per_kv_head: int
    dimensions: int
    has_sinks: bool


class Work(NamedTuple):
    """Contiguous tensors of int64."""

    slots: Tensor
    seen: Tensor
    """[token, 2]: where the part of `slots` that each token sees starts and ends."""
    groups: Tensor
    """[group, 2]: the same for rows of one sequence that are attended for together. With a KV head, each is an item."""


def launch(
    kernel: Kernel, shape: Shape, work: Work, plane: Tensor, query: Tensor, scale: float, sinks: Tensor | None
) -> Tensor:
    """`query` and the result are [token, head, dimension]."""
    expected = (work.seen.shape[0], shape.kv_heads * shape.heads_per_kv_head, shape.dimensions)
    if query.shape != expected or query.dtype is not shape.dtype or shape.has_sinks != (sinks is not None):
        raise ValueError(f"attention for {expected[0]} tokens of {shape} got {query.shape} in {query.dtype}")
    if query.stride(2) != 1:
        query = query.contiguous()
    sinks = None if sinks is None else sinks.float().expand(expected[1]).contiguous()
    output = query.new_empty(expected)
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (output, query, plane, sinks, *work)]
    values = work.slots.shape[0] * 2 * shape.kv_heads * shape.dimensions
    scale_bits = int.from_bytes(struct.pack(">f", scale * _LOG2_E))
    kernel(work.groups.shape[0] * shape.kv_heads, values, *addresses, *query.stride()[:2], scale_bits)
    return output


class Operands:
    """The arguments of `launch`, as one item of a kernel sees them."""

    def __init__(self, shape: Shape, code: Code, item: Value) -> None:
        self._shape, self._code, self._kv_head = shape, code, item % shape.kv_heads
        self._output, self._query, self._plane = code.arrays(shape.dtype, 3)
        (self._sinks,) = code.arrays(torch.float32, 1)
        self._slots, self._seen, groups = code.arrays(torch.int64, 3)
        self._token_stride, self._head_stride, scale_bits = code.integers(3)
        self.first_row, self.end_row = (groups.load(item // shape.kv_heads * 2 + side) for side in range(2))
        self.start, self.end = self.seen(self.first_row)[0], self.seen(self.end_row - 1)[1]
        self.scale = scale_bits.to_int32().as_float()

    def seen(self, row: Value) -> tuple[Value, Value]:
        token, _ = self._token_and_head(row)
        return self._seen.load(token * 2), self._seen.load(token * 2 + 1)

    def query(self, row: Value) -> Array:
        token, head = self._token_and_head(row)
        return self._query + token * self._token_stride + head * self._head_stride

    def output(self, row: Value) -> Array:
        (token, head), shape = self._token_and_head(row), self._shape
        return self._output + (token * shape.kv_heads * shape.heads_per_kv_head + head) * shape.dimensions

    def first_softmax(self, row: Value) -> tuple[Value, Value]:
        """The highest score and the sum of weights before any slot. A sink is a score without a value."""
        if not self._shape.has_sinks:
            return self._code.number(_LOWEST_SCORE), self._code.number(0)
        return self._sinks.load(self._token_and_head(row)[1]) * _LOG2_E, self._code.number(1)

    def key(self, column: Value) -> Array:
        slot = self._slots.load(column.at_most(self.end - 1))
        return self._plane + (slot * 2 * self._shape.kv_heads + self._kv_head) * self._shape.dimensions

    def value(self, column: Value) -> Array:
        return self.key(column) + self._shape.kv_heads * self._shape.dimensions

    def prefetch(self, column: Value) -> None:
        for vector in (self.key(column), self.value(column)):
            for at in range(0, self._shape.dimensions, _CACHE_LINE_BYTES // self._shape.dtype.itemsize):
                vector.prefetch(at)

    def _token_and_head(self, row: Value) -> tuple[Value, Value]:
        heads = self._shape.heads_per_kv_head
        return row // heads, self._kv_head * heads + row % heads
