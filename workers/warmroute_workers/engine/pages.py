"""Where KV and recurrent states lie in the one memory that all cache groups draw on.

The memory is [plane, slot, key or value, head, dimension]. A *slot* holds one token's KV in one layer, and a *page*
is a block size of slots in every plane. The pages of a block are thus a row of *lanes*: lane n is plane
n % planes of the block's page n // planes.

- An attention layer has one lane. There are as many planes as leave no lane of any group empty.
- A draft head's layer has as many lanes as its KV needs, since its heads may differ from the model's.
- A recurrent layer's state is float32 whatever the dtype, and lies across the lanes in *cells* of a few slots.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from warmroute_index.layout import GroupKind
from warmroute_workers.cache.pool import Block
from warmroute_workers.engine import device as devices
from warmroute_workers.model_files.cache_layout import CachePlan

KvShape = tuple[int, int, int]
"""Key or value, head, dimension."""

_CELL_SLOTS = 16
"""Larger cells take fewer indices to move a state, and pad it more."""


class KvPlace(NamedTuple):
    group: int
    lanes: range
    shape: KvShape


class Gather(NamedTuple):
    """A read of several spans' slots, prepared once for all layers of one shape."""

    indices: tuple[Tensor, ...]
    """For each page of a block."""
    shape: tuple[int, ...]
    """Of the result."""
    scratch: tuple[Tensor, Tensor] | None
    """Where it goes, as rows and in that shape, if it fits there."""


@dataclass(frozen=True)
class LayerSizes:
    kv_shape: KvShape
    state_floats: int
    """Of one recurrent layer."""
    draft_shapes: tuple[KvShape, ...]
    """For each layer of the draft head. Their numbers follow those of the model's layers."""


class Geometry:
    def __init__(self, plan: CachePlan, sizes: LayerSizes, dtype: torch.dtype) -> None:
        self.groups, self.kv_shape, self.dtype = plan.layout.groups, sizes.kv_shape, dtype
        self.block_tokens = plan.layout.scheduler_block_tokens
        self.slot_bytes = math.prod(sizes.kv_shape) * dtype.itemsize
        kinds = [group.kind for group in self.groups]
        self.state_group = kinds.index(GroupKind.RECURRENT) if GroupKind.RECURRENT in kinds else None
        self.state_layers = [layer for layer, group in enumerate(plan.layer_groups) if group == self.state_group]

        self.places: dict[int, KvPlace] = {}
        lanes = [0] * len(kinds)
        layers = [(group, sizes.kv_shape) for group in plan.layer_groups]
        layers += [(kinds.index(GroupKind.FULL), shape) for shape in sizes.draft_shapes]
        for layer, (group, shape) in enumerate(layers):
            if group != self.state_group:
                first = lanes[group]
                lanes[group] += math.ceil(math.prod(shape) / math.prod(sizes.kv_shape))
                self.places[layer] = KvPlace(group, range(first, lanes[group]), shape)
        self.planes = math.gcd(*lanes)
        self.page_bytes = self.planes * self.block_tokens * self.slot_bytes

        self.cell_slots = math.gcd(self.block_tokens, _CELL_SLOTS)
        self.state_floats = sizes.state_floats
        self.layer_cells = math.ceil(sizes.state_floats * torch.float32.itemsize / (self.cell_slots * self.slot_bytes))
        if self.state_group is not None:
            state_slots = len(self.state_layers) * self.layer_cells * self.cell_slots
            lanes[self.state_group] = math.ceil(state_slots / self.block_tokens)
        self.block_pages = tuple(math.ceil(count / self.planes) for count in lanes)


