"""A mixture of experts in five launches, whose sizes do not depend on which experts are chosen.

A *pair* is a token and one of its choices, numbered token by token. Each expert's pairs are listed, and cut into
tiles. There is a program for as many tiles as any choice could make, and each finds its own from the lists' lengths.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

_LISTED_AT_ONCE = 2048
_FEW_PAIRS = 24
"""Up to this many for the mean expert, the time goes to reading weights."""


class Weights(NamedTuple):
    gate_up: Tensor
    """[expert, the gate's outputs and then as many more, input]."""
    down: Tensor
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    sharpness: float = 1.0
    """The gate g becomes g * sigmoid(sharpness * g)."""
    limit: float | None = None
    """gpt-oss clamps both halves to this, and adds 1 to the second."""


class _Tiling(NamedTuple):
    pairs: int
    outputs: int
    """Of a gated layer, a program takes half as many from each half."""
    input_bytes: int
    warps: int
    stages: int


_FEW = _Tiling(pairs=16, outputs=64, input_bytes=256, warps=4, stages=4)
_MANY = _Tiling(pairs=64, outputs=128, input_bytes=128, warps=4, stages=4)


def route(logits: Tensor, choices: int, *, sums_to_one: bool) -> tuple[Tensor, Tensor]:
    """Each token's shares, in float32, and its best experts. Shares are a softmax over those, or else over all."""
    tokens, experts = logits.shape
    shares = logits.new_empty((tokens, choices), dtype=torch.float32)
    chosen = logits.new_empty((tokens, choices), dtype=torch.int64)
    sizes = (experts, choices, next_power_of_2(experts), next_power_of_2(choices))
    _route[(tokens,)](shares, chosen, logits.contiguous(), sums_to_one, *sizes, num_warps=1)
    return shares, chosen


def mix(rows: Tensor, chosen: Tensor, shares: Tensor, weights: Weights) -> Tensor:
    """`rows` and the result are [token, feature]. The other two are what `route` returned."""
    (tokens, choices), experts = chosen.shape, len(weights.down)
    pairs = tokens * choices
    lists = chosen.new_empty((experts, tokens), dtype=torch.int32)
    lengths = lists.new_empty(experts)
    _list_pairs[(experts,)](lists, lengths, chosen, pairs, tokens, _LISTED_AT_ONCE)

    tiling = _FEW if pairs <= _FEW_PAIRS * experts else _MANY
    tiles = min(pairs, pairs // tiling.pairs + experts)

    def multiply(inputs: Tensor, weight: Tensor, bias: Tensor | None, *, is_gated: bool) -> Tensor:
        halves = 2 if is_gated else 1
        width, tile_width = weight.shape[1] // halves, tiling.outputs // halves
        output = inputs.new_empty((pairs, width))
        _multiply[cdiv(width, tile_width), tiles](
            *(output, inputs, weight, bias, None if is_gated else shares, lists, lengths, tokens),
            *(weights.sharpness, weights.limit, is_gated, choices, experts, weight.shape[2], width),
            *(next_power_of_2(experts), tiling.pairs, tiling.input_bytes // inputs.itemsize, tile_width),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        return output

    inner = multiply(rows.contiguous(), weights.gate_up, weights.gate_up_bias, is_gated=True)
    return multiply(inner, weights.down, weights.down_bias, is_gated=False).view(tokens, choices, -1).sum(dim=1)


@triton.jit
def _route(
    shares,
    chosen,
    logits,
    sums_to_one: tl.constexpr,
    experts: tl.constexpr,
    choices: tl.constexpr,
    tile_experts: tl.constexpr,
    tile_choices: tl.constexpr,
):
    token = tl.program_id(0)
    numbers = tl.arange(0, tile_experts)
    ranks = tl.arange(0, tile_choices)
    left = tl.load(logits + token * experts + numbers, numbers < experts, other=0.0).to(tl.float32)
    # Even a row of NaN must choose experts that exist, and none twice.
    left = tl.where(numbers < experts, tl.where(left > -1e30, left, -1e30), float("-inf"))
    peak = tl.max(left)
    total = tl.sum(tl.exp(left - peak))
    weights = tl.zeros([tile_choices], tl.float32)
    picks = tl.zeros([tile_choices], tl.int32)
    for rank in tl.static_range(choices):
        best, pick = tl.max(left, axis=0, return_indices=True)
        weights = tl.where(ranks == rank, tl.exp(best - peak), weights)
        picks = tl.where(ranks == rank, pick, picks)
        left = tl.where(numbers == pick, float("-inf"), left)
    if sums_to_one:
        total = tl.sum(weights)
    tl.store(shares + token * choices + ranks, weights / total, ranks < choices)
    tl.store(chosen + token * choices + ranks, picks, ranks < choices)


@triton.jit(do_not_specialize=["pairs", "tokens"])
def _list_pairs(lists, lengths, chosen, pairs, tokens, tile: tl.constexpr):
    expert = tl.program_id(0)
    length = 0
    for first in range(0, pairs, tile):
        numbers = first + tl.arange(0, tile)
        is_own = (tl.load(chosen + numbers, numbers < pairs, other=-1) == expert).to(tl.int32)
        tl.store(lists + expert * tokens + length + tl.cumsum(is_own, axis=0) - 1, numbers, is_own > 0)
        length += tl.sum(is_own)
    tl.store(lengths + expert, length)


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    output,  # [pair, output]
    inputs,  # [token, input] if gated, and otherwise [pair, input]
    weight,
    bias,
    shares,
    lists,
    lengths,
    tokens,
    sharpness,
    limit,
    is_gated: tl.constexpr,
    choices: tl.constexpr,
    experts: tl.constexpr,
    depth: tl.constexpr,
    width: tl.constexpr,
    tile_experts: tl.constexpr,
    tile_pairs: tl.constexpr,
    tile_depth: tl.constexpr,
    tile_width: tl.constexpr,
):
    tile = tl.program_id(1)
    numbers = tl.arange(0, tile_experts)
    tiles = tl.cdiv(tl.load(lengths + numbers, numbers < experts, other=0), tile_pairs)
    is_before = tl.cumsum(tiles, axis=0) <= tile
    expert = tl.sum(is_before.to(tl.int32))
    if expert >= experts:
        return
    # Spare rows and columns repeat real ones, and are not stored.
    places = (tile - tl.sum(tl.where(is_before, tiles, 0))) * tile_pairs + tl.arange(0, tile_pairs)
    length = tl.load(lengths + expert)
    pairs = tl.load(lists + expert * tokens + tl.minimum(places, length - 1))
    columns = tl.program_id(0) * tile_width + tl.arange(0, tile_width)
    outputs = expert.to(tl.int64) * (2 * width if is_gated else width) + columns % width

    steps = tl.arange(0, tile_depth)
    input_rows = inputs + (pairs // choices if is_gated else pairs)[:, None] * depth + steps[None, :]
    weight_rows = weight + outputs[None, :] * depth + steps[:, None]
    sums = tl.zeros([tile_pairs, tile_width], tl.float32)
    up = tl.zeros([tile_pairs, tile_width], tl.float32)
    for first in range(0, depth, tile_depth):
        is_step = (first + steps < depth) | (depth % tile_depth == 0)
        values = tl.load(input_rows + first, is_step[None, :], other=0.0)
        factors = tl.load(weight_rows + first, is_step[:, None], other=0.0)
        sums = tl.dot(values, factors, sums, input_precision="ieee")
        if is_gated:
            factors = tl.load(weight_rows + width * depth + first, is_step[:, None], other=0.0)
            up = tl.dot(values, factors, up, input_precision="ieee")

    if bias is not None:
        sums += tl.load(bias + outputs).to(tl.float32)[None, :]
        if is_gated:
            up += tl.load(bias + outputs + width).to(tl.float32)[None, :]
    if is_gated:
        if limit is not None:
            sums = tl.minimum(sums, limit)
            up = tl.maximum(tl.minimum(up, limit), -limit) + 1
        sums *= tl.sigmoid(sharpness * sums) * up
    else:
        sums *= tl.load(shares + pairs)[:, None]
    is_real = (places < length)[:, None] & (columns < width)[None, :]
    tl.store(output + pairs[:, None] * width + columns[None, :], sums.to(output.dtype.element_ty), is_real)
