"""Whether a device can run the Triton kernels, and what they should know about it."""

import logging
from functools import cache
from typing import Any, NamedTuple

import torch

from warmroute_proto.errors import one_line

logger = logging.getLogger(__name__)

_KERNEL_DEVICES: tuple[str, ...] = ("cuda",)
_LEAST_CAPABILITY = (8, 0)
_LARGE_SHARED_BYTES = 200 * 2**10


class Chip(NamedTuple):
    processors: int
    takes_large_tiles: bool
    """Whether a program may have twice the 99 KiB of shared memory that every GPU since Ampere gives."""


_INTERPRETER = Chip(processors=4, takes_large_tiles=False)


def has_gpu_kernels(device: torch.device) -> bool:
    """Warns once if a GPU has none."""
    return device.type in _KERNEL_DEVICES and _can_launch(device)


@cache
def chip_of(device: torch.device) -> Chip:
    if device.type != "cuda":
        return _INTERPRETER
    properties: Any = torch.cuda.get_device_properties(device)
    return Chip(properties.multi_processor_count, properties.shared_memory_per_block_optin >= _LARGE_SHARED_BYTES)


@cache
def _can_launch(device: torch.device) -> bool:
    try:
        if device.type == "cuda" and torch.cuda.get_device_capability(device) < _LEAST_CAPABILITY:
            raise RuntimeError("Triton needs a GPU of the Ampere generation or later")
        from warmroute_workers.engine.gpu.kernels.rows import silu_gate

        silu_gate(torch.ones((1, 2), device=device))
    except Exception as error:  # Triton may be missing, lack a C compiler, or not know this GPU.
        logger.warning("Triton's kernels do not run (%s), so the GPU takes the slower portable path", one_line(error))
        return False
    return True
