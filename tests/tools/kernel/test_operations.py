"""How much a step asks of a GPU, counted on fake tensors at the sizes of published models."""

import json

import pytest
import safetensors.torch
import torch

from tests.support.engines import Driver
from tests.tools.kernel.fake_gpu import GPU, FakeGpu
from warmroute_workers.engine import device as devices

SAMPLED = {"temperature": 0.7, "top_p": 0.9, "top_k": 20}
OPTIONS = [{}, SAMPLED, {"logprobs": 2}, {"logit_bias": ((7, 1.0),)}]


@pytest.fixture
def gpu(monkeypatch):
    with FakeGpu(monkeypatch) as gpu:
        yield gpu


def count_step(gpu, driver):
    gpu.counts.clear()
    driver.step()
    assert not any(result.error for result in driver.results)
    return gpu.counts


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ("llama-3.1-8b", OPTIONS),
        ("llama-3.1-8b", [*OPTIONS, {"repetition_penalty": 1.1}, {"grammar": "start: /a+/"}]),
        ("gpt-oss-20b", OPTIONS),
        ("gemma-3-4b", OPTIONS),
        ("qwen3.5-9b", OPTIONS),
    ],
)
def test_a_decode_step_makes_one_copy_up_and_one_down_and_waits_only_for_that(shape, options, gpu, tmp_path):
    driver = Driver(gpu.load(tmp_path, shape, cache_tokens=2**21, num_hidden_layers=6))
    for number in range(256):
        driver.submit([number + 2] * 6, 40, **options[number % len(options)])
    for _ in range(2):
        driver.step()
    for _ in range(12):  # Past the end of a block.
        counts = count_step(gpu, driver)
        assert (counts["copies up"], counts["copies down"], counts["waits"]) == (1, 1, 1)
    assert len(driver.results[-1].token_ids) > 10


def test_rows_of_adapters_go_up_in_that_copy_too(gpu, tmp_path):
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2}))
    layer = "base_model.model.model.layers.0.self_attn.q_proj"
    factors = {f"{layer}.lora_A.weight": torch.ones(2, 4096), f"{layer}.lora_B.weight": torch.ones(4096, 2)}
    safetensors.torch.save_file(factors, adapter / "adapter_model.safetensors")
    driver = Driver(gpu.load(tmp_path, "llama-3.1-8b", adapters=(("a", str(adapter)),), num_hidden_layers=1))
    for name in ("a", "", "a"):
        driver.submit([5] * 6, 9, adapter=name)
    for _ in range(2):
        driver.step()
    counts = count_step(gpu, driver)
    assert (counts["copies up"], counts["copies down"], counts["waits"]) == (1, 1, 1)


def test_a_step_of_48_layers_of_experts_makes_at_most_1200_operations(gpu, tmp_path):
    driver = Driver(gpu.load(tmp_path, "qwen3-30b-a3b"))
    for number in range(8):
        driver.submit([number + 2] * 200, 10, **SAMPLED)
    prefill, _, decode = [count_step(gpu, driver)["operations"] for _ in range(3)]
    assert 48 * 10 < decode <= 1200
    assert 48 * 10 < prefill <= 1200


def test_a_recurrent_prefill_of_2000_tokens_makes_at_most_5000_operations(gpu, tmp_path):
    driver = Driver(gpu.load(tmp_path, "qwen3.5-9b", num_hidden_layers=64))
    result = driver.submit([5] * 2000, 1)
    assert 64 * 10 < count_step(gpu, driver)["operations"] <= 5000
    assert result.ended


def test_no_memory_is_set_aside_for_masks_that_the_kernels_never_use(gpu, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(devices, "default_cache_bytes", lambda _, __, step_bytes: asked.append(step_bytes) or 2**32)
    gpu.load(tmp_path, "qwen3.5-9b", cache_tokens=None, num_hidden_layers=4)
    assert asked[0] < 2 * 2**30


def test_weights_are_loaded_straight_to_the_device(gpu, tmp_path):
    gpu.load(tmp_path, "qwen3-30b-a3b", num_hidden_layers=2)
    assert gpu.loading["device_map"] == GPU
