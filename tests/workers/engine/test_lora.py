"""Adapters against PEFT, on small generated checkpoints."""

import json
import random
import shutil

import pytest
import safetensors.torch
import torch

from tests.support.engines import Driver
from tests.support.models import HYBRIDS, write_adapter, write_checkpoint
from tests.workers.engine.reference import Reference
from warmroute_proto.errors import StartError
from warmroute_workers.config import EngineConfig
from warmroute_workers.loading import load_engine
from warmroute_workers.model_files.adapters import SETTINGS_FILE, WEIGHTS_FILE

PROMPT = random.Random(0).choices(range(2000), k=40)
TOKENS = 8
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
PATTERNS = {"rank_pattern": {"v_proj": 2, r"1\.mlp\..*": 6}, "alpha_pattern": {"q_proj": 3}, "use_rslora": True}
VARIANTS = {
    "llama": ({}, {}, {"target_modules": ["q_proj", "v_proj", "up_proj", "lm_head"], **PATTERNS}),
    "qwen3": ({"tie_word_embeddings": True}, {}, {"target_modules": ["k_proj", "lm_head"]}),
    "gpt2": ({}, {}, {"target_modules": ["c_attn"], "layers_to_transform": [1]}),
    "qwen3_moe": (EXPERTS, {"target_modules": ["q_proj", "o_proj"]}, {"target_modules": ["v_proj"]}),
    "gpt_oss": (HYBRIDS["gpt_oss"], {"target_modules": ["q_proj", "o_proj"]}, {"target_modules": ["v_proj"]}),
    "gemma3_text": (HYBRIDS["gemma3_text"], {}, {"target_modules": ["k_proj", "down_proj"]}),
    "qwen3_next": (
        HYBRIDS["qwen3_next"],
        {"target_modules": ["in_proj_qkvz", "out_proj", "q_proj"]},
        {"target_modules": ["in_proj_ba", "shared_expert_gate"]},
    ),
}


def driver_for(model, device, dtype="float32", **adapters):
    config = EngineConfig(model, device=device, dtype=dtype, cache_tokens=1024, adapters=tuple(adapters.items()))
    return Driver(load_engine(config).core)


@pytest.mark.parametrize("model_type", VARIANTS)
def test_output_equals_pefts_alone_and_in_a_batch_with_other_adapters(model_type, device, tmp_path):
    settings, first, second = VARIANTS[model_type]
    model = write_checkpoint(tmp_path / "base", model_type, **settings)
    adapters = {
        "a": write_adapter(tmp_path / "a", model, 1, strength=0.3, **first),
        "b": write_adapter(tmp_path / "b", model, 2, strength=0.3, **second),
    }
    references = {name: Reference(model, device, adapter=adapters.get(name)) for name in ("a", "b", "")}
    assert len({tuple(reference.greedy(PROMPT, TOKENS)) for reference in references.values()}) == 3

    driver = driver_for(model, device, **adapters)
    for name, reference in references.items():
        result = driver.run(PROMPT, TOKENS, adapter=name)
        assert (result.cached_tokens, result.token_ids) == (0, reference.greedy(PROMPT, TOKENS))

    batch = [("a", 20), ("", 40), ("b", 1), ("a", 39), ("b", 33)]
    results = [driver.submit(PROMPT, TOKENS, adapter=name, score_from=at, logprobs=2) for name, at in batch]
    driver.step()
    # A hybrid keeps no window or state at 16 tokens, where no prompt has ended or parted.
    assert [result.cached_tokens for result in results] == [0 if model_type in HYBRIDS else 16, 32, 0, 32, 32]
    driver.finish()
    for (name, _), result in zip(batch, results, strict=True):
        assert result.token_ids == references[name].greedy(PROMPT, TOKENS)
        references[name].assert_scores(result.prompt_scores + result.scores[0], PROMPT + result.token_ids, 2)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    return write_adapter(tmp_path_factory.mktemp("adapter"), model, strength=0.3, target_modules=["q_proj", "lm_head"])


def test_an_adapter_runs_on_a_model_in_16_bits(model, adapter, device):
    result = driver_for(model, device, "bfloat16", a=adapter).run(PROMPT, 0, adapter="a", score_from=1)
    ours = torch.tensor([score.logprob for score in result.prompt_scores])

    def error(reference):
        return (reference.logits(PROMPT).log_softmax(-1).cpu()[range(39), PROMPT[1:]] - ours).abs().mean()

    assert error(Reference(model, device, adapter=adapter)) < 0.2 * error(Reference(model, device))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_dora": True}, "use_dora=true"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, 'bias="all"'),
        ({"lora_bias": True}, "lora_bias"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"a_later_variant": {"on": 1}}, "a_later_variant"),
        ({"r": 5}, "has shape .* a rank of 5"),
        ({"r": "four"}, "malformed"),
        ({"rank_pattern": {"(": 2}}, "no regular expression"),
    ],
    ids=str,
)
def test_settings_that_we_cannot_honour_are_refused_by_name(settings, named, model, adapter, device, tmp_path):
    path = shutil.copytree(adapter, tmp_path / "a") / SETTINGS_FILE
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    with pytest.raises(StartError, match=f"adapter 'a': .*{named}"):
        driver_for(model, device, a=str(path.parent))


@pytest.mark.parametrize(
    ("key", "shape", "named"),
    [
        ("model.embed_tokens.lora_embedding_A", (4, 2000), "embeddings"),
        ("model.layers.9.mlp.up_proj.lora_A.weight", (4, 64), "layers.9.mlp.up_proj, which is no linear layer"),
        ("model.layers.0.mlp.up_proj.lora_A.weight", (4, 64), "up_proj.lora_B is missing"),
        ("lm_head.lora_B.weight", (2001, 4), r"lm_head.lora_B has shape \(2001, 4\)"),
        ("lm_head.base_layer.weight", (2000, 64), "lm_head.base_layer.weight is neither"),
    ],
)
def test_weights_that_do_not_fit_are_refused_by_name(key, shape, named, model, adapter, device, tmp_path):
    weights = safetensors.torch.load_file(f"{adapter}/{WEIGHTS_FILE}") | {f"base_model.model.{key}": torch.ones(shape)}
    safetensors.torch.save_file(weights, tmp_path / WEIGHTS_FILE)
    shutil.copy(f"{adapter}/{SETTINGS_FILE}", tmp_path)
    with pytest.raises(StartError, match=f"adapter 'a': .*{named}"):
        driver_for(model, device, a=str(tmp_path))


def test_damaged_weights_are_refused(model, adapter, device, tmp_path):
    shutil.copy(f"{adapter}/{SETTINGS_FILE}", tmp_path)
    (tmp_path / WEIGHTS_FILE).write_bytes(b"damaged")
    with pytest.raises(StartError, match=f"cannot read {WEIGHTS_FILE}"):
        driver_for(model, device, a=str(tmp_path))
