"""EAGLE heads in each published layout, against a forward pass that has no cache."""

import random
from fractions import Fraction
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from tests.support.models import HYBRIDS, write_checkpoint, write_hybrid
from tests.workers.engine.heads import PlainHead
from tests.workers.engine.reference import Reference, Rig
from warmroute_proto.errors import StartError
from warmroute_workers.config import EngineConfig
from warmroute_workers.loading import load_engine

TEXT = random.Random(0).choices(range(2, 2000), k=200)
TAPS = "eagle_aux_hidden_state_layer_ids"
SETTINGS = {"llama": {"num_hidden_layers": 8}, "mistral": {"sliding_window": 12}}
MIDLAYER = {"renames": [("layers.0.", "midlayer.")]}
REDUCED = {"draft_vocab_size": 300, "extras": ("lm_head",)}
USUAL_TAPS = (2, 4, 5)

# The head, what its config adds, and how its files are laid out.
LAYOUTS = {
    "EAGLE": ({"extras": ("embed_tokens",)}, {}, {"pickled": True}),
    "EAGLE with biases and two layers": ({"extras": ("bias",), "layers": 2, "kv_heads": 4}, {}, {}),
    "EAGLE converted for vLLM": (
        {"extras": ("embed_tokens", "lm_head")},
        {"model_type": "eagle"},
        {"nested_in": "model", "renames": [("layers.", "model.layers."), ("embed_tokens.", "model.embed_tokens.")]},
    ),
    "EAGLE from speculators": (
        {},
        {"speculators_model_type": "eagle"},
        {"nested_in": "transformer_layer_config", "renames": [("layers.0.", "transformer."), ("fc.", "fusion_fc.")]},
    ),
    "EAGLE-3": ({"taps": USUAL_TAPS, **REDUCED}, {}, {**MIDLAYER, "pickled": True}),
    "EAGLE-3 that names layers by their output": (
        {"taps": (1, 4, 8), "rope_factor": 4.0},
        {"eagle_config": {TAPS: [0, 3, 7]}, "rope_scaling": {"type": "linear", "factor": 4.0}},
        MIDLAYER,
    ),
    "EAGLE-3 from speculators": (
        {"taps": (1, 3), "draft_vocab_size": 300, "extras": ("lm_head", "qk_norm"), "norm_before_residual": True},
        {"speculators_model_type": "eagle3", TAPS: [1, 3], "target_hidden_size": None},
        {"nested_in": "transformer_layer_config"},
    ),
    "EAGLE-3 of another size": (
        {"taps": USUAL_TAPS, "size": 40, "extras": ("embed_tokens", "lm_head", "input_norm"), "layers": 2},
        {"target_hidden_size": 64, "norm_before_fc": True},
        {},
    ),
    "EAGLE-3 on the last hidden state": ({"taps": ()}, {"eagle_config": {"use_aux_hidden_state": False}}, {}),
    "EAGLE-3.1 with a window": (
        {"taps": USUAL_TAPS, "extras": ("fc_norm",), "norm_output": True, "window": 9},
        {"fc_norm": True, "norm_output": True, "layer_types": ["sliding_attention"], "sliding_window": 9},
        MIDLAYER,
    ),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @cache
    def model(kind):
        write = write_hybrid if kind in HYBRIDS else write_checkpoint
        folder = write(tmp_path_factory.mktemp(kind), kind, **SETTINGS.get(kind, {}))
        return folder, Reference(folder, "cpu").model

    return model


def watch(folder, head_folder, device, mode="lookahead"):
    """A driver, and a list that gets the tokens, the guesses so far and the logits of each guess."""
    sizes = {"block_tokens": 8, "hash_unit_tokens": 2, "cache_tokens": 400}
    rig = Rig(EngineConfig(folder, device=device, dtype="float32", draft=head_folder, draft_cache=mode, **sizes))
    picker, seen = rig.runner._drafter._picker, []

    def record(logits, sequences, pending):
        for row, sequence, tokens in zip(logits.cpu(), sequences, pending, strict=True):
            guesses = list(sequence.draft_ids)
            seen.append((sequence.token_ids + tokens[: len(tokens) - len(guesses)], guesses, row))
        return logits

    def plan_pick(sequences, pending):
        pick = picker.plan_pick(sequences, pending)
        return lambda logits: pick(record(logits, sequences, pending))

    rig.runner._drafter._picker = SimpleNamespace(plan_pick=plan_pick)
    return rig.driver(step_tokens=19), seen


def assert_logits(seen, head, model):
    assert {len(guesses) for _, guesses, _ in seen} == {0, 1, 2}
    for token_ids, guesses, logits in seen:
        torch.testing.assert_close(logits, head.logits(model, token_ids, guesses), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_logits_of_a_plain_forward_pass(layout, models, device, tmp_path):
    (folder, model), (settings, config, files) = models("llama"), LAYOUTS[layout]
    head = PlainHead(**settings)
    driver, seen = watch(folder, head.write(tmp_path, config, **files), device)
    driver.run(TEXT[:25], 5)
    assert_logits(seen[:6], head, model)


@pytest.mark.parametrize("mode", ["lookahead", "drop"])
@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("llama", {}),
        ("mistral", {"kv_heads": 1}),
        ("gpt_oss", {"kv_heads": 4, "head_dim": 20}),
        ("gemma3_text", {"kv_heads": 4, "head_dim": 8}),
        ("qwen3_next", {}),
    ],
    ids=str,
)
def test_logits_stay_right_after_a_hit_whose_continuation_differs(kind, shape, mode, models, device, tmp_path):
    (folder, model), head = models(kind), PlainHead(taps=(0, 1, 2), **REDUCED, **shape)
    driver, seen = watch(folder, head.write(tmp_path, {TAPS: [0, 1, 2]}), device, mode)
    # They part right at the end of a block, where the head's last KV would know of the wrong next token.
    first, second, third = (TEXT[:24] + TEXT[start : start + 11] for start in (50, 100, 150))
    driver.run(first, 1)
    driver.run(second, 0)
    results = [driver.submit(prompt, 4) for prompt in (third, first)]
    driver.finish()
    assert 16 <= results[0].cached_tokens < 24 <= results[1].cached_tokens
    # The second step counts too, since by then a block that ran again has been merged with its cached twin.
    assert_logits([guess for guess in seen if len(guess[0]) <= len(first) + 2], head, model)


