"""Compiles what some models launch, for a GPU that need not be here, and prints a line of JSON for each kernel.

Usage: python -m tests.tools.kernel.compile_kernels CAPABILITY SHAPE:DTYPE...

This is a program of its own because Triton cannot compile in a process that interprets.
"""

import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.support.engines import Driver
from tests.tools.kernel.fake_gpu import H100, SMALL_GPU, FakeGpu


def launches_of(shape, dtype, capability):
    with (
        tempfile.TemporaryDirectory() as folder,
        pytest.MonkeyPatch.context() as monkeypatch,
        FakeGpu(monkeypatch, H100 if capability == 90 else SMALL_GPU) as gpu,
    ):
        Driver(gpu.load(Path(folder), shape, dtype, num_hidden_layers=6)).run([5] * 300, 3)
    return gpu.launches


def as_argument(value):
    """Triton asks a tensor only for its dtype and its alignment."""
    if not isinstance(value, torch.Tensor):
        return value
    address = value.storage_offset() * value.itemsize
    return SimpleNamespace(dtype=value.dtype, data_ptr=lambda: address)


def main(capability, *models):
    target = GPUTarget("cuda", int(capability), 32)
    driver = {"get_current_target": lambda: target, "get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
    triton.runtime.driver.set_active(SimpleNamespace(**driver))
    seen = set()
    for model in models:
        for function, args, kwargs in launches_of(*model.split(":"), target.arch):
            named = {name: as_argument(value) for name, value in kwargs.items()}
            kernel = function.run(*map(as_argument, args), grid=(1,), warmup=True, **named)
            if kernel.hash not in seen:
                seen.add(kernel.hash)
                facts = {"name": kernel.name, "model": model, "shared_bytes": kernel.metadata.shared}
                print(json.dumps(facts | {"ptx": kernel.asm["ptx"], "cubin_bytes": len(kernel.asm["cubin"])}))


main(*sys.argv[1:])
