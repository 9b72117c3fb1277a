"""Each fast path beside its fallback, but for the kernels themselves: the CPU's and Triton's have their own tests."""

import random
import sys
from functools import cache

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.support.engines import Driver
from tests.support.models import write_checkpoint
from tests.workers.engine.reference import Reference, Rig
from tests.workers.engine.scratch import Scratch, view_of
from warmroute_workers.config import NGRAM, EngineConfig
from warmroute_workers.engine import gathered, picker
from warmroute_workers.engine.fused import Norm
from warmroute_workers.engine.gpu import support
from warmroute_workers.engine.pages import Pages
from warmroute_workers.engine.portable_attention import PortablePlan
from warmroute_workers.engine.shared_prefixes import find_sharers
from warmroute_workers.loading import load_engine

TEXT = random.Random(0).choices(range(2, 2000), k=700)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def reads(monkeypatch):
    """How many slots each gather took."""
    counts, read_kv = [], Pages.read_kv
    monkeypatch.setattr(
        Pages, "read_kv", lambda *given: counts.append(given[2].shape[1] * given[2].shape[3]) or read_kv(*given)
    )
    return counts


@pytest.mark.parametrize(
    ("contexts", "groups"),
    [
        (["aaaax", "bbbb", "aaaay", "aaaa"], {(0, 2, 3): 4}),
        (["aaaax", "bbbbx", "aaaay", "bbbby"], {(0, 2): 4, (1, 3): 4}),
        (["sabcdefx", "st", "sabcdefy", "su"], {(0, 2): 7}),
        (["ssssax", "sssst", "ssssay", "ssssu"], {(0, 1, 2, 3): 4}),
        (["aax", "aay", ""], {}),
    ],
)
def test_sequences_are_grouped_so_as_to_save_the_most_reads(contexts, groups):
    found = find_sharers([np.array(list(text.encode()), dtype=np.int64) for text in contexts], least_saved_slots=3)
    assert {tuple(sorted(numbers)): shared for numbers, shared in found} == groups


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("settings", [{}, {"has_sinks": True}, {"shift": 1}], ids=str)
def test_a_shared_prefix_is_read_once_or_by_each_with_the_same_result(
    settings, drafts, dtype, tolerance, reads, monkeypatch
):
    ranges = [(650, 651), (40, 41), (640, 641 + drafts), (645, 675), (700, 701 + drafts // 2), (642, 643)]
    view = view_of(2, 3, 16, **settings)
    scratch = Scratch(view, ranges, "cpu", dtype, shared_blocks=[0, 0, 40, 40, 40, 40])
    expected = scratch.by_definition()
    assert (scratch.attend(PortablePlan) - expected).abs().max() < tolerance
    assert reads.count(640 - view.shift) == 1
    shared_reads = sum(reads)

    reads.clear()
    monkeypatch.setattr(gathered, "_attend_with_log_sums", None)
    assert (scratch.attend(PortablePlan) - expected).abs().max() < tolerance
    assert sum(reads) > shared_reads + 1800


@pytest.mark.parametrize("settings", [{}, {"window": 70, "has_sinks": True}], ids=str)
@pytest.mark.parametrize("ranges", [[(300, 301), (290, 291), (9, 10)], [(0, 150), (200, 203), (130, 131), (90, 160)]])
def test_the_portable_path_follows_the_definition(ranges, settings):
    scratch = Scratch(view_of(2, 3, 16, **settings), ranges * 4, "cpu")
    assert (scratch.attend(PortablePlan) - scratch.by_definition()).abs().max() < 1e-5


def test_requests_that_share_a_prefix_answer_as_in_transformers(model, reads):
    driver = Rig(EngineConfig(model, device="cpu", dtype="float32", cache_tokens=2048)).driver()
    prompts = [TEXT[:600] + TEXT[600 + own : 600 + 2 * own] for own in (1, 9, 20, 45)]
    results = [driver.submit(prompt, 6, logprobs=2) for prompt in prompts]
    driver.finish()
    assert 592 in reads
    reference = Reference(model, "cpu")
    for prompt, result in zip(prompts, results, strict=True):
        reference.assert_greedy(prompt, result, 6)


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize("rows", [3, 300])
def test_a_norm_of_few_rows_and_of_many_follows_the_definition(rows, device):
    inputs, weight = 3 + torch.randn(rows, 2, 64, device=device), torch.randn(64, device=device)
    expected = inputs / (inputs.square().mean(dim=-1, keepdim=True) + 0.5).sqrt() * weight
    assert (Norm(weight, 0.5)(inputs) - expected).abs().max() < 1e-5


def test_a_worker_without_a_working_kernel_warns_at_start_and_serves(model, device, monkeypatch, caplog):
    monkeypatch.setattr(support, "_KERNEL_DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(support, "_can_launch", cache(support._can_launch.__wrapped__))
    monkeypatch.setitem(sys.modules, "warmroute_workers.engine.gpu.kernels.rows", None)
    core = load_engine(EngineConfig(model, device=device, dtype="float32", cache_tokens=256)).core
    assert "Triton's kernels do not run (import of" in caplog.text
    Reference(model, device).assert_greedy(TEXT[:40], Driver(core).run(TEXT[:40], 4, logprobs=2), 4)
    assert caplog.text.count("Triton") == 1


class HostCopies(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU's values."""

    NAMES = ("cpu", "tolist", "item", "nonzero", "__bool__", "__int__", "__float__", "__index__")
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in self.NAMES or (function.__name__ == "to" and args[1:] == ("cpu",))
        return function(*args, **kwargs or {})


def test_a_step_copies_to_the_host_once_whatever_its_requests_ask_for(model, device, monkeypatch):
    monkeypatch.setattr(picker, "_ALL_AT_ONCE_DEVICES", ("cpu", "cuda"))
    rig = Rig(EngineConfig(model, device=device, dtype="float32", cache_tokens=2048, draft=NGRAM))
    driver = rig.driver()
    driver.run(TEXT[:5])  # Where there is a kernel, this checks it.
    results = [
        driver.submit(TEXT[:9], 12, logit_bias=((70, 50.0),), logprobs=2),
        driver.submit(TEXT[10:30], 12, temperature=0.8, top_k=40, top_p=0.9, repetition_penalty=1.2, logprobs=0),
        driver.submit(TEXT[30:50], 12, grammar="start: /[ab]{20}/", temperature=1.0),
        driver.submit(TEXT[50:], 2, score_from=1, logprobs=3),
    ]
    while not driver.core.is_idle:
        with HostCopies() as copies:
            driver.step()
        assert copies.count == 1
    assert [len(result.token_ids) for result in results] == [12, 12, 12, 2]
    assert len(results[-1].prompt_scores) == 649
    assert any(len(output) == 4 for _, output in rig.verified)
