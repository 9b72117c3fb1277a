import json
import os
import subprocess
import sys

import pytest

from tests.tools.kernel.fake_gpu import H100, SMALL_GPU

MODELS = ["llama-3.1-8b:bfloat16", "gpt-oss-20b:float16", "qwen3.5-9b:bfloat16", "gemma-3-4b:float32"]
KERNELS = {
    *("attend_items", "merge_parts", "write_slots", "_normalize", "_rotate", "_gate", "_draw"),
    *("_route", "_list_pairs", "_multiply", "convolve", "scan", "keep_inputs"),
}


@pytest.mark.parametrize(("capability", "gpu"), [(80, SMALL_GPU), (90, H100)], ids=["ampere", "hopper"])
def test_every_kernel_compiles_at_the_sizes_of_published_models(capability, gpu, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.tools.kernel.compile_kernels", str(capability), *MODELS]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    kernels = [json.loads(line) for line in run.stdout.splitlines()]
    assert {kernel["name"] for kernel in kernels} == KERNELS
    for kernel in kernels:
        assert kernel["cubin_bytes"] > 0
        assert f".target sm_{capability}" in kernel["ptx"]
        assert kernel["shared_bytes"] <= gpu["shared_memory_per_block_optin"], kernel["name"]
        if kernel["name"] in ("attend_items", "_multiply"):
            assert "cp.async" in kernel["ptx"], "loads do not overlap the arithmetic"
            assert ("mma." in kernel["ptx"]) == ("float32" not in kernel["model"]), "tensor cores are for 16 bits alone"
