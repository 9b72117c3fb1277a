import random
from functools import partial

import pytest
import torch

from tests.support.engines import Driver
from tests.support.models import write_checkpoint
from tests.workers.engine.reference import Reference
from tests.workers.engine.scratch import Scratch, view_of
from warmroute_workers.config import EngineConfig
from warmroute_workers.engine.gpu.attention_check import plan_alone
from warmroute_workers.engine.gpu.attention_plan import KernelPlan
from warmroute_workers.engine.gpu.batch import Padding
from warmroute_workers.engine.portable_attention import PortablePlan
from warmroute_workers.loading import load_engine

VIEWS = {
    "3 heads in a group": view_of(2, 3, 32),
    "no groups, heads of 24": view_of(1, 1, 24),
    "a group of 17": view_of(1, 17, 16),
    "a window shorter than a tile, heads of 256": view_of(1, 1, 256, window=3),
    "a window, sinks and a shift": view_of(1, 8, 16, window=40, has_sinks=True, shift=1),
}
STEPS = {
    "decode": [(0, 1), (15, 16), (16, 17), (140, 141)],
    "mixed": [(0, 19), (70, 74), (7, 8), (50, 73)],
    "long contexts": [(700, 701), (3, 4), (381, 390)],
}
PROMPT = random.Random(0).choices(range(2, 2000), k=45)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("view", VIEWS)
def test_the_kernel_equals_the_portable_path_and_the_definition(view, step, device, tolerances):
    for block_tokens, (dtype, tolerance) in zip((5, 16, 16), tolerances.items(), strict=False):
        scratch = Scratch(VIEWS[view], STEPS[step], device, dtype, block_tokens)
        output = scratch.attend(plan_alone)
        assert (output - scratch.attend(PortablePlan)).abs().max() < tolerance
        assert (output - scratch.by_definition()).abs().max() < tolerance


@pytest.mark.parametrize("settings", [{}, {"has_sinks": True}, {"window": 300, "has_sinks": True}], ids=str)
def test_a_long_context_is_cut_into_parts(settings, device):
    scratch = Scratch(view_of(1, 2, 16, **settings), [(2600, 2601), (500, 530)], device)
    parts = plan_alone(scratch.pages, scratch.spans, scratch.view)._places[:, 3]
    assert parts.min() > 1
    assert (scratch.attend(plan_alone) - scratch.by_definition()).abs().max() < 2e-5


@pytest.mark.parametrize(("step", "padding"), [("decode", Padding(8, True)), ("long contexts", Padding(16, False))])
def test_padding_gets_zeros_and_writes_nothing(step, padding, device):
    scratch = Scratch(VIEWS["3 heads in a group"], STEPS[step], device)
    expected, tokens = scratch.by_definition(), len(scratch.query)
    written = scratch.memory.clone()
    output = scratch.attend(partial(plan_alone, padding=padding), padding.tokens - tokens)
    assert (output[:tokens] - expected).abs().max() < 2e-5
    assert not output[tokens:].any()
    assert torch.equal(scratch.memory.nan_to_num(), written.nan_to_num())


@pytest.mark.parametrize("error", [0.01, torch.nan])
def test_a_kernel_that_differs_is_dropped_at_start(error, device, tmp_path, monkeypatch, caplog):
    attend, model = KernelPlan.attend, write_checkpoint(tmp_path)
    monkeypatch.setattr(KernelPlan, "attend", lambda *arguments: attend(*arguments) + error)
    core = load_engine(EngineConfig(model, device=device, dtype="float32", cache_tokens=64)).core
    assert f"differs from the portable path by {error}" in caplog.text
    assert not core.runner.forward.has_only_kernels
    Reference(model, device).assert_greedy(PROMPT, Driver(core).run(PROMPT, 3, logprobs=2), 3)
