"""The sampler's draw, with a program for each row and no sort.

Top-k and top-p each keep the logits from some *floor* up, which is found by bisection. Logits that tie with the floor
are all kept. The noise is the portable sampler's, bit for bit up to its logarithms.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

_TILE_LOGITS = 8192
_REACH = tl.constexpr(40.0)
"""The noise spans less than this, so a score that lies further below the best is never drawn."""


def draw(logits: Tensor, keys: Tensor, settings: Tensor) -> Tensor:
    """A row of `settings` is a temperature, top-k and top-p, in float32. A temperature of 0 takes the best token."""
    rows, vocab_size = logits.shape
    tokens = logits.new_empty(rows, dtype=torch.int64)
    tile = min(_TILE_LOGITS, next_power_of_2(vocab_size))
    _draw[(rows,)](tokens, logits.contiguous(), keys, settings, vocab_size, tile, num_warps=max(4, tile // 512))
    return tokens


@triton.jit
def _draw(tokens, logits, keys, settings, vocab_size: tl.constexpr, tile: tl.constexpr):
    number = tl.program_id(0)
    row = logits + number.to(tl.int64) * vocab_size
    temperature = tl.load(settings + 3 * number)
    top_k = tl.load(settings + 3 * number + 1)
    top_p = tl.load(settings + 3 * number + 2)

    best = tl.full([tile], float("-inf"), tl.float32)
    best_ids = tl.zeros([tile], tl.int32)
    for first in range(0, vocab_size, tile):
        ids, values = _load(row, first, vocab_size, tile)
        best_ids = tl.where(values > best, ids, best_ids)
        best = tl.where(values > best, values, best)
    peak, token = _winner(best, best_ids, vocab_size)

    if temperature > 0:
        floor = peak - _REACH * temperature
        if top_k < vocab_size:
            floor = _find_floor(row, floor, peak, temperature, top_k, vocab_size, tile, False)
        if top_p < 1:
            mass = tl.zeros([tile], tl.float32)
            for first in range(0, vocab_size, tile):
                _, values = _load(row, first, vocab_size, tile)
                mass += tl.where(values >= floor, tl.exp((values - peak) / temperature), 0.0)
            floor = _find_floor(row, floor, peak, temperature, top_p * tl.sum(mass), vocab_size, tile, True)

        key = tl.load(keys + number)
        best = tl.full([tile], float("-inf"), tl.float32)
        best_ids = tl.zeros([tile], tl.int32) + token
        for first in range(0, vocab_size, tile):
            ids, values = _load(row, first, vocab_size, tile)
            if tl.max(values) >= floor:
                scores = (values - peak) / temperature + _gumbel_noise(key, ids)
                is_better = (values >= floor) & (scores > best)
                best_ids = tl.where(is_better, ids, best_ids)
                best = tl.where(is_better, scores, best)
        _, token = _winner(best, best_ids, vocab_size)
    tl.store(tokens + number, token.to(tl.int64))


@triton.jit
def _load(row, first, vocab_size: tl.constexpr, tile: tl.constexpr):
    ids = first + tl.arange(0, tile)
    return ids, tl.load(row + ids, ids < vocab_size, other=float("-inf")).to(tl.float32)


@triton.jit
def _winner(best, best_ids, vocab_size: tl.constexpr):
    """The highest of `best`, and the lowest id that has it."""
    peak = tl.max(best)
    return peak, tl.min(tl.where(best == peak, best_ids, vocab_size))


@triton.jit
def _find_floor(
    row, low, peak, temperature, limit, vocab_size: tl.constexpr, tile: tl.constexpr, by_mass: tl.constexpr
):
    """The lowest logit from `low` up whose betters weigh less than `limit`, by their number or by their mass."""
    high = peak
    while low < high:
        middle = low / 2 + high / 2
        middle = tl.where(middle < high, middle, low)
        weight = tl.zeros([tile], tl.float32)
        next_above = tl.zeros([tile], tl.float32) + high
        next_below = tl.zeros([tile], tl.float32) + low
        for first in range(0, vocab_size, tile):
            _, values = _load(row, first, vocab_size, tile)
            is_above = values > middle
            if by_mass:
                weight += tl.where(is_above, tl.exp((values - peak) * (1 / temperature)), 0.0)
            else:
                weight += is_above.to(tl.float32)
            next_above = tl.where(is_above & (values < next_above), values, next_above)
            next_below = tl.where((values <= middle) & (values > next_below), values, next_below)
        # Moving to a logit that occurs ends the search once the bounds are neighbours.
        if tl.sum(weight) < limit:
            high = tl.max(next_below)
        else:
            low = tl.min(next_above)
    return low


@triton.jit
def _gumbel_noise(key, ids):
    bits = key.to(tl.uint64, bitcast=True) + ids.to(tl.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    uniform = tl.minimum(((bits >> 24).to(tl.float32) + 0.5) * 2.0**-40, 1 - 2.0**-24)
    # This is -log(1 - u). Small values decide the draw, and 1 - u would round them away.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4 + uniform / 5))))
    return -tl.log(tl.where(uniform < 1 / 16, series, -tl.log(1 - uniform)))
