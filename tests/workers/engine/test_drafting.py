"""Drafts change how many steps an output takes, and nothing else."""

import math
import random
from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import product

import pytest

from scripts.train_draft_head import train_head
from tests.support.engines import Driver
from tests.support.models import HYBRIDS, write_adapter, write_checkpoint, write_hybrid
from tests.workers.engine.reference import Reference, Rig
from warmroute_workers.config import NGRAM, EngineConfig
from warmroute_workers.engine import picker
from warmroute_workers.loading import load_engine

TEXT = random.Random(0).choices(range(2, 2000), k=400)
FIRST, SECOND, THIRD = (TEXT[:29] + TEXT[start : start + 14] for start in (100, 200, 300))
LEARNT_TOKENS, TOKENS = 12, 18
KINDS = {"llama": "eagle", "gpt_oss": "eagle3", "qwen3_next": "eagle3"}
FEW_TOKENS = ((70, 50.0), (71, 50.0))
"""Keeps a model to two tokens, so that its text repeats and any drafter is right some of the time."""


class Trial:
    def __init__(self, plain, reference, head, mode):
        self.plain, self.reference = plain, reference
        self.sampling = {"logit_bias": FEW_TOKENS} if mode == NGRAM else {}
        drafting = {"draft": NGRAM} if mode == NGRAM else {"draft": head, "draft_cache": mode}
        self.rig = Rig(replace(plain.config, **drafting))

    def run(self, driver, *prompts, tokens=TOKENS, **sampling):
        """All at once, checking their tokens and logprobs."""
        settings = self.sampling | sampling
        results = [driver.submit(prompt, tokens, logprobs=2, **settings) for prompt in prompts]
        driver.finish()
        expected = undrafted(self.plain, tuple(map(tuple, prompts)), tokens, **settings)
        for prompt, result, token_ids in zip(prompts, results, expected, strict=True):
            assert (result.error, result.token_ids) == (None, token_ids)
            self.reference.assert_scores(result.scores[0], prompt + result.token_ids, 2)
        return results

    def assert_some_accepted_and_some_rejected(self):
        assert any(len(output) > 1 for _, output in self.rig.verified)
        assert any(len(output) <= drafts for drafts, output in self.rig.verified)


@cache
def undrafted(plain, prompts, tokens, **sampling):
    driver = plain.driver()
    results = [driver.submit(prompt, tokens, **sampling) for prompt in prompts]
    driver.finish()
    return [result.token_ids for result in results]


@pytest.fixture(scope="module")
def trials(device, tmp_path_factory):
    @cache
    def prepare(kind):
        folder = tmp_path_factory.mktemp(kind)
        model = (write_hybrid if kind in HYBRIDS else write_checkpoint)(folder / "model", kind)
        lessons = {"prompts": [FIRST, THIRD], "answer_tokens": LEARNT_TOKENS, "steps": 30}
        head = train_head(model, folder / "head", kind=KINDS[kind], **lessons)
        sizes = {"block_tokens": 8, "hash_unit_tokens": 2, "cache_tokens": 800}
        return Rig(EngineConfig(model, device=device, dtype="float32", **sizes)), Reference(model, device), head

    return cache(lambda kind, mode: Trial(*prepare(kind), mode))


@pytest.fixture(params=list(product(KINDS, ["lookahead", "drop", NGRAM])), ids="-".join)
def trial(request, trials):
    return trials(*request.param)


def test_cold_warm_where_prompts_part_and_in_the_next_turn(trial):
    driver = trial.rig.driver()
    (cold,) = trial.run(driver, FIRST)
    trial.assert_some_accepted_and_some_rejected()
    verified, trial.rig.verified = trial.rig.verified, []
    assert trial.run(driver, FIRST)[0].cached_tokens >= 32
    assert trial.rig.verified == verified

    driver.run(SECOND)
    assert 16 <= trial.run(driver, THIRD)[0].cached_tokens <= 29
    # This reads what was cached while drafts were being accepted and rejected.
    assert trial.run(driver, FIRST + cold.token_ids + TEXT[:3], tokens=3)[0].cached_tokens > len(FIRST)


