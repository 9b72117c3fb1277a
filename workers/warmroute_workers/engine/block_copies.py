"""Copies whole blocks between the device and host memory. Each copy is done when its call returns."""

import torch

from warmroute_workers.cache.pool import Block
from warmroute_workers.engine.buffers import Buffers
from warmroute_workers.engine.pages import Pages


class BlockCopies:
    """A block's bytes are those of its pages, each with all its planes."""

    def __init__(self, pages: Pages, head_digest: str) -> None:
        """`head_digest` is empty without a draft head."""
        geometry = pages.geometry
        self.page_bytes = geometry.page_bytes
        self.kv_format = f"{geometry.dtype} {geometry.kv_shape} {geometry.planes} {geometry.block_pages} {head_digest}"
        self._bits = pages.page_bits
        self._buffers = Buffers()

    def reserve_copies(self, block_bytes: int, count: int) -> None:
        self._buffers.reserve(block_bytes, count)

    def read_block(self, block: Block) -> memoryview:
        payload = self._take_buffer(block)
        for page, planes in zip(block, self._as_pages(block, payload), strict=True):
            planes.copy_(self._bits[:, page])
        return payload

    def park_block(self, block: Block) -> memoryview:
        return self.read_block(block)

    def start_parking(self) -> None:
        """Call this before a step."""

    def finish_parking(self) -> None:
        pass

    def write_block(self, block: Block, payload: memoryview) -> None:
        for page, planes in zip(block, self._as_pages(block, payload).to(self._bits.device), strict=True):
            self._bits[:, page] = planes

    def finish_writes(self) -> None:
        pass

    def _take_buffer(self, block: Block) -> memoryview:
        return self._buffers.take(len(block) * self.page_bytes).data

    def _as_pages(self, block: Block, payload: memoryview) -> torch.Tensor:
        if len(payload) != len(block) * self.page_bytes:
            raise ValueError(f"{len(payload)} bytes are not a block of {len(block)} pages")
        return torch.frombuffer(payload, dtype=self._bits.dtype).view(len(block), len(self._bits), -1)
