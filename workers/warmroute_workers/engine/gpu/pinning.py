"""Host memory that a GPU can copy to and from by itself. Torch's own would round each size up to a power of two."""

import mmap
import weakref
from typing import Any

import numpy as np
import torch

from warmroute_workers.engine.buffers import Buffer


def allocate_pinned(size_bytes: int, device: torch.device) -> Buffer:
    memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)  # No two pinned ranges may share a page.
    buffer = np.frombuffer(memory, np.uint8)
    with torch.cuda.device(device):
        torch.cuda.check_error(_runtime().cudaHostRegister(buffer.ctypes.data, size_bytes, 0))
    weakref.finalize(buffer, _unpin, memory, buffer.ctypes.data, device).atexit = False
    return buffer


def _unpin(_memory: mmap.mmap, address: int, device: torch.device) -> None:
    """The memory stays mapped until this has run."""
    with torch.cuda.device(device):
        torch.cuda.check_error(_runtime().cudaHostUnregister(address))


def _runtime() -> Any:
    return torch.cuda.cudart()
