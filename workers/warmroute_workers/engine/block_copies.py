"""Copies whole blocks between the device and host memory.

A GPU evicts a hundred blocks for one step of prefill, and waiting for each copy would take longer than the step. So
the host tier's memory is reserved at start, pinned and cut into *slots* of one page each, and its copies go in batches:

    out   pages -> staging   on the steps' stream, before the step that overwrites them
          staging -> slots   on a stream of its own, beside that step
    in    slots -> staging -> pages

All other copies are plain ones, which wait: those for the disk and for peers, and any that finds no free slot.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warmroute_proto.errors import StartError, one_line
from warmroute_workers.cache.pool import Block
from warmroute_workers.cache.stores import Payload
from warmroute_workers.engine.pages import Pages

STAGING_BYTES = 2**28

_SLAB_BYTES = 2**30
"""Torch rounds pinned memory up to a power of two, so it is taken in pieces."""


class _Parked:
    """A block in slots, which are free again once nothing refers to it."""

    def __init__(self, copies: "BlockCopies", slots: list[int]) -> None:
        self.slots = slots
        self._copies = copies

    def __del__(self) -> None:
        self._copies.free_slots += self.slots

    def read(self) -> memoryview:
        return self._copies.read_slots(self.slots)


class _Move(NamedTuple):
    page: int
    slot: int


class BlockCopies:
    """A block's bytes are those of its pages, each with all its planes."""

    def __init__(self, pages: Pages, head_digest: str) -> None:
        """`head_digest` is empty without a draft head."""
        geometry = pages.geometry
        self.page_bytes = geometry.page_bytes
        self.kv_format = f"{geometry.dtype} {geometry.kv_shape} {geometry.planes} {geometry.block_pages} {head_digest}"
        self.free_slots: list[int] = []
        self._device = pages.device
        self._is_gpu = pages.device.type == "cuda"
        self._streams: Any = torch.get_device_module(pages.device)  # A CPU's do nothing.
        self._pages = pages.page_bits.transpose(0, 1)
        self._slab_slots = max(1, _SLAB_BYTES // self.page_bytes)
        self._slabs: list[Tensor] = []
        self._outgoing: list[_Move] = []
        self._incoming: list[tuple[Block, _Parked]] = []

    def reserve(self, size_bytes: int) -> None:
        slots = size_bytes // self.page_bytes
        page_shape = self._pages.shape[1:]
        try:
            self._staging = self._pages.new_empty((max(1, STAGING_BYTES // self.page_bytes), *page_shape))
            for first in range(0, slots, self._slab_slots):
                shape = (min(self._slab_slots, slots - first), *page_shape)
                self._slabs.append(torch.empty(shape, dtype=self._pages.dtype, pin_memory=self._is_gpu))
        except RuntimeError as error:
            raise StartError(f"the memory for --host-cache-gib cannot be reserved: {one_line(error)}") from error
        self._side_stream = self._streams.Stream(self._device)
        self.free_slots = list(reversed(range(slots)))

    def read_block(self, block: Block) -> Payload:
        if self._incoming:
            self.finish_writes()
        if len(self.free_slots) < len(block):
            return _bytes_of(torch.stack([self._pages[page] for page in block]).cpu())
        slots = [self.free_slots.pop() for _ in block]
        self._outgoing += map(_Move, block, slots)
        return _Parked(self, slots)

    def read_slots(self, slots: list[int]) -> memoryview:
        self.start_reads()
        self._streams.synchronize(self._device)
        return _bytes_of(torch.stack([self._slot(slot) for slot in slots]))

    def start_reads(self) -> None:
        """Call this before any page is written."""
        moves, self._outgoing = self._outgoing, []
        for pages, slots, staged in self._in_batches(moves):
            torch.index_select(self._pages, 0, pages, out=staged)
            self._side_stream.wait_stream(self._streams.current_stream(self._device))
            with self._streams.stream(self._side_stream):
                for slot, page in zip(slots, staged, strict=True):
                    slot.copy_(page, non_blocking=True)

    def write_block(self, block: Block, payload: Payload) -> None:
        self.start_reads()
        if isinstance(payload, _Parked):
            self._incoming.append((block, payload))
            return
        assert isinstance(payload, memoryview)
        if len(payload) != len(block) * self.page_bytes:
            raise ValueError(f"{len(payload)} bytes are not a block of {len(block)} pages")
        bits = torch.frombuffer(payload, dtype=self._pages.dtype).to(self._device)
        for page, planes in zip(block, bits.view(len(block), *self._pages.shape[1:]), strict=True):
            self._pages[page] = planes

    def finish_writes(self) -> None:
        blocks, self._incoming = self._incoming, []
        moves = [move for block, parked in blocks for move in map(_Move, block, parked.slots)]
        for pages, slots, staged in self._in_batches(moves):
            for slot, page in zip(slots, staged, strict=True):
                page.copy_(slot, non_blocking=True)
            self._pages.index_copy_(0, pages, staged)
        if moves:
            self._streams.synchronize(self._device)

    def _in_batches(self, moves: list[_Move]) -> Iterator[tuple[Tensor, list[Tensor], Tensor]]:
        """As many at a time as the staging memory holds: their pages' numbers, their slots, and that memory."""
        while moves:
            batch, moves = moves[: len(self._staging)], moves[len(self._staging) :]
            pages = torch.tensor([move.page for move in batch], pin_memory=self._is_gpu)
            self._streams.current_stream(self._device).wait_stream(self._side_stream)
            slots = [self._slot(move.slot) for move in batch]
            yield pages.to(self._device, non_blocking=True), slots, self._staging[: len(batch)]

    def _slot(self, number: int) -> Tensor:
        slab, place = divmod(number, self._slab_slots)
        return self._slabs[slab][place]


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.numpy().data.cast("B")
