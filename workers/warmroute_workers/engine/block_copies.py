"""Copies whole blocks between the device and host memory.

The copies are plain ones: a block at a time, from and to pageable memory, on the stream that steps run on. They have
not run on a GPU.
"""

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
        payload = self._buffers.take(len(block) * self.page_bytes).data
        for page, planes in zip(block, self._as_pages(payload), strict=True):
            planes.copy_(self._bits[:, page])
        return payload

    def write_block(self, block: Block, payload: memoryview) -> None:
        if len(payload) != len(block) * self.page_bytes:
            raise ValueError(f"{len(payload)} bytes are not a block of {len(block)} pages")
        for page, planes in zip(block, self._as_pages(payload).to(self._bits.device), strict=True):
            self._bits[:, page] = planes

    def _as_pages(self, payload: memoryview) -> torch.Tensor:
        bits = torch.frombuffer(payload, dtype=self._bits.dtype)
        return bits.view(len(payload) // self.page_bytes, len(self._bits), -1)
