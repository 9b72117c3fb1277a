"""Cuts a step into the attention kernel's items, and launches it. The cache is read in place.

Short spans, such as a token with its drafts, wait for memory and take small tiles. Long ones wait for arithmetic and
take large tiles. So each kind has a launch of its own. Nothing here takes longer for a longer context.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton import cdiv, next_power_of_2

from warmroute_workers.engine.gpu.batch import Batch, Integers, as_records, spread
from warmroute_workers.engine.gpu.kernels.attention import attend_items, merge_parts, write_slots
from warmroute_workers.engine.gpu.support import Chip, chip_of
from warmroute_workers.engine.pages import KvPlace
from warmroute_workers.engine.spans import View

_LEAST_SIDE = 16
"""Of a matrix in `tl.dot`."""

_LEAST_PART_KEYS = 128
_TILE_BYTES = 16 * 2**10
"""Of keys, and of values."""

_WRITTEN_VALUES = 1024
_MERGED_VALUES = 512


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    programs: int
    """About how many fill the GPU. Contexts are cut until there are that many."""
    skips_masks: bool


@cache
def choose_tilings(view: View, dtype: torch.dtype, chip: Chip) -> tuple[Tiling, Tiling]:
    """For short spans and for long ones. The sizes fit each chip's shared memory, and were tuned on an H100."""
    keys = _side(min(64, _TILE_BYTES // (_side(view.kv_shape[2]) * dtype.itemsize)))
    few_rows = _side(view.heads_per_kv_head)
    short = Tiling(few_rows, keys, warps=4, stages=3, programs=2 * chip.processors, skips_masks=False)
    long = Tiling(max(few_rows, keys), keys, warps=4, stages=2, programs=2 * chip.processors, skips_masks=False)
    if dtype is torch.float32:  # Without tensor cores, more code and larger tiles only take longer to compile.
        return short._replace(stages=2), long
    if chip.takes_large_tiles:
        long = long._replace(rows=max(few_rows, 2 * keys), stages=3, programs=chip.processors)
    return short, long._replace(skips_masks=view.window is None)


class KernelPlan:
    def __init__(self, batch: Batch, view: View) -> None:
        tables = self._tables = batch.tables
        self._batch = batch
        self._view = view
        self._launches: list[tuple[Tiling, Tensor]] = []
        self._partials = 0
        """How many the step has room for."""
        # A padding token has no row and no parts.
        places = as_records(batch.tokens, batch.table_rows[batch.token_spans], batch.positions, 0, 1)
        places[len(batch.positions) :, 0] = -1

        short, long = choose_tilings(view, tables.pages.geometry.dtype, chip_of(tables.pages.device))
        short_tokens = short.rows // view.heads_per_kv_head
        is_short = batch.lengths <= short_tokens
        self._cut(short, is_short.nonzero()[0], places, most_tiles=batch.tokens)
        if not (batch.padding and batch.padding.is_decode):
            most_tiles = batch.tokens // (short_tokens + 1) + batch.tokens // (long.rows // view.heads_per_kv_head)
            self._cut(long, (~is_short).nonzero()[0], places, most_tiles)
        self._places = tables.upload.add(places)

    def write(self, place: KvPlace, key_value: Tensor) -> None:
        plane, tables, layout = self._locate(place)
        slots = key_value.flatten(1)
        write_slots[len(slots), cdiv(slots.shape[1], _WRITTEN_VALUES)](
            *(plane, slots, tables, self._places, slots.stride(0), self._tables.row_stride),
            slot_values=slots.shape[1],
            tile_values=_WRITTEN_VALUES,
            **layout,
        )

    def attend(self, place: KvPlace, query: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
        plane, tables, layout = self._locate(place)
        view, (tokens, heads, dimensions) = self._view, query.shape
        if query.stride(2) != 1:
            query = query.contiguous()
        output = query.new_empty(query.shape)
        partials = query.new_empty((max(1, self._partials), heads, dimensions), dtype=torch.float32)
        log_sums = partials.new_empty(partials.shape[:2])
        for tiling, items in self._launches:
            attend_items[(len(items) * view.kv_shape[1],)](
                *(output, partials, log_sums, query, plane, tables, items, sinks),
                *(scale, query.stride(0), query.stride(1), self._tables.row_stride),
                kv_heads=view.kv_shape[1],
                heads_per_kv_head=view.heads_per_kv_head,
                dimensions=dimensions,
                window=view.window or 0,
                tile_rows=tiling.rows,
                tile_keys=tiling.keys,
                tile_dimensions=_side(dimensions),
                skips_masks=tiling.skips_masks,
                num_warps=tiling.warps,
                num_stages=tiling.stages,
                **layout,
            )
        if self._partials:
            tile_heads = max(1, _MERGED_VALUES // _side(dimensions))
            sizes = (heads, dimensions, tile_heads, _side(dimensions))
            merge_parts[tokens, cdiv(heads, tile_heads)](output, partials, log_sums, self._places, *sizes)
        return output

    def _cut(self, tiling: Tiling, spans: Integers, places: NDArray[np.int32], most_tiles: int) -> None:
        """Plan a launch for these spans, and note their tokens' parts in `places`."""
        batch, view = self._batch, self._view
        if not len(spans) and not batch.padding:
            return
        tile_tokens = tiling.rows // view.heads_per_kv_head
        owners, numbers = spread(-(-batch.lengths[spans] // tile_tokens))
        spans = spans[owners]
        offsets = numbers * tile_tokens
        lengths = np.minimum(batch.lengths[spans] - offsets, tile_tokens)
        first_tokens = batch.first_tokens[spans] + offsets
        starts = batch.starts[spans] + offsets
        first_keys = np.maximum(starts - view.window + 1, 0) if view.window else np.zeros_like(starts)
        keys = starts + lengths - first_keys

        # This makes at most `wanted` more items than tiles, and at most twice as many that are parts.
        wanted = cdiv(tiling.programs, view.kv_shape[1])
        parts = -(-keys // max(_LEAST_PART_KEYS, cdiv(int(keys.sum()), wanted)))
        part_keys = -(-keys // (parts * tiling.keys)) * tiling.keys
        parts = -(-keys // part_keys)
        partials = np.where(parts > 1, parts * lengths, 0)
        first_partials = self._partials + partials.cumsum() - partials
        self._partials += 2 * wanted * tile_tokens if batch.padding else int(partials.sum())

        tiles, offsets = spread(lengths)
        places[first_tokens[tiles] + offsets, 2] = first_partials[tiles] + offsets * parts[tiles]
        places[first_tokens[tiles] + offsets, 3] = parts[tiles]

        order = np.argsort(-part_keys)  # The longest first, so that none of them is left to run alone.
        ranks, numbers = spread(parts[order])
        tiles = order[ranks]
        first = first_keys[tiles] + numbers * part_keys[tiles]
        end = np.minimum(first + part_keys[tiles], (starts + lengths)[tiles])
        items = as_records(
            most_tiles + wanted if batch.padding else len(tiles),
            *(lengths[tiles], first_tokens[tiles], starts[tiles], batch.table_rows[spans[tiles]]),
            *(first, end, first_partials[tiles] + numbers, parts[tiles]),
        )
        self._launches.append((tiling, self._tables.upload.add(items)))

    def _locate(self, place: KvPlace) -> tuple[Tensor, Tensor, dict[str, int]]:
        """The layer's plane, its block tables, and the constants that lead from a position to its slot."""
        geometry = self._tables.pages.geometry
        page, plane = self._tables.pages.locate(place.lanes[0])
        layout = {
            "block_tokens": geometry.block_tokens,
            "block_pages": geometry.block_pages[place.group],
            "shift": self._view.shift,
        }
        return plane, self._tables.start_of(place.group, page), layout


def _side(least: int) -> int:
    return max(_LEAST_SIDE, int(next_power_of_2(least)))
