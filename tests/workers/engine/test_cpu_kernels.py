"""The CPU's kernels against their definitions, and what happens where they cannot run."""

import platform
import random
from functools import cache

import pytest
import torch
from llvmlite import binding

from tests.support.engines import Driver
from tests.support.models import write_checkpoint
from tests.workers.engine.reference import Reference
from tests.workers.engine.scratch import Scratch, view_of
from warmroute_workers.config import EngineConfig
from warmroute_workers.engine.cpu import compiler, plan, rows, support
from warmroute_workers.engine.cpu.linear import KernelLinear
from warmroute_workers.engine.cpu.plan import CpuPlan
from warmroute_workers.engine.cpu.tiles import has_tiles
from warmroute_workers.engine.pages import Pages
from warmroute_workers.engine.portable_attention import PortablePlan
from warmroute_workers.loading import load_engine

CPU = torch.device("cpu")
TEXT = random.Random(0).choices(range(2, 2000), k=90)
MIXED_STEP = [(0, 1), (0, 150), (200, 203), (15, 16), (16, 17), (90, 161), (300, 308), (5, 14)]
VIEWS = [
    view_of(2, 3, 64),
    view_of(1, 7, 48, window=21, shift=1),
    view_of(3, 1, 16, window=70, has_sinks=True),
]
ATTENTION_TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 3e-2}
each_dtype = pytest.mark.parametrize("dtype", list(ATTENTION_TOLERANCES), ids=str)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), saved_dtype="bfloat16")


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def without_tiles(monkeypatch):
    """As on a processor without AVX-512. Kernels are compiled anew, and forgotten after the test."""
    monkeypatch.setattr(plan, "has_tiles", lambda *_: False)
    for name in ("_compile_norm", "_compile_rotation", "_compile_gate"):
        monkeypatch.setattr(rows, name, getattr(rows, name).__wrapped__)
    monkeypatch.setattr(plan, "compile_token_attention", plan.compile_token_attention.__wrapped__)


def assert_rounded(result, exact):
    """Each value is off by no more than one rounding to its dtype, beside float32's noise."""
    assert result.shape == exact.shape
    allowed = exact.abs() * (torch.finfo(result.dtype).eps / 2 + 1e-6) + 1e-5
    assert ((result - exact).abs() <= allowed).all()


def check_attention(view, dtype):
    scratch = Scratch(view, MIXED_STEP, "cpu", dtype)
    assert CpuPlan.fits(scratch.pages, view)
    assert (scratch.attend(CpuPlan) - scratch.by_definition()).abs().max() < ATTENTION_TOLERANCES[dtype]


