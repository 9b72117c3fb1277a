"""Whole models through the kernels, as if replayed from graphs, and a step ahead.

Each padded step runs with the tensors that were planned for the first step of its size, as a graph would.
"""

import random
from dataclasses import replace

import pytest

from tests.support.engines import Driver
from tests.support.models import write_adapter
from tests.workers.engine.reference import Reference, Rig
from tests.workers.engine.test_architectures import write_variant
from warmroute_workers.config import NGRAM, EngineConfig
from warmroute_workers.engine.decoders import FusedDecoder, StockDecoder
from warmroute_workers.engine.gpu import attention_check, forward
from warmroute_workers.engine.run_ahead import RunAhead
from warmroute_workers.loading import load_engine

TEXT = random.Random(0).choices(range(2, 2000), k=200)


@pytest.fixture(autouse=True)
def replays(device, monkeypatch):
    """For each step, its padding or None."""
    monkeypatch.setattr(forward, "_DECODE_SIZES", (4,))
    monkeypatch.setattr(forward, "_MIXED_SIZES", (12,))
    if device == "cpu":
        monkeypatch.setattr(attention_check, "_largest_difference", lambda *_: 0)  # It has its own tests, and is slow.
    sizes, first_inputs = [], {}

    def replaying(run):
        def replay(decoder, token_ids, positions, step, states):
            sizes.append(next((plan._batch.padding for plan in step._plans.values()), None))
            inputs = (token_ids, positions, step, states)
            return run(decoder, *(first_inputs.setdefault(sizes[-1], inputs) if sizes[-1] else inputs))

        return replay

    for decoder in (FusedDecoder, StockDecoder):
        monkeypatch.setattr(decoder, "__call__", replaying(decoder.__call__))
    return sizes


def config_for(variant, device, folder, **settings):
    sizes = {"block_tokens": 8, "cache_tokens": 160, **settings}
    return EngineConfig(write_variant(folder, variant), device=device, dtype="float32", **sizes)


@pytest.mark.parametrize("variant", ["llama", "qwen3_moe", "gemma3_text", "gpt_oss", "qwen3_next", "qwen3_5_text"])
def test_a_model_answers_cold_and_warm_as_in_transformers(variant, device, tmp_path, replays, caplog):
    rig = Rig(config_for(variant, device, tmp_path))
    assert not caplog.records
    driver, prompts = rig.driver(step_tokens=20), [TEXT[:3], TEXT[:22], [*TEXT[:17], 7]]
    replays.clear()
    results = [driver.submit(prompt, 4, logprobs=2) for prompt in prompts]
    driver.finish()
    prompts.append(prompts[1] + results[1].token_ids)
    results.append(driver.run(prompts[-1], 2, logprobs=2))
    assert [result.cached_tokens for result in results] == [0, 0, 16, 24]
    assert {size.is_decode for size in replays if size} == {False, True}
    reference = Reference(rig.config.model, device)
    for prompt, result in zip(prompts, results, strict=True):
        reference.assert_greedy(prompt, result, len(result.token_ids))


@pytest.mark.parametrize("variant", ["llama", "qwen3_next"])
def test_drafts_are_accepted_and_rejected_as_in_transformers(variant, device, tmp_path):
    rig = Rig(config_for(variant, device, tmp_path, draft=NGRAM, hash_unit_tokens=2))
    driver, prompt = rig.driver(), [70, 70, 71, 70, 71, 71, 70, 70, 70, 71]
    result = driver.run(prompt, 12, logit_bias=((70, 50.0), (71, 50.0)), temperature=2.0, logprobs=2)
    assert any(len(output) > 1 for _, output in rig.verified)
    assert any(len(output) <= drafts for drafts, output in rig.verified)
    turn = prompt + result.token_ids
    following = driver.run(turn, 1, logprobs=2)
    assert following.cached_tokens >= 16
    reference = Reference(rig.config.model, device)
    reference.assert_scores(result.scores[0] + following.scores[0], turn + following.token_ids, 2)


def test_running_ahead_changes_no_token(device, tmp_path, monkeypatch):
    rig, starts, start = Rig(config_for("llama", device, tmp_path)), [], RunAhead._start
    monkeypatch.setattr(RunAhead, "_start", lambda *given: starts.append(given[2] is not None) or start(*given))

    def serve(stop_token_ids=()):
        driver = rig.driver()
        # The first two fill equal blocks side by side, so one of them is moved to the other's.
        results = [driver.submit(TEXT[:6], 12, logprobs=1), driver.submit(TEXT[:6], 14)]
        results.append(driver.submit(TEXT[9:12], 9, temperature=1.0, top_p=0.9, seed=3, stop_token_ids=stop_token_ids))
        for _ in range(5):
            driver.step()
        results.append(driver.submit(TEXT[20:25], 7, temperature=0.7, logit_bias=((70, 3.0),)))
        driver.finish()
        return [result.token_ids for result in results], [score.logprob for score in results[0].scores[0]]

    limits = rig.runner.limits
    rig.runner.limits = replace(limits, runs_ahead=False)
    tokens, logprobs = serve()
    assert not starts
    rig.runner.limits = limits
    tokens[2] = tokens[2][:4]
    assert serve(stop_token_ids=(tokens[2][-1],)) == (tokens, pytest.approx(logprobs, abs=1e-4))
    assert sum(starts) >= 9


def test_an_adapter_runs_beside_the_base_model_and_unpadded(device, tmp_path, replays):
    config = config_for("llama", device, tmp_path / "base")
    adapter = write_adapter(tmp_path / "a", config.model, strength=0.3, target_modules=["q_proj", "lm_head"])
    driver = Driver(load_engine(replace(config, adapters=(("a", adapter),))).core)
    replays.clear()
    lengths = {"": 6, "a": 3}
    results = {name: driver.submit(TEXT[:5], tokens, adapter=name, logprobs=2) for name, tokens in lengths.items()}
    driver.finish()
    assert [size is None for size in replays] == [True] * 3 + [False] * 3
    for name, result in results.items():
        Reference(config.model, device, adapter=name and adapter).assert_greedy(TEXT[:5], result, lengths[name])
