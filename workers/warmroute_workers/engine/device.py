"""Chooses a worker's device and dtype, and sizes and allocates its KV cache."""

import math
import mmap
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from warmroute_proto.checkpoint import Checkpoint
from warmroute_proto.errors import StartError

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_GPU_FILL = 0.9
_CPU_FILL = 0.5
"""A CPU shares its memory with everything else on the machine."""

_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device(name)
    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise StartError(f"--device {name}: torch {torch.__version__} sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", index)


def choose_dtype(name: str, device: torch.device, checkpoint: Checkpoint) -> torch.dtype:
    if name != "auto":
        return _DTYPES[name]
    if device.type == "cpu":
        return torch.float32  # Most CPUs only emulate the 16-bit types, several times more slowly.
    saved = _DTYPES.get(str(checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")), torch.float32)
    lacks_bfloat16 = torch.cuda.get_device_capability(device) < (8, 0)
    if saved is not torch.bfloat16 or not lacks_bfloat16:
        return saved
    # Gemma 3's activations leave the range of float16.
    return torch.float32 if checkpoint.text_config.get("model_type") == "gemma3_text" else torch.float16


def default_cache_bytes(device: torch.device, share: float, step_bytes: int) -> int:
    """What a worker with loaded weights can give its cache, if a step needs `step_bytes` on top."""
    if device.type == "cpu":
        return int(_free_host_bytes() * _CPU_FILL * share) - step_bytes
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    unused_share = total * _GPU_FILL * share - torch.cuda.memory_reserved(device)
    return int(min(unused_share, free * _GPU_FILL)) - step_bytes


def free_bytes(device: torch.device) -> int:
    return _free_host_bytes() if device.type == "cpu" else torch.cuda.mem_get_info(device)[0]


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Zeroed memory. On a CPU its pages take up RAM only once they are written."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    if huge_pages := getattr(mmap, "MADV_HUGEPAGE", None):  # A page fault for every new token is slow.
        with suppress(OSError):
            pages.madvise(huge_pages)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


def _free_host_bytes() -> int:
    """In a container the machine's free memory says too much, so its limit counts as well."""
    free: int = psutil.virtual_memory().available
    for path in _CGROUP_LIMITS:
        if path.exists() and (limit := path.read_text().strip()).isdigit():
            free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return free