class Pages:
    """Slots come as one tensor for each page of a block: those of the same tokens in the first page, the second..."""

    def __init__(self, geometry: Geometry, total_pages: int, device: torch.device, gather_bytes: int) -> None:
        """Callers should read about `gather_bytes` at a time."""
        self.geometry, self.device, self.gather_bytes = geometry, device, gather_bytes
        self.total_pages = total_pages
        self.gather_slots = max(1, gather_bytes // geometry.slot_bytes)
        shape = (geometry.planes, total_pages * geometry.block_tokens, *geometry.kv_shape)
        self.memory = devices.allocate(shape, geometry.dtype, device)
        self._planes = self.memory.unbind()
        self._head_rows = self.memory.flatten(1, 3).unbind()
        # As integers, so that the halves of a float32 state are never taken for 16-bit floats.
        self.page_bits = self.memory.view(geometry.planes, total_pages, -1).view(torch.int32)
        self.cells = self.memory.view(-1, geometry.cell_slots * math.prod(geometry.kv_shape)).view(torch.float32)

        self.lane_cells = geometry.block_tokens // geometry.cell_slots
        cells = torch.arange(len(geometry.state_layers) * geometry.layer_cells, device=device)
        lanes = cells // self.lane_cells
        self._cell_pages = lanes // geometry.planes
        self._cell_offsets = lanes % geometry.planes * total_pages * self.lane_cells + cells % self.lane_cells

    @cached_property
    def _scratch(self) -> Tensor:
        """Made when first needed, since a GPU's kernels gather nothing."""
        return self.memory.new_empty((self.gather_slots, *self.geometry.kv_shape)).flatten(0, 2)

    def to_device(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def locate(self, lane: int) -> tuple[int, Tensor]:
        """Which page of a block holds the lane, and its plane."""
        page, plane = divmod(lane, len(self._planes))
        return page, self._planes[plane]

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        """Each holds the pages of a block."""
        self.page_bits.index_copy_(1, targets, self.page_bits.index_select(1, sources))

    def write_kv(self, place: KvPlace, slots: Sequence[Tensor], key_value: Tensor) -> None:
        if place.shape == self.geometry.kv_shape:
            self._write_lane(place.lanes[0], slots, key_value)
            return
        spare = len(place.lanes) * math.prod(self.geometry.kv_shape) - math.prod(place.shape)
        parts = pad(key_value.flatten(1), (0, spare)).unflatten(1, (-1, *self.geometry.kv_shape)).unbind(1)
        for lane, part in zip(place.lanes, parts, strict=True):
            self._write_lane(lane, slots, part)

    def plan_gather(self, kv_shape: KvShape, slots: NDArray[np.int64]) -> Gather:
        """`slots` is [page of a block, span, slot]."""
        (_, heads, dimensions), (pages, spans, count) = kv_shape, slots.shape
        shape = (2, spans, heads, count, dimensions)
        if kv_shape != self.geometry.kv_shape:
            return Gather(self.to_device(slots.reshape(pages, -1)).unbind(), shape, None)
        # Head by head, because products are much faster on keys that lie side by side.
        rows = slots[:, None, :, None] * (2 * heads) + np.arange(2 * heads).reshape(2, 1, heads, 1)
        scratch = self._scratch[: rows[0].size]
        views = (scratch, scratch.view(shape)) if spans * count <= self.gather_slots else None
        return Gather(self.to_device(rows.reshape(pages, -1)).unbind(), shape, views)

    def read_kv(self, place: KvPlace, gather: Gather) -> Tensor:
        """As [key or value, span, head, slot, dimension]. The result is valid until the next call."""
        if place.shape != self.geometry.kv_shape:
            lanes = [plane[gather.indices[page]].flatten(1) for page, plane in map(self.locate, place.lanes)]
            joined = torch.cat(lanes, dim=1)[:, : math.prod(place.shape)]
            return joined.view(gather.shape[1], -1, *place.shape).permute(2, 0, 3, 1, 4)
        page, plane = divmod(place.lanes[0], len(self._planes))
        if gather.scratch is None:
            return self._head_rows[plane].index_select(0, gather.indices[page]).view(gather.shape)
        torch.index_select(self._head_rows[plane], 0, gather.indices[page], out=gather.scratch[0])
        return gather.scratch[1]

    def state_cells(self, blocks: Sequence[Block]) -> dict[int, Tensor]:
        """By recurrent layer, the cells of its state in each of `blocks`, as [block, cell]."""
        pages = torch.tensor(blocks, device=self.device)
        cells = pages[:, self._cell_pages] * self.lane_cells + self._cell_offsets
        return dict(zip(self.geometry.state_layers, cells.split(self.geometry.layer_cells, dim=1), strict=True))

    def read_states(self, cells: Tensor) -> Tensor:
        """A copy, as [block, float]."""
        return self.cells.index_select(0, cells.flatten()).view(len(cells), -1)[:, : self.geometry.state_floats]

    def write_states(self, cells: Tensor, parts: Sequence[Tensor]) -> None:
        """`parts` are [block, ...], and make up the states side by side."""
        padding = parts[0].new_zeros((len(cells), cells.shape[1] * self.cells.shape[1] - self.geometry.state_floats))
        states = torch.cat([*(part.flatten(1) for part in parts), padding], dim=1)
        self.cells.index_copy_(0, cells.flatten(), states.view(cells.numel(), -1))

    def _write_lane(self, lane: int, slots: Sequence[Tensor], key_value: Tensor) -> None:
        page, plane = self.locate(lane)
        plane.index_copy_(0, slots[page], key_value)
