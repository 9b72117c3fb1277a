"""A layer's small operations, each in one pass over a row and in float32, where torch takes several."""

import math
import operator
from functools import cache

import torch
from torch import Tensor

from warmroute_workers.engine.cpu.compiler import Kernel
from warmroute_workers.engine.cpu.language import LANES, Code, Value


def rms_norm(rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    width, values = rows.shape[-1], rows.numel()
    if weight.shape != (width,) or weight.dtype is not rows.dtype:
        raise ValueError(f"a norm of {len(weight)} values in {weight.dtype} got {width} in {rows.dtype}")
    rows, weight = rows.contiguous(), weight.contiguous()
    output = torch.empty_like(rows)
    addresses = (output.data_ptr(), rows.data_ptr(), weight.data_ptr())
    _compile_norm(rows.dtype, width, epsilon)(values // width, values, *addresses)
    return output


def rotate(heads: Tensor, count: int, cos: Tensor, sin: Tensor) -> None:
    """Rotate each token's first `count` heads in place. `heads` is [token, head, dimension], the rest a `Rotation`."""
    tokens, all_heads, dimensions = heads.shape
    is_alike = cos.shape == sin.shape == (tokens, 1, dimensions) and cos.dtype is sin.dtype is heads.dtype
    if not is_alike or count > all_heads or not heads.is_contiguous():
        raise ValueError(f"cannot rotate {count} heads of {heads.shape} in {heads.dtype} by {cos.shape} in {cos.dtype}")
    cos, sin = cos.contiguous(), sin.contiguous()
    addresses = (heads.data_ptr(), cos.data_ptr(), sin.data_ptr())
    _compile_rotation(heads.dtype, dimensions)(tokens, heads.numel(), *addresses, count, all_heads)


def silu_gate(gate_up: Tensor) -> Tensor:
    """The SiLU of each row's first half, times its second half."""
    (rows, width), gate_up = gate_up.shape, gate_up.contiguous()
    output = gate_up.new_empty((rows, width // 2))
    _compile_gate(gate_up.dtype, width)(rows, rows * width, output.data_ptr(), gate_up.data_ptr())
    return output


@cache
def _compile_norm(dtype: torch.dtype, width: int, epsilon: float) -> Kernel:
    lanes = math.gcd(width, LANES)

    def write(code: Code, row: Value) -> None:
        output, inputs = (rows + row * width for rows in code.arrays(dtype, 2))
        (weight,) = code.arrays(dtype, 1)
        squares = code.variable(code.number(0).spread(lanes))
        with code.loop(0, width, lanes) as at:
            values = inputs.load(at, lanes)
            squares.value = squares.value.plus_product(values, values)
        factor = code.number(1) / (squares.value.across(operator.add) / width + epsilon).sqrt()
        with code.loop(0, width, lanes) as at:
            output.store(at, inputs.load(at, lanes) * factor * weight.load(at, lanes))

    return Kernel(write)


@cache
def _compile_rotation(dtype: torch.dtype, dimensions: int) -> Kernel:
    half = dimensions // 2
    lanes = math.gcd(half, LANES)

    def write(code: Code, token: Value) -> None:
        (heads,) = code.arrays(dtype, 1)
        cos, sin = (table + token * dimensions for table in code.arrays(dtype, 2))
        count, all_heads = code.integers(2)
        with code.loop(0, count) as number, code.loop(0, half, lanes) as at:
            head = heads + (token * all_heads + number) * dimensions
            low, high = head.load(at, lanes), head.load(at + half, lanes)
            for place, own, other in ((at, low, high), (at + half, high, low)):
                head.store(place, (own * cos.load(place, lanes)).plus_product(other, sin.load(place, lanes)))

    return Kernel(write)


@cache
def _compile_gate(dtype: torch.dtype, width: int) -> Kernel:
    half = width // 2
    lanes = math.gcd(half, LANES)

    def write(code: Code, row: Value) -> None:
        outputs, rows = code.arrays(dtype, 2)
        output, inputs = outputs + row * half, rows + row * width
        with code.loop(0, half, lanes) as at:
            gate = inputs.load(at, lanes)
            output.store(at, gate / ((gate * -math.log2(math.e)).exp2() + 1) * inputs.load(at + half, lanes))

    return Kernel(write)
