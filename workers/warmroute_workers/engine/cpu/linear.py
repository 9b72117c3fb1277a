"""A linear layer over bfloat16 weights, which it reads once and in the order they lie in.

The weights are [panel, pair of inputs, output, 2], where a *panel* has a vector's worth of outputs. Each sum is taken
in float32 and in the order of its inputs, so a row's result does not depend on the rows beside it.

A tile that would reach past the last row or panel repeats earlier ones, and writes their results again.
"""

from functools import cache, partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from warmroute_workers.engine.cpu.compiler import Kernel
from warmroute_workers.engine.cpu.language import LANES, Array, Code, Value
from warmroute_workers.engine.cpu.support import has_instructions
from warmroute_workers.engine.cpu.tiles import TILE_COLUMNS, TILE_ROWS, VECTOR_STARTS, Tile, has_tiles

_TILE_HEIGHTS = (TILE_ROWS, 4, 1)
_PREFETCHED_PAIRS = 24
_ITEM_ROWS = 64
"""A narrow layer has too few panels to keep many threads busy, so they split its rows as well."""


class KernelLinear(nn.Module):
    @staticmethod
    def fits(weight: Tensor) -> bool:
        """A float32 layer fits if its weights were saved in bfloat16, so that narrowing them loses nothing."""
        if not has_tiles(weight.device, _factor_dtype(weight.dtype)) or weight.shape[1] % 2:
            return False
        is_lossless = (torch.equal(rows.bfloat16().float(), rows) for rows in weight.split(256))
        return weight.dtype is torch.bfloat16 or all(is_lossless)

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        (self._outputs, self._inputs), self._dtype = weight.shape, weight.dtype
        spare = max(-self._outputs % LANES, TILE_COLUMNS - self._outputs)
        self._padded_outputs = self._outputs + spare
        pairs = pad(weight.bfloat16().contiguous().view(torch.int32), (0, 0, 0, spare))
        self._weight = pairs.unflatten(0, (-1, LANES)).mT.contiguous()
        self._bias = torch.zeros(len(pairs)) if bias is None else pad(bias.float(), (0, spare))
        self._factor_dtype = _factor_dtype(weight.dtype)
        self._kernel = _compile(weight.dtype, self._factor_dtype)

    def forward(self, rows: Tensor) -> Tensor:
        *batch, inputs = rows.shape
        if inputs != self._inputs or rows.dtype is not self._dtype:
            raise ValueError(f"a layer of {self._inputs} inputs in {self._dtype} got {inputs} in {rows.dtype}")
        rows, outputs = rows.contiguous(), self._padded_outputs
        output = rows.new_empty((*batch, outputs))
        if self._factor_dtype is not self._dtype:
            rows = rows.to(self._factor_dtype)
        addresses = (output.data_ptr(), rows.data_ptr(), self._weight.data_ptr(), self._bias.data_ptr())
        count = rows.numel() // inputs
        bands = -(-count // _ITEM_ROWS)
        items = bands * -(-outputs // TILE_COLUMNS)
        self._kernel(items, bands * inputs * outputs, *addresses, count, bands, inputs // 2, outputs)
        return output if outputs == self._outputs else output[..., : self._outputs].contiguous()


def _factor_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which rows are multiplied. Without bfloat16 instructions it is float32, which holds them exactly."""
    return torch.float32 if dtype is torch.bfloat16 and not has_instructions("avx512_bf16") else dtype


@cache
def _compile(output_dtype: torch.dtype, dtype: torch.dtype) -> Kernel:
    return Kernel(partial(_multiply, output_dtype, dtype))


def _multiply(output_dtype: torch.dtype, dtype: torch.dtype, code: Code, item: Value) -> None:
    """An item is one tile's panels, for a band of rows."""
    (output,), (inputs,) = code.arrays(output_dtype, 1), code.arrays(dtype, 1)
    (weight,), (bias,) = code.arrays(torch.int32, 1), code.arrays(torch.float32, 1)
    rows, bands, pairs, outputs = code.integers(4)
    done = code.variable(item % bands * _ITEM_ROWS)
    end_row, first = (
        (done.value + _ITEM_ROWS).at_most(rows),
        (item // bands * TILE_COLUMNS).at_most(outputs - TILE_COLUMNS),
    )
    panels = [weight + (first + column) * pairs for column in VECTOR_STARTS]
    for height, next_height in pairwise((*_TILE_HEIGHTS, 0)):
        with code.loop(done.value, end_row - next_height, height) as first_row:
            numbers = [(first_row + row).at_most(end_row - 1) for row in range(height)]
            own_inputs = [inputs + number * pairs * 2 for number in numbers]
            tile = Tile(code, dtype, [[bias.load(first + column, LANES) for column in VECTOR_STARTS]] * height)
            with code.loop(0, pairs) as pair:
                weights, factors = _read_weights(panels, pair, pairs), [row + pair * 2 for row in own_inputs]
                if dtype is torch.bfloat16:
                    tile.add_products(factors, weights)
                else:  # A bfloat16 is the high half of its float32.
                    tile.add_products(factors, [both << 16 for both in weights])
                    tile.add_products([row + 1 for row in factors], [both & -0x10000 for both in weights])
            own_outputs = [output + number * outputs + first for number in numbers]
            for row, column, total in tile.sums():
                own_outputs[row].store(column, total)
            done.value = first_row + height


def _read_weights(panels: list[Array], pair: Value, pairs: Value) -> list[Value]:
    ahead = pair + _PREFETCHED_PAIRS
    ahead = ahead.where(ahead < pairs, ahead + pairs * (len(panels) - 1))  # On into the next item's panels.
    for panel in panels:
        panel.prefetch(ahead * LANES)
    return [panel.load(pair * LANES, LANES) for panel in panels]
