import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.engines import Driver
from tests.support.models import write_checkpoint, write_hybrid
from tests.workers.engine.reference import Reference, Rig
from tests.workers.engine.scratch import Scratch, view_of
from warmroute_workers.config import EngineConfig
from warmroute_workers.engine.kernel_plan import LAUNCH_OPTIONS, KernelPlan, kernel_constants
from warmroute_workers.engine.portable_attention import PortablePlan
from warmroute_workers.loading import load_engine

VIEWS = {
    "3 heads in a group": view_of(2, 3, 32),
    "no groups, heads of 24": view_of(1, 1, 24),
    "a group of 17": view_of(1, 17, 16),
    "a window shorter than a tile, heads of 256": view_of(1, 1, 256, window=3),
    "a window, sinks and a shift": view_of(1, 8, 16, window=40, has_sinks=True, shift=1),
}
STEPS = {"decode": [(0, 1), (15, 16), (16, 17), (140, 141)], "mixed": [(0, 19), (70, 74), (7, 8), (50, 73)]}
PROMPT = random.Random(0).choices(range(2, 2000), k=45)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("view", VIEWS)
def test_the_kernel_equals_the_portable_path_and_the_definition(view, step, device):
    # The interpreter's bfloat16 arithmetic is wrong.
    tolerances = {torch.float32: 2e-5, torch.float16: 5e-3} | ({} if device == "cpu" else {torch.bfloat16: 4e-2})
    for block_tokens, (dtype, tolerance) in zip((5, 16, 16), tolerances.items(), strict=False):
        scratch = Scratch(VIEWS[view], STEPS[step], device, dtype, block_tokens)
        output = scratch.attend(KernelPlan)
        assert (output - scratch.attend(PortablePlan)).abs().max() < tolerance
        assert (output - scratch.by_definition()).abs().max() < tolerance


@pytest.mark.parametrize(("kind", "views"), [("llama", 1), ("gemma3_text", 2), ("gpt_oss", 2)])
def test_a_model_answers_through_the_kernel_as_in_transformers(kind, views, device, tmp_path):
    model = (write_checkpoint if views == 1 else write_hybrid)(tmp_path, kind)
    rig = Rig(EngineConfig(model, device=device, dtype="float32", block_tokens=8, cache_tokens=160))
    driver, prompts = rig.driver(step_tokens=40), [PROMPT[:3], PROMPT, [*PROMPT[:33], 7]]
    results = [driver.submit(prompt, 2, logprobs=2) for prompt in prompts]
    driver.finish()
    assert list(rig.runner.planner.paths.values()) == [KernelPlan] * views
    reference = Reference(model, device)
    for prompt, result in zip(prompts, results, strict=True):
        reference.assert_greedy(prompt, result, 2)


@pytest.mark.parametrize("error", [0.01, torch.nan])
def test_a_kernel_that_differs_is_dropped_at_start(error, device, tmp_path, monkeypatch, caplog):
    attend, model = KernelPlan.attend, write_checkpoint(tmp_path)
    monkeypatch.setattr(KernelPlan, "attend", lambda *arguments: attend(*arguments) + error)
    core = load_engine(EngineConfig(model, device=device, dtype="float32", cache_tokens=64)).core
    assert f"differs from the portable path by {error}" in caplog.text
    Reference(model, device).assert_greedy(PROMPT, Driver(core).run(PROMPT, 3, logprobs=2), 3)


def test_the_kernel_compiles_for_ampere_and_hopper(tmp_path):
    llama, gpt_oss = view_of(8, 4, 128), view_of(8, 8, 64, window=128, has_sinks=True)
    gemma = view_of(4, 2, 256, window=1024)
    variants = [(llama, "bf16", 1), (llama, "bf16", 512), (gpt_oss, "fp16", 512), (gemma, "fp32", 512)]
    dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
    jobs = [
        {
            "capability": capability,
            "item": item,
            "constants": kernel_constants(view, 16, dtypes[item], tokens) | ({} if view.has_sinks else {"sinks": None}),
            "options": LAUNCH_OPTIONS,
        }
        for capability in (80, 90)
        for view, item, tokens in variants
    ]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("compile_kernel.py")]
    run = subprocess.run(command, input=json.dumps(jobs), env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    for job, kernel in zip(jobs, map(json.loads, run.stdout.splitlines()), strict=True):
        assert kernel["cubin_bytes"] > 0
        assert f".target sm_{job['capability']}" in kernel["ptx"]
        assert kernel["shared_bytes"] <= 99 * 2**10
        assert "cp.async" in kernel["ptx"], "loads do not overlap the arithmetic"
        assert ("mma." in kernel["ptx"]) == (job["item"] != "fp32"), "tensor cores are for 16-bit types alone"