def check_small_operations(dtype, width):
    assert support.has_kernels(CPU, dtype)
    torch.manual_seed(0)
    heads, (cos, sin) = torch.randn(5, 4, width).to(dtype), torch.randn(2, 5, 1, width).to(dtype)
    exact, weight = heads.double(), cos[0, 0]
    normed = exact / (exact.square().mean(dim=-1, keepdim=True) + 0.5).sqrt() * weight
    assert_rounded(rows.rms_norm(heads[:, 1:], weight, 0.5), normed[:, 1:])

    gate_up = heads.flatten(1) * torch.tensor([[1e-3], [1], [5], [100], [1e4]], dtype=dtype)
    gate, up = gate_up.double().chunk(2, dim=1)
    assert_rounded(rows.silu_gate(gate_up), gate * gate.sigmoid() * up)

    rows.rotate(heads, 3, cos, sin)
    assert_rounded(heads[:, :3], (exact * cos + exact.roll(width // 2, dims=-1) * sin)[:, :3])
    assert torch.equal(heads[:, 3].double(), exact[:, 3])


def linear_of(outputs, inputs, dtype):
    if not has_tiles(CPU, dtype if support.has_instructions("avx512_bf16") else torch.float32):
        pytest.skip(f"this processor takes torch's products in {dtype}")
    torch.manual_seed(0)
    weight, bias = torch.randn(outputs, inputs).bfloat16().to(dtype) / 8, torch.randn(outputs).to(dtype)
    assert KernelLinear.fits(weight)
    return KernelLinear(weight, bias), weight, bias


@pytest.mark.parametrize(
    ("instructions", "dtypes"),
    [
        (["neon"], []),
        (["avx2"], []),
        (["avx512_f"], [torch.float32]),
        (["avx512_f", "avx512_bf16"], [torch.float32, torch.bfloat16]),
        (["avx512_f", "avx512_bf16", "amx_tile"], [torch.float32]),
    ],
)
def test_the_processors_instructions_decide_which_dtypes_have_tiles(instructions, dtypes, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(instructions, True))
    assert [dtype for dtype in (torch.float32, torch.bfloat16) if has_tiles(CPU, dtype)] == dtypes


@each_dtype
@pytest.mark.parametrize("view", VIEWS, ids=["plain", "window", "sinks"])
def test_attention_follows_the_definition_and_gathers_nothing(view, dtype, monkeypatch):
    if has_tiles(CPU, dtype):
        monkeypatch.delattr(Pages, "read_kv")
    check_attention(view, dtype)


@each_dtype
@pytest.mark.parametrize("width", [64, 6])
def test_the_small_operations_follow_their_definitions(width, dtype):
    check_small_operations(dtype, width)


@pytest.mark.parametrize(("dtype", "widens"), [(torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True)])
@pytest.mark.parametrize("outputs", [5, 64, 100, 144])
def test_a_linear_layer_gives_a_row_the_same_result_in_any_batch(outputs, dtype, widens, monkeypatch):
    if widens:
        capabilities = {**torch.cpu.get_capabilities(), "avx512_bf16": False}
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    layer, weight, bias = linear_of(outputs, 70, dtype)
    inputs = torch.randn(70, 140).to(dtype).T
    whole = layer(inputs)
    assert_rounded(whole, inputs.double() @ weight.double().T + bias)
    for count in range(len(inputs)):
        assert torch.equal(layer(inputs[None, :count]), whole[None, :count])


@pytest.mark.parametrize("weight", [torch.full((600, 8), 1 + 2**-10), torch.ones(8, 7), torch.ones(8, 8).half()])
def test_weights_that_are_no_pairs_of_bfloat16_are_left_to_torch(weight):
    assert not KernelLinear.fits(weight)


def test_a_nan_stays_one_when_it_is_rounded_to_bfloat16():
    _, weight, _ = linear_of(48, 2, torch.bfloat16)
    all_bits_set = torch.full((48,), -1, dtype=torch.int32).view(torch.float32)
    assert KernelLinear(weight, all_bits_set)(weight[:1]).isnan().all()


def test_tensors_that_a_kernel_would_misread_are_refused():
    table, scratch = torch.ones(2, 1, 16), Scratch(VIEWS[0], [(3, 4)], "cpu")
    scratch.query = scratch.query.bfloat16()
    for call, message in (
        (lambda: rows.rms_norm(torch.ones(2, 8), torch.ones(16), 0.5), "a norm of 16"),
        (lambda: rows.rotate(torch.ones(3, 2, 16), 1, table, table), "cannot rotate"),
        (lambda: scratch.attend(CpuPlan), "attention for 1 tokens"),
        (lambda: linear_of(48, 16, torch.float32)[0](torch.ones(2, 8)), "a layer of 16 inputs"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_several_threads_give_the_bits_of_one(threads, monkeypatch):
    if not (run_on_threads := support.run_on_threads):
        pytest.skip("torch's threads are not OpenMP's")
    teams, scratch = [], Scratch(VIEWS[0], MIXED_STEP, "cpu")
    monkeypatch.setattr(support, "run_on_threads", lambda *given: teams.append(given[2]) or run_on_threads(*given))
    threads(1)
    alone = scratch.attend(CpuPlan)
    assert not teams
    threads(3)
    assert torch.equal(scratch.attend(CpuPlan), alone)
    assert set(teams) == {3}


def test_without_openmp_several_threads_are_left_to_torch(threads, monkeypatch):
    monkeypatch.setattr(support, "run_on_threads", None)
    for count in (1, 2):
        threads(count)
        assert support.has_kernels(CPU, torch.float32) == (count == 1)


@each_dtype
@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86 code")
@pytest.mark.usefixtures("without_tiles")
def test_the_kernels_that_need_no_avx_512_run_without_it(dtype, monkeypatch):
    monkeypatch.setattr(compiler, "_host", lambda: ("haswell" if support.has_instructions("avx2") else "x86-64", ""))
    check_attention(VIEWS[2], dtype)
    check_small_operations(dtype, 64)


@pytest.mark.usefixtures("without_tiles")
def test_the_kernels_that_need_no_avx_512_compile_for_arm(monkeypatch):
    modules, write_module = [], compiler._module
    monkeypatch.setattr(compiler, "_module", lambda write: modules.append(write_module(write)) or modules[-1])
    check_attention(VIEWS[2], torch.bfloat16)
    check_small_operations(torch.bfloat16, 64)
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine()
    assert len(modules) == 4
    for module in modules:
        assembly = machine.emit_assembly(binding.parse_assembly(str(module)))
        assert "fmla" in assembly
        assert "\tbl\t" not in assembly  # No call to a library, which the worker might not have loaded.


def test_a_worker_compiles_all_its_kernels_at_start(model, monkeypatch):
    for name in ("compile_token_attention", "compile_tile_attention"):
        monkeypatch.setattr(plan, name, cache(getattr(plan, name).__wrapped__))
    core = load_engine(EngineConfig(model, device="cpu", dtype="float32", cache_tokens=256)).core
    assert set(core.runner.forward.planner.paths.values()) == {CpuPlan}
    monkeypatch.delattr(compiler, "_module")
    Reference(model, "cpu").assert_greedy(TEXT, Driver(core).run(TEXT, 4, logprobs=2), 4)


def test_a_worker_that_may_not_compile_warns_once_and_serves(model, monkeypatch, caplog):
    def forbid():
        raise PermissionError("cannot allocate executable memory")

    monkeypatch.setattr(binding, "check_jit_execution", forbid)
    monkeypatch.setattr(support, "_can_compile", cache(support._can_compile.__wrapped__))
    monkeypatch.delattr(compiler.Kernel, "__call__")
    core = load_engine(EngineConfig(model, device="cpu", dtype="float32", cache_tokens=256)).core
    assert set(core.runner.forward.planner.paths.values()) == {PortablePlan}
    Reference(model, "cpu").assert_greedy(TEXT, Driver(core).run(TEXT, 4, logprobs=2), 4)
    assert caplog.text.count("kernels cannot be compiled (cannot allocate executable memory)") == 1
