"""A layer's small operations, each in one pass over its rows and in float32, where torch takes several."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

_PROGRAM_VALUES = 2048
"""About how many values a program takes."""

_ROTATED_HEADS = 8


def rms_norm(
    rows: Tensor, weight: Tensor, epsilon: float, *, update: Tensor | None = None, gate: Tensor | None = None
) -> Tensor:
    """An `update` is first added to `rows`, in place. The result is multiplied by the SiLU of a `gate`.

    `rows` must be contiguous for an update. A gate is [token, head, dimension], contiguous but for the tokens.
    """
    width = len(weight)
    flat = rows.reshape(-1, width)
    output = torch.empty_like(rows, memory_format=torch.contiguous_format)
    tile_width = next_power_of_2(width)
    tile_rows = max(1, _PROGRAM_VALUES // tile_width)
    gate_stride, gate_heads = (0, 1) if gate is None else (gate.stride(0), gate.shape[1])
    _normalize[(cdiv(len(flat), tile_rows),)](
        *(output, flat, weight, None if update is None else update.contiguous(), gate),
        *(len(flat), flat.stride(0), gate_stride, epsilon),
        *(gate_heads, width, tile_rows, tile_width),
        num_warps=4 if tile_width <= _PROGRAM_VALUES else 8,
    )
    return output


def rotate(
    heads: Tensor, count: int, cos: Tensor, sin: Tensor, norm_weights: Tensor | None = None, epsilon: float = 0.0
) -> None:
    """Rotate each token's first `count` heads in place, after a norm with one row of `norm_weights` for each.

    `heads` is [token, head, dimension] and contiguous. `cos` and `sin` are a `Rotation`'s.
    """
    tokens, all_heads, dimensions = heads.shape
    _rotate[tokens, cdiv(count, _ROTATED_HEADS)](
        *(heads, cos.contiguous(), sin.contiguous(), norm_weights, epsilon),
        *(count, all_heads, dimensions // 2, _ROTATED_HEADS, next_power_of_2(dimensions // 2)),
        num_warps=2,
    )


def silu_gate(gate_up: Tensor) -> Tensor:
    """The SiLU of each row's first half, times its second half."""
    rows, width = len(gate_up), gate_up.shape[1] // 2
    output = gate_up.new_empty((rows, width))
    _gate[rows, cdiv(width, _PROGRAM_VALUES)](output, gate_up.contiguous(), width, _PROGRAM_VALUES)
    return output


@triton.jit(do_not_specialize=["count"])
def _normalize(
    output,
    inputs,
    weight,
    update,
    gate,
    count,
    row_stride,
    gate_stride,
    epsilon,
    gate_heads: tl.constexpr,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
):
    rows = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)[:, None]
    columns = tl.arange(0, tile_width)[None, :]
    is_real = (rows < count) & (columns < width)
    values = tl.load(inputs + rows * row_stride + columns, is_real, other=0.0).to(tl.float32)
    weights = tl.load(weight + columns, columns < width, other=0.0).to(tl.float32)
    if update is not None:
        values += tl.load(update + rows * width + columns, is_real, other=0.0).to(tl.float32)
        tl.store(inputs + rows * row_stride + columns, values.to(inputs.dtype.element_ty), is_real)
    values *= tl.rsqrt(tl.sum(values * values, axis=1) / width + epsilon)[:, None] * weights
    if gate is not None:
        gate_rows = gate + rows // gate_heads * gate_stride + rows % gate_heads * width
        gates = tl.load(gate_rows + columns, is_real, other=0.0).to(tl.float32)
        values *= gates * tl.sigmoid(gates)
    tl.store(output + rows * width + columns, values.to(output.dtype.element_ty), is_real)


@triton.jit
def _rotate(
    heads,
    cos,
    sin,
    norm_weights,
    epsilon,
    count: tl.constexpr,
    all_heads: tl.constexpr,
    half: tl.constexpr,
    tile_heads: tl.constexpr,
    tile_half: tl.constexpr,
):
    token = tl.program_id(0)
    numbers = tl.program_id(1) * tile_heads + tl.arange(0, tile_heads)[:, None]
    columns = tl.arange(0, tile_half)[None, :]
    is_real = (numbers < count) & (columns < half)
    addresses = heads + (token * all_heads + numbers) * (2 * half) + columns
    first = tl.load(addresses, is_real, other=0.0).to(tl.float32)
    second = tl.load(addresses + half, is_real, other=0.0).to(tl.float32)
    # The tables' second halves are the plain cosines and sines.
    angles = (2 * token + 1) * half + columns
    cosines = tl.load(cos + angles, columns < half, other=0.0).to(tl.float32)
    sines = tl.load(sin + angles, columns < half, other=0.0).to(tl.float32)
    if norm_weights is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, axis=1) / (2 * half) + epsilon)[:, None]
        weights = norm_weights + numbers * (2 * half) + columns
        first *= scale * tl.load(weights, is_real, other=0.0).to(tl.float32)
        second *= scale * tl.load(weights + half, is_real, other=0.0).to(tl.float32)
    tl.store(addresses, (first * cosines - second * sines).to(heads.dtype.element_ty), is_real)
    tl.store(addresses + half, (second * cosines + first * sines).to(heads.dtype.element_ty), is_real)


@triton.jit
def _gate(output, gate_up, width: tl.constexpr, tile_width: tl.constexpr):
    row = tl.program_id(0)
    columns = tl.program_id(1) * tile_width + tl.arange(0, tile_width)
    addresses = gate_up + row * (2 * width) + columns
    gate = tl.load(addresses, columns < width, other=0.0).to(tl.float32)
    up = tl.load(addresses + width, columns < width, other=0.0).to(tl.float32)
    tl.store(
        output + row * width + columns, (gate * tl.sigmoid(gate) * up).to(output.dtype.element_ty), columns < width
    )
