"""Copies whole blocks between the device and host memory.

The copies are plain ones: a block at a time, from and to pageable memory, on the stream that steps run on. They have
not run on a GPU.
"""

import torch

from warmroute_workers.cache.pool import Block
from warmroute_workers.engine.pages import Pages


class BlockCopies:
    """A block's bytes are those of its pages, each with all its planes."""

    def __init__(self, pages: Pages, head_digest: str) -> None:
        """`head_digest` is empty without a draft head."""
        geometry = pages.geometry
        self.page_bytes = geometry.page_bytes
        self.kv_format = f"{geometry.dtype} {geometry.kv_shape} {geometry.planes} {geometry.block_pages} {head_digest}"
        self._bits = pages.page_bits

    def read_block(self, block: Block) -> memoryview:
        copy = torch.stack([self._bits[:, page] for page in block])
        return copy.cpu().numpy().data.cast("B")

    def write_block(self, block: Block, payload: memoryview) -> None:
        if len(payload) != len(block) * self.page_bytes:
            raise ValueError(f"{len(payload)} bytes are not a block of {len(block)} pages")
        bits = torch.frombuffer(payload, dtype=self._bits.dtype).to(self._bits.device)
        for page, planes in zip(block, bits.view(len(block), len(self._bits), -1), strict=True):
            self._bits[:, page] = planes
