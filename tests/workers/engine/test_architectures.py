"""Every supported kind of model, as a small generated checkpoint."""

import json
import random
import shutil
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import torch
import transformers

from tests.support.engines import Driver
from tests.support.models import HYBRIDS, write_checkpoint, write_description, write_hybrid
from tests.workers.engine.reference import Reference, Rig
from warmroute_proto.errors import StartError
from warmroute_workers.config import EngineConfig
from warmroute_workers.engine import device as devices
from warmroute_workers.engine import portable_attention, states
from warmroute_workers.engine import runner as runner_module
from warmroute_workers.engine.decoders import FusedDecoder
from warmroute_workers.loading import load_engine
from warmroute_workers.model_files.architectures import SUPPORTED_MODEL_TYPES

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
VISION = {"hidden_size": 16, "intermediate_size": 16}
QWEN3_5 = {**HYBRIDS["qwen3_next"], "head_dim": 32}
QWEN3_5_VISION = {**VISION, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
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
    "qwen2_moe with a window": (
        "qwen2_moe",
        {**EXPERTS, "shared_expert_intermediate_size": 32, "use_sliding_window": True, "sliding_window": 21},
    ),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3_moe": ("qwen3_moe", EXPERTS),
    "qwen3_moe with a dense layer": ("qwen3_moe", {**EXPERTS, "mlp_only_layers": [1], "norm_topk_prob": True}),
    "qwen3_moe with gelu": ("qwen3_moe", {**EXPERTS, "hidden_act": "gelu"}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt_oss": ("gpt_oss", {}),
    "gemma3_text": ("gemma3_text", {}),
    "gemma3": ("gemma3", {**VISION, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}),
    "qwen3_next": ("qwen3_next", {}),
    "qwen3_5_text": ("qwen3_5_text", QWEN3_5),
    "qwen3_5": ("qwen3_5", QWEN3_5_VISION),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", QWEN3_5),
    "qwen3_5_moe": ("qwen3_5_moe", QWEN3_5_VISION),
}


def write_variant(folder, variant):
    model_type, settings = VARIANTS[variant]
    if model_type in ("gemma3", "qwen3_5", "qwen3_5_moe"):
        return write_multimodal(folder, model_type, **settings)
    return (write_hybrid if model_type in HYBRIDS else write_checkpoint)(folder, model_type, **settings)


def write_multimodal(folder, model_type, **vision):
    """The text variant with a vision tower, laid out as such models are published."""
    text = transformers.AutoModelForCausalLM.from_pretrained(write_variant(folder / "text", f"{model_type}_text"))
    config = transformers.AutoConfig.for_model(model_type, text_config=text.config.to_dict(), vision_config=vision)
    config.tie_word_embeddings = False
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model, model.lm_head = text.model, text.lm_head
    model.save_pretrained(folder)
    shutil.copy(folder / "text" / "tokenizer.json", folder)
    return str(folder)


def logits_of_mixed_traffic(folder, device, dtype):
    """Run overlapping prompts through a small cache. Returns each context that was sampled from, with its logits."""
    rig, seen = Rig(EngineConfig(folder, device=device, dtype=dtype, block_tokens=8, cache_tokens=240)), []
    plan_draw = rig.runner._picker.plan_draw

    def plan_recording(sequences, pending, host, unseen_tokens=0):
        draw = plan_draw(sequences, pending, host, unseen_tokens)
        lengths = [len(sequence.token_ids) + unseen_tokens for sequence in sequences]
        return lambda logits: seen.extend(zip(sequences, lengths, logits.float(), strict=True)) or draw(logits)

    rig.runner._picker.plan_draw = plan_recording
    rng, driver = random.Random(0), rig.driver(step_tokens=50)
    shared = rng.choices(range(2000), k=150)
    for shared_tokens, own_tokens in ((0, 1), (150, 10), (0, 30), (40, 1), (150, 3), (0, 9), (64, 0)):
        driver.submit(shared[:shared_tokens] + rng.choices(range(2000), k=own_tokens), 14)
        driver.step()
    driver.finish()
    assert driver.core.scheduler.preemptions > 0 or not rig.layout.is_plain
    assert [driver.run(shared[:45]).cached_tokens for _ in range(2)][-1] == 40
    assert len(seen) == 7 * 14 + 2
    return [(sequence.token_ids[:length], logits) for sequence, length, logits in seen]


def worst_error(seen, reference):
    exact, worst = {}, 0.0
    for context, logits in sorted(seen, key=lambda pair: -len(pair[0])):
        whole = next((whole for whole in exact if whole[: len(context)] == tuple(context)), tuple(context))
        if whole not in exact:
            exact[whole] = reference.logits(whole)
        worst = max(worst, (logits - exact[whole][len(context) - 1]).abs().max().nan_to_num(1e9).item())
    return worst


def test_every_supported_type_has_a_variant():
    assert {model_type for model_type, _ in VARIANTS.values()} == set(SUPPORTED_MODEL_TYPES)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_equal_plain_transformers(variant, device, tmp_path):
    folder = write_variant(tmp_path, variant)
    assert worst_error(logits_of_mixed_traffic(folder, device, "float32"), Reference(folder, device)) < 2e-4


@pytest.mark.parametrize("variant", ["llama", "mistral with a window", "qwen2 with a window in one layer", "qwen3"])
def test_the_stock_decoder_gives_the_same_logits(variant, device, tmp_path, monkeypatch):
    monkeypatch.setattr(FusedDecoder, "MODEL_TYPES", ())
    test_logits_equal_plain_transformers(variant, device, tmp_path)


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize("variant", ["llama", "mistral with a window", "qwen3", "gpt_oss", "qwen3_next"])
def test_small_gathers_and_tiles_give_the_same_logits(variant, device, tmp_path, monkeypatch):
    monkeypatch.setattr(portable_attention, "_TILE_TOKENS", {"cpu": 7, "cuda": 7})
    monkeypatch.setattr(states, "_PIECE_TOKENS", 11)
    monkeypatch.setattr(states, "_WAVE_GATHERS", 1)
    monkeypatch.setattr(runner_module, "_GATHER_BYTES", {"cpu": 6000, "cuda": 6000})
    test_logits_equal_plain_transformers(variant, device, tmp_path)


def test_gpt_oss_is_unpacked_from_mxfp4(device, tmp_path):
    plain = Path(write_hybrid(tmp_path / "plain", "gpt_oss"))
    packed = Path(shutil.copytree(plain, tmp_path / "packed"))
    weights = {
        name: tensor.clone() for name, tensor in safetensors.torch.load_file(plain / "model.safetensors").items()
    }
    packed_weights, magnitudes = dict(weights), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in weights if name.endswith("_proj")]:
        experts, inputs, outputs = packed_weights.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(-6, -3, codes.shape[:3])
        weights[name] = (magnitudes[codes % 8] * (1 - codes // 8 * 2) * 2.0 ** exponents[..., None]).flatten(2).mT
        packed_weights[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
        packed_weights[f"{name}_scales"] = (exponents + 127).byte()
    safetensors.torch.save_file({name: t.contiguous() for name, t in weights.items()}, plain / "model.safetensors")
    safetensors.torch.save_file(packed_weights, packed / "model.safetensors")
    config = json.loads((plain / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (packed / "config.json").write_text(json.dumps(config))
    assert len(packed_weights) == len(weights) + 4
    assert worst_error(logits_of_mixed_traffic(str(packed), device, "float32"), Reference(plain, device)) < 2e-4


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
        monkeypatch.setattr(devices, "free_memory_bytes", lambda: 4 * 2**30)
    # A worker's share is of the whole GPU, since others may be loading beside it.
    free = devices.free_bytes(torch.device(device)) if device == "cpu" else torch.cuda.mem_get_info()[1]
    core = load_engine(EngineConfig(folder, device=device, dtype="float32", memory_share=0.5)).core
    token_bytes = 2 * 2 * 2 * 16 * 4
    assert 0.2 * free < core.cache_tokens * token_bytes < 0.5 * free
    assert Driver(core).run([5] * 40, 3).finish_reason == "length"


def test_a_cache_of_a_given_size_takes_no_more_memory_as_it_fills(tmp_path):
    config = EngineConfig(write_checkpoint(tmp_path), device="cpu", dtype="float32", cache_tokens=2**17)
    memory = load_engine(config).core.runner._pages.memory
    resident_bytes = psutil.Process().memory_info().rss
    memory.fill_(1)
    assert psutil.Process().memory_info().rss - resident_bytes < memory.nbytes / 4


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "t5"}, "'t5' is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"model_type": "gemma3_text", "rope_parameters": {"full_attention": {"rope_type": "longrope"}}}, "longrope"),
        ({"model_type": "gemma3", "text_config": {"attn_logit_softcapping": 50.0}}, "attn_logit_softcapping=50.0"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "final_logit_softcapping=30.0"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention=true"),
        ({"is_causal": False}, "is_causal=false"),
        ({"model_type": "gemma3", "text_config": {"model_type": "gemma2"}}, "'gemma2' is not supported"),
        ({"model_type": "gemma3_text", "quantization_config": {"quant_method": "mxfp4"}}, "quantized"),
        ({}, "cannot load the model"),
    ],
)
def test_a_model_that_we_cannot_run_is_refused_by_name(config, named, device, tmp_path):
    folder = write_description(tmp_path, **config)
    (tmp_path / "model.safetensors").write_bytes(b"damaged")
    with pytest.raises(StartError, match=named):
        load_engine(EngineConfig(folder, device=device))


def test_loading_asks_the_hub_for_no_kernels(device, tmp_path, monkeypatch):
    folder = write_checkpoint(tmp_path)
    asked = []
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda model, **_: asked.append(model))
    load_engine(EngineConfig(folder, device=device, cache_tokens=64))
    assert not asked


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