def test_a_mixed_batch_in_small_steps_and_a_small_cache(trial):
    driver = trial.rig.driver(cache_tokens=64, step_tokens=19)
    trial.run(driver, TEXT[5:6], TEXT[50:59], TEXT[70:85], FIRST)
    trial.assert_some_accepted_and_some_rejected()
    assert driver.core.scheduler.preemptions


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", ["lookahead", "drop"])
def test_an_output_may_end_inside_an_accepted_run(trials, kind, mode):
    trial = trials(kind, mode)
    (whole,) = undrafted(trial.plain, (tuple(FIRST),), TOKENS)
    driver = trial.rig.driver()
    assert driver.run(FIRST, 8).token_ids == whole[:8]
    assert [output for _, output in trial.rig.verified] == [whole[1:5], whole[5:8]]

    driver = trial.rig.driver()
    (stopped,) = trial.run(driver, FIRST, stop_token_ids=(whole[6],))
    assert (stopped.token_ids, trial.rig.verified[-1][1]) == (whole[:7], whole[5:9])
    assert trial.run(driver, FIRST + whole[:7] + TEXT[:3], tokens=3)[0].cached_tokens >= 40


@pytest.mark.parametrize("all_at_once", [False, True])
@pytest.mark.parametrize("mode", ["lookahead", NGRAM])
def test_seeded_output_with_penalties_is_the_same(trials, mode, all_at_once, monkeypatch):
    monkeypatch.setattr(picker, "_ALL_AT_ONCE_DEVICES", ("cpu", "cuda") if all_at_once else ())
    trial = trials("llama", mode)
    known = undrafted(trial.plain, (tuple(FIRST),), TOKENS)[0][:3]
    penalties = {"frequency_penalty": 0.8, "presence_penalty": 0.3, "repetition_penalty": 1.02}
    sampling = {"temperature": 2.0, "seed": 7, "logit_bias": tuple((token, 90.0) for token in known), **penalties}
    trial.run(trial.rig.driver(), FIRST, SECOND, tokens=40, **sampling)
    trial.assert_some_accepted_and_some_rejected()


def test_many_drafts_at_once(trials):
    config = replace(trials("qwen3_next", NGRAM).rig.config, draft_tokens=70)
    rig, bias = Rig(config), ((70, 50.0),)
    result = rig.driver().run(FIRST, 90, logit_bias=bias, logprobs=2)
    assert max(len(output) for _, output in rig.verified) == 71
    trials("qwen3_next", NGRAM).reference.assert_scores(result.scores[0], FIRST + [70] * 90, 2)


def test_sampled_output_keeps_the_models_distribution(trials):
    trial, draws, prompt = trials("llama", "lookahead"), 480, TEXT[:6]
    allowed = [token for token, _ in FEW_TOKENS]
    driver = trial.rig.driver()
    results = [driver.submit(prompt, 4, temperature=1.5, seed=seed, logit_bias=FEW_TOKENS) for seed in range(draws)]
    driver.finish()
    trial.assert_some_accepted_and_some_rejected()

    counts, chi_square = Counter(tuple(result.token_ids) for result in results), 0
    for output in product(allowed, repeat=4):
        shares = (trial.reference.logits([*prompt, *output])[len(prompt) - 1 : -1, allowed] / 1.5).softmax(dim=-1)
        expected = draws * math.prod(
            row[allowed.index(token)] for row, token in zip(shares.tolist(), output, strict=True)
        )
        chi_square += (counts[output] - expected) ** 2 / expected
    assert chi_square < 37.7  # The 99.9th percentile, at 15 degrees of freedom.


def test_a_head_that_shares_an_adapted_lm_head_serves_a_mixed_batch(trials, tmp_path):
    config = trials("llama", "lookahead").rig.config
    adapter = write_adapter(tmp_path, config.model, strength=0.3, target_modules=["q_proj", "lm_head"])
    driver = Driver(load_engine(replace(config, adapters=(("a", adapter),))).core)
    results = {name: driver.submit(FIRST, TOKENS, adapter=name, logprobs=2) for name in ("", "a")}
    driver.finish()
    for name, result in results.items():
        Reference(config.model, config.device, adapter=name and adapter).assert_greedy(FIRST, result, TOKENS)


def test_training_gives_the_same_head_each_time(trials, tmp_path):
    model = trials("llama", NGRAM).plain.config.model
    for name in "ab":
        train_head(model, tmp_path / name, answer_tokens=4, steps=2)
    assert (tmp_path / "a" / "model.safetensors").read_bytes() == (tmp_path / "b" / "model.safetensors").read_bytes()
