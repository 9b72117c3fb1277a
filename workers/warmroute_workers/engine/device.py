"""Chooses a worker's device and dtype, and sizes and allocates its KV cache."""

import math
import mmap
import os
import warnings
from contextlib import AbstractContextManager, nullcontext, suppress

import torch
from safetensors import SafetensorError, safe_open

from warmroute_host.checkpoint import Checkpoint
from warmroute_host.memory import free_memory_bytes
from warmroute_proto.errors import StartError, one_line

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_STORED_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_GPU_FILL = 0.9
_CPU_FILL = 0.5
"""A CPU shares its memory with everything else on the machine."""


def has_gpu() -> bool:
    """Raises StartError if there is one that torch cannot start, as with a driver that is older than its CUDA."""
    if not torch.cuda.device_count():  # This asks the driver alone.
        return False
    with warnings.catch_warnings(record=True) as remarks:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return True
    cause = one_line(RuntimeError(remarks[0].message)).partition(". Please")[0] if remarks else "CUDA does not start"
    raise StartError(
        f"torch {torch.__version__} cannot use this machine's GPU ({cause}): install an NVIDIA driver for "
        f"CUDA {torch.version.cuda} or a torch built for your driver, or pass --device cpu"
    )


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (not has_gpu() and name == "auto"):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise StartError(f"--device {name}: torch {torch.__version__} sees {torch.cuda.device_count()} GPUs")
    # Joining layers frees parts of the one allocation that weights are loaded into. Only so can they be given back.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    return torch.device("cuda", index)


def selected(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the thread's current GPU, wherever its tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def choose_dtype(name: str, device: torch.device, checkpoint: Checkpoint) -> torch.dtype:
    if name != "auto":
        return _DTYPES[name]
    if device.type == "cpu":
        return torch.float32  # Most CPUs only emulate the 16-bit types, several times more slowly.
    saved = _saved_dtype(checkpoint)
    lacks_bfloat16 = torch.cuda.get_device_capability(device) < (8, 0)
    if saved is not torch.bfloat16 or not lacks_bfloat16:
        return saved
    # Gemma 3's activations leave the range of float16.
    return torch.float32 if checkpoint.text_config.get("model_type") == "gemma3_text" else torch.float16


def _saved_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """By the config, or else by the largest tensor in the weights' first file. gpt-oss names none."""
    for config in (checkpoint.config, checkpoint.text_config):
        if dtype := _DTYPES.get(str(config.get("dtype") or config.get("torch_dtype"))):
            return dtype
    with suppress(OSError, SafetensorError), safe_open(checkpoint.weight_files[0], "pt") as file:  # Loading will say.
        slices = [file.get_slice(name) for name in file.keys()]  # noqa: SIM118 (It is no dict.)
        floats = [part for part in slices if part.get_dtype() in _STORED_DTYPES]
        if floats:
            return _STORED_DTYPES[max(floats, key=lambda part: math.prod(part.get_shape())).get_dtype()]
    return torch.bfloat16


def default_cache_bytes(device: torch.device, share: float, step_bytes: int) -> int:
    """What a worker with loaded weights can give its cache, if a step needs `step_bytes` on top."""
    if device.type == "cpu":
        return int(free_memory_bytes() * _CPU_FILL * share) - step_bytes
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    unused_share = total * _GPU_FILL * share - torch.cuda.memory_reserved(device)
    return int(min(unused_share, free * _GPU_FILL)) - step_bytes


def free_bytes(device: torch.device) -> int:
    return free_memory_bytes() if device.type == "cpu" else torch.cuda.mem_get_info(device)[0]


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Zeroed memory. On a CPU its pages take up RAM only once they are written."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    if huge_pages := getattr(mmap, "MADV_HUGEPAGE", None):  # A page fault for every new token is slow.
        with suppress(OSError):
            pages.madvise(huge_pages)
    return torch.frombuffer(pages, dtype=dtype).view(shape)
