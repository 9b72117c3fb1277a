"""Copies blocks between a GPU and the host tier in batches.

One step of prefill evicts a hundred blocks, and a wait for each copy would take longer than the step. So the host's
buffers are pinned, and the blocks pass through *staging* memory on the GPU, where each lies in one piece:

    out   pages -> staging     on the steps' stream, before anything overwrites them
          staging -> buffers   on a stream of its own, beside the next step
    in    buffers -> staging -> pages, on the steps' stream

Blocks go one way at a time. A buffer is held until its copy is done, so that it is not used again too early.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from warmroute_workers.cache.pool import Block
from warmroute_workers.engine.block_copies import BlockCopies
from warmroute_workers.engine.buffers import Buffers
from warmroute_workers.engine.gpu.pinning import allocate_pinned
from warmroute_workers.engine.pages import Geometry, Pages

_STAGING_BYTES = 2**28


def count_staging_pages(geometry: Geometry) -> int:
    return max(_STAGING_BYTES // geometry.page_bytes, *geometry.block_pages)


class _Batch:
    def __init__(self) -> None:
        self.pages: list[int] = []
        self.buffers: list[Tensor] = []

    def add(self, block: Block, buffer: Tensor) -> None:
        self.pages += block
        self.buffers.append(buffer)


class StagedCopies(BlockCopies):
    def __init__(self, pages: Pages, head_digest: str) -> None:
        super().__init__(pages, head_digest)
        self._device = pages.device
        self._is_gpu = pages.device.type == "cuda"
        if self._is_gpu:
            self._buffers = Buffers(partial(allocate_pinned, device=pages.device))
        self._pages = self._bits.transpose(0, 1)
        self._staging = self._pages.new_empty((count_staging_pages(pages.geometry), *self._pages.shape[1:]))
        self._streams: Any = torch.get_device_module(pages.device)  # A CPU's do nothing.
        self._side_stream = self._streams.Stream(pages.device)
        self._parked = _Batch()
        self._leaving: list[tuple[Any, _Batch]] = []
        """Each with the event that marks its end."""
        self._arriving = _Batch()

    def read_block(self, block: Block) -> memoryview:
        self.finish_writes()
        return super().read_block(block)

    def park_block(self, block: Block) -> memoryview:
        self.finish_writes()
        if not self._has_room(self._parked, block):
            self.start_parking()
        payload = self._take_buffer(block)
        self._parked.add(block, self._as_pages(block, payload))
        return payload

    def start_parking(self) -> None:
        batch = self._parked
        if not batch.pages:
            return
        self._parked = _Batch()
        steps_stream = self._streams.current_stream(self._device)
        steps_stream.wait_stream(self._side_stream)
        staged = self._staging[: len(batch.pages)]
        torch.index_select(self._pages, 0, self._send_numbers(batch), out=staged)
        self._side_stream.wait_stream(steps_stream)
        with self._streams.stream(self._side_stream):
            for buffer, block in zip(batch.buffers, staged.split(list(map(len, batch.buffers))), strict=True):
                buffer.copy_(block, non_blocking=True)
            end = self._streams.Event()
            end.record()
        self._leaving = [(earlier, held) for earlier, held in self._leaving if not earlier.query()]
        self._leaving.append((end, batch))

    def finish_parking(self) -> None:
        self.start_parking()
        while self._leaving:
            self._leaving[-1][0].synchronize()
            self._leaving.pop()

    def write_block(self, block: Block, payload: memoryview) -> None:
        buffer = self._as_pages(block, payload)
        if not self._has_room(self._arriving, block):
            self.finish_writes()
        first = len(self._arriving.pages)
        if first == 0:
            self.start_parking()
            self._streams.current_stream(self._device).wait_stream(self._side_stream)
        self._staging[first : first + len(block)].copy_(buffer, non_blocking=True)
        self._arriving.add(block, buffer)

    def finish_writes(self) -> None:
        batch = self._arriving
        if not batch.pages:
            return
        self._arriving = _Batch()
        self._pages.index_copy_(0, self._send_numbers(batch), self._staging[: len(batch.pages)])
        self._streams.synchronize(self._device)

    def _has_room(self, batch: _Batch, block: Block) -> bool:
        return len(batch.pages) + len(block) <= len(self._staging)

    def _send_numbers(self, batch: _Batch) -> Tensor:
        return torch.tensor(batch.pages, pin_memory=self._is_gpu).to(self._device, non_blocking=True)
