"""Whether the CPU's kernels can run. Nothing else in this folder may be imported unless they can."""

import ctypes
import logging
from functools import cache

import torch

from warmroute_proto.errors import one_line

logger = logging.getLogger(__name__)

_DTYPES = (torch.float32, torch.bfloat16)

# OpenMP's call to run a function on several threads. Torch has loaded it, if that is what its threads are.
run_on_threads = getattr(ctypes.CDLL(None), "GOMP_parallel", None)
if run_on_threads:
    run_on_threads.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)


def has_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    has_threads = run_on_threads is not None or torch.get_num_threads() == 1
    return device.type == "cpu" and dtype in _DTYPES and has_threads and _can_compile()


def has_instructions(name: str) -> bool:
    """Whether the processor has a set of instructions, named as torch does. Another architecture's set is absent."""
    return bool(torch.cpu.get_capabilities().get(name))


@cache
def _can_compile() -> bool:
    try:
        from llvmlite import binding  # It is large, and a GPU's worker has no use for it.

        binding.check_jit_execution()
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
    except (ImportError, OSError) as error:  # Some systems forbid code that is made at run time.
        logger.warning("kernels cannot be compiled (%s), so the CPU takes the slower portable path", one_line(error))
        return False
    return True
