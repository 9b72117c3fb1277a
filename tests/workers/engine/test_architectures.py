"""Every supported kind of model, as a small generated checkpoint."""

import random
from pathlib import Path

import pytest
import safetensors.torch
import torch

from tests.support.engines import Driver, make_core
from tests.support.models import write_checkpoint, write_description
from tests.workers.engine.reference import Reference, load_runner
from warmroute_proto.errors import StartError
from warmroute_workers.config import EngineConfig
from warmroute_workers.engine import device as devices
from warmroute_workers.engine import runner as runner_module
from warmroute_workers.engine.decoders import FusedDecoder
from warmroute_workers.engine.model import SUPPORTED_MODEL_TYPES
from warmroute_workers.loading import load_engine

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
VARIANTS = {
    "llama": ("llama", {}),
    "llama saved in 16 bits": ("llama", {"saved_dtype": "bfloat16", "tie_word_embeddings": True}),
    "llama 3 with biases": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "hidden_act": "gelu",
            "saved_dtype": "float16",
            "rope_parameters": {**LLAMA_3_ROPE, "original_max_position_embeddings": 64},
        },
    ),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 32}),
    "mistral with a window": ("mistral", {"sliding_window": 21}),
    "qwen2": ("qwen2", {}),
    "qwen2 with a window in one layer": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1},
    ),
    "qwen2_moe": ("qwen2_moe", {**EXPERTS, "shared_expert_intermediate_size": 32}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3_moe": ("qwen3_moe", EXPERTS),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
}


def logits_of_mixed_traffic(folder, device, dtype, poison=False):
    """Run overlapping prompts through a small cache. Returns each context that was sampled from, with its logits."""
    config = EngineConfig(folder, device=device, dtype=dtype, block_tokens=8, cache_tokens=240)
    runner, seen = load_runner(config), []
    compute = runner.logits

    def record(chunks):
        logits = compute(chunks)
        contexts = [list(chunk.sequence.token_ids) for chunk in chunks if chunk.reaches_end]
        seen.extend(zip(contexts, logits.float(), strict=True))
        return logits

    runner.logits = record
    if poison:
        for layer in runner._cache.layers:
            layer.fill_(torch.nan)
    rng, driver = random.Random(0), Driver(make_core(runner, blocks=30, block_tokens=8, step_tokens=50))
    shared = rng.choices(range(2000), k=150)
    for shared_tokens, own_tokens in ((0, 1), (150, 10), (0, 30), (40, 1), (150, 3), (0, 9), (64, 0)):
        driver.submit(shared[:shared_tokens] + rng.choices(range(2000), k=own_tokens), 14)
        driver.step()
    driver.finish()
    assert driver.core.scheduler.preemptions > 0
    assert any(result.cached_tokens for result in driver.results)
    assert len(seen) == 7 * 14
    return seen


def worst_error(seen, reference):
    return max((logits - reference.logits(context)[-1]).abs().max().nan_to_num(1e9).item() for context, logits in seen)


def test_every_supported_type_has_a_variant():
    assert {model_type for model_type, _ in VARIANTS.values()} == set(SUPPORTED_MODEL_TYPES)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_equal_plain_transformers(variant, device, tmp_path):
    model_type, settings = VARIANTS[variant]
    folder = write_checkpoint(tmp_path, model_type, **settings)
    assert worst_error(logits_of_mixed_traffic(folder, device, "float32"), Reference(folder, device)) < 2e-4


@pytest.mark.parametrize("variant", ["llama", "mistral with a window", "qwen2 with a window in one layer", "qwen3"])
def test_the_stock_decoder_gives_the_same_logits(variant, device, tmp_path, monkeypatch):
    monkeypatch.setattr(FusedDecoder, "MODEL_TYPES", ())
    test_logits_equal_plain_transformers(variant, device, tmp_path)


@pytest.mark.parametrize("variant", ["llama", "mistral with a window"])
def test_small_gathers_and_tiles_give_the_same_logits(variant, device, tmp_path, monkeypatch):
    monkeypatch.setattr(runner_module, "_TILE_TOKENS", {"cpu": 7, "cuda": 7})
    monkeypatch.setattr(runner_module, "_GATHER_BYTES", {"cpu": 20_000, "cuda": 20_000})
    test_logits_equal_plain_transformers(variant, device, tmp_path)


def test_garbage_in_unwritten_slots_never_reaches_the_output(device, tmp_path):
    folder = write_checkpoint(tmp_path)
    assert (
        worst_error(logits_of_mixed_traffic(folder, device, "float32", poison=True), Reference(folder, device)) < 2e-4
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3", "gpt2"])
def test_16_bit_types_are_as_close_to_float32_as_in_plain_transformers(model_type, dtype, device, tmp_path):
    folder = write_checkpoint(tmp_path, model_type, saved_dtype=dtype)
    ours = logits_of_mixed_traffic(folder, device, dtype)[::3]
    exact, plain = Reference(folder, device), Reference(folder, device, dtype)
    theirs = [(context, plain.logits(context)[-1]) for context, _ in ours]
    assert worst_error(ours, exact) < 2 * worst_error(theirs, exact)


def test_the_default_cache_takes_what_memory_allows(device, tmp_path, monkeypatch):
    folder = write_checkpoint(tmp_path)
    if device == "cpu":
        monkeypatch.setattr(devices, "_free_host_bytes", lambda: 4 * 2**30)
    free = devices.free_bytes(torch.device(device))
    core = load_engine(EngineConfig(folder, device=device, dtype="float32", memory_share=0.5)).core
    token_bytes = 2 * 2 * 2 * 16 * 4
    assert 0.2 * free < core.cache_tokens * token_bytes < 0.5 * free
    assert Driver(core).run([5] * 40, 3).finish_reason == "length"


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "t5"}, "'t5' is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({}, "cannot load the model"),
    ],
)
def test_a_model_that_we_cannot_run_is_refused_by_name(config, named, device, tmp_path):
    folder = write_description(tmp_path, **config)
    (tmp_path / "model.safetensors").write_bytes(b"damaged")
    with pytest.raises(StartError, match=named):
        load_engine(EngineConfig(folder, device=device))


def test_missing_weights_are_not_made_up(device, tmp_path):
    path = Path(write_checkpoint(tmp_path)) / "model.safetensors"
    weights = {
        name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items() if "1.mlp" not in name
    }
    safetensors.torch.save_file(weights, path)
    with pytest.raises(StartError, match="lacks 3 weights"):
        load_engine(EngineConfig(str(tmp_path), device=device))


@pytest.mark.parametrize(
    ("settings", "named"),
    [({"cache_tokens": 10**12}, "GiB free"), ({"cache_tokens": 8}, "one block"), ({"device": "cuda:999"}, "cuda:999")],
)
def test_a_setting_that_cannot_work_is_named(settings, named, device, tmp_path):
    with pytest.raises(StartError, match=named):
        load_engine(EngineConfig(write_checkpoint(tmp_path), **{"device": device, **settings}))
