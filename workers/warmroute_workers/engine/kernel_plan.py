"""Cuts a step into the Triton kernel's tiles, and launches it. The cache is read in place."""

from itertools import chain

import numpy as np
import torch
from torch import Tensor

from warmroute_workers.cache.pool import Block
from warmroute_workers.engine.pages import KvPlace, Pages
from warmroute_workers.engine.spans import Span, View

_LEAST_SIDE = 16
"""Of a matrix in `tl.dot`."""

_MOST_SIDE = 64
_TILE_BYTES = 16 * 2**10
"""Of queries, of keys and of values. With `LAUNCH_OPTIONS` they fit the 99 KiB of shared memory of a small GPU."""

LAUNCH_OPTIONS = {"num_warps": 4, "num_stages": 2}


def kernel_constants(view: View, block_tokens: int, dtype: torch.dtype, longest_span_tokens: int) -> dict[str, int]:
    """What the kernel is compiled for. A view has at most two variants: one for decoding, and one for all else."""
    _, kv_heads, dimensions = view.kv_shape
    tile_dimensions = _side(dimensions)
    tile_keys = _side(min(_MOST_SIDE, _TILE_BYTES // (tile_dimensions * dtype.itemsize)))
    few_rows = _side(view.heads_per_kv_head)
    return {
        "kv_heads": kv_heads,
        "heads_per_kv_head": view.heads_per_kv_head,
        "dimensions": dimensions,
        "block_tokens": block_tokens,
        "window": view.window or 0,
        "shift": view.shift,
        "tile_rows": few_rows if longest_span_tokens * view.heads_per_kv_head <= few_rows else max(few_rows, tile_keys),
        "tile_keys": tile_keys,
        "tile_dimensions": tile_dimensions,
    }


class KernelPlan:
    def __init__(self, pages: Pages, spans: list[Span], view: View) -> None:
        from warmroute_workers.engine.triton_kernel import attend_tiles  # Only torch's GPU builds bring triton.

        size, longest = pages.geometry.block_tokens, max(span.end - span.start for span in spans)
        self._constants = kernel_constants(view, size, pages.geometry.dtype, longest)
        tile_tokens = self._constants["tile_rows"] // view.heads_per_kv_head
        blocks: list[Block] = []
        tiles: list[tuple[int, int, int, int]] = []
        written: list[int] = []  # As if `blocks` were one sequence's.
        for tables, start, end in spans:
            first_block = (view.first_seen(start) + view.shift) // size
            origin, row = len(blocks) - first_block, len(written) - start
            blocks += tables[view.group][first_block : -(-(end + view.shift) // size)]
            tiles += [(row + at, at, min(tile_tokens, end - at), origin) for at in range(start, end, tile_tokens)]
            written += range(origin * size + view.shift + start, origin * size + view.shift + end)

        table = np.fromiter(chain.from_iterable(blocks), np.int32).reshape(len(blocks), -1).T.copy()
        block_numbers, offsets = np.divmod(written, size)
        self.written = pages.to_device(table[:, block_numbers].astype(np.int64) * size + offsets).unbind()
        self._tables = pages.to_device(table).unbind()
        self._tiles = pages.to_device(np.array(tiles, dtype=np.int32))
        self._pages, self._launch = pages, attend_tiles[len(tiles), view.kv_shape[1]]

    def attend(self, place: KvPlace, query: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
        page, plane = self._pages.locate(place.lanes[0])
        if query.stride(2) != 1:
            query = query.contiguous()
        output = torch.empty_like(query, memory_format=torch.contiguous_format)
        tensors = (output, query, plane, self._tables[page], self._tiles, sinks)
        with torch.cuda.device_of(query):  # Triton launches on the thread's current device.
            self._launch(*tensors, scale, query.stride(0), query.stride(1), **self._constants, **LAUNCH_OPTIONS)
        return output


def _side(least: int) -> int:
    return max(_LEAST_SIDE, 1 << (least - 1).bit_length())