@pytest.mark.parametrize("mode", ["lookahead", "drop"])
def test_logits_stay_right_after_accepted_drafts(mode, models, device, tmp_path):
    (folder, model), head = models("qwen3_next"), PlainHead()
    driver, seen = watch(folder, head.write(tmp_path), device, mode)
    answer = driver.run(TEXT[:13], 20, logit_bias=((70, 50.0), (71, 50.0))).token_ids
    steps = sum(not guesses for _, guesses, _ in seen)
    assert 6 < steps < 18
    assert driver.run(TEXT[:13] + answer + TEXT[:2], 4).cached_tokens >= 24
    assert_logits(seen[::2], head, model)


@pytest.mark.parametrize(
    ("config", "tensors", "named"),
    [
        ({"hidden_size": 128}, {}, "hidden size of 128, but the model's is 64"),
        ({"target_hidden_size": 96}, {}, "hidden size of 96, but the model's is 64"),
        ({"hidden_size": 32, "target_hidden_size": 64}, {}, "hidden size is 32, but .* a model of 64"),
        ({"vocab_size": 32000}, {}, "vocabulary size of 32000, but the model's is 2000"),
        ({TAPS: [2, 16, 29]}, {}, r"\[2, 16, 29\], which are not 3 of the model's 8 layers"),
        ({TAPS: [2, 3]}, {}, r"fc.weight has shape \(64, 192\), but .* need \(64, 128\)"),
        ({TAPS: "all"}, {}, "must be a list of integers"),
        ({}, {"d2t": torch.full((300,), 1800)}, "token 2099, but the model's vocabulary has 2000"),
        ({}, {"d2t": None}, "lacks d2t"),
        ({}, {"layers.0.mlp.router.weight": torch.ones(2)}, "has layers.0.mlp.router.weight"),
        ({}, {"fc.weight": None, "layers.0.hidden_norm.weight": None}, "no EAGLE or EAGLE-3 head"),
        ({}, {"note": Fraction(1, 2)}, "pytorch_model.bin is damaged, or holds more than tensors"),
        ({}, {"note": 3}, "holds more than tensors"),
        ({"speculators_model_type": "dflash"}, {}, "'dflash' is not supported"),
        ({"model_type": "deepseek_v3"}, {}, '"deepseek_v3" is not supported'),
        ({"rope_scaling": {"type": "dynamic"}}, {}, '"dynamic" is not supported'),
        ({"rope_scaling": {"type": "llama3"}}, {}, "rope settings are malformed"),
        ({"num_attention_heads": "many"}, {}, "malformed"),
        ({"num_key_value_heads": 3}, {}, "4 heads on 3 KV heads"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_head_that_does_not_fit_is_refused_by_name(config, tensors, named, models, device, tmp_path):
    head = PlainHead(taps=USUAL_TAPS, **REDUCED)
    head.tensors = {name: tensor for name, tensor in (head.tensors | tensors).items() if tensor is not None}
    config = EngineConfig(models("llama")[0], device=device, draft=head.write(tmp_path, config, pickled=True))
    with pytest.raises(StartError, match=f"draft head .*{named}"):
        load_engine(config)


@pytest.mark.parametrize(
    ("weights", "named"), [(None, "has no weights"), (b"damaged", "cannot read model.safetensors")]
)
def test_a_head_without_usable_weights_is_refused(weights, named, models, device, tmp_path):
    folder = PlainHead().write(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    if weights:
        (tmp_path / "model.safetensors").write_bytes(weights)
    with pytest.raises(StartError, match=named):
        load_engine(EngineConfig(models("llama")[0], device=device, draft=folder))
