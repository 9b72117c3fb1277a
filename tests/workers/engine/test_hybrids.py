"""Sliding-window and recurrent models against plain transformers, through every way to resume a prompt."""

import random

import pytest

from tests.support.models import HYBRID_WINDOW_TOKENS, HYBRIDS, write_hybrid
from tests.workers.engine.reference import Reference, Rig
from warmroute_workers.config import EngineConfig

TEXT = random.Random(0).choices(range(2, 2000), k=400)
PROMPT = TEXT[: 6 * HYBRID_WINDOW_TOKENS + 3]
TOKENS = 8


class Hybrid:
    def __init__(self, folder, device):
        config = EngineConfig(
            folder, device=device, dtype="float32", block_tokens=8, hash_unit_tokens=2, cache_tokens=800
        )
        self.rig, self.reference = Rig(config), Reference(folder, device)

    def aligned(self, tokens):
        return tokens - tokens % self.rig.layout.alignment_tokens

    def run(self, driver, *prompts, tokens=TOKENS):
        """All at once, checking their tokens and logprobs."""
        results = [driver.submit(prompt, tokens, logprobs=2) for prompt in prompts]
        driver.finish()
        for prompt, result in zip(prompts, results, strict=True):
            self.reference.assert_greedy(prompt, result, tokens)
        return results

    def hit(self, driver, prompt):
        return self.run(driver, prompt)[0].cached_tokens


@pytest.fixture(scope="module", params=HYBRIDS)
def hybrid(request, device, tmp_path_factory):
    return Hybrid(write_hybrid(tmp_path_factory.mktemp("hybrid"), request.param), device)


@pytest.mark.parametrize("step_tokens", [512, 19])
def test_cold_warm_and_in_the_next_turn(hybrid, step_tokens):
    driver = hybrid.rig.driver(step_tokens=step_tokens)
    (cold,) = hybrid.run(driver, PROMPT)
    assert (cold.cached_tokens, cold.token_ids) == (0, hybrid.reference.greedy(PROMPT, TOKENS))
    assert hybrid.hit(driver, PROMPT) == hybrid.aligned(len(PROMPT) - 1)
    turn = PROMPT + cold.token_ids
    assert hybrid.hit(driver, turn + TEXT[300:320]) == hybrid.aligned(len(turn) - 1)


def test_prompts_that_part_inside_a_block_leave_each_other_alone(hybrid):
    driver = hybrid.rig.driver()
    first, second, third = (TEXT[:53] + TEXT[start : start + 20] for start in (100, 200, 300))
    hybrid.run(driver, first)
    hybrid.run(driver, second)
    assert hybrid.hit(driver, third) == hybrid.aligned(53)
    assert hybrid.hit(driver, first) == hybrid.aligned(72)


def test_a_mixed_batch(hybrid):
    driver = hybrid.rig.driver(step_tokens=100)
    hybrid.run(driver, PROMPT)
    results = hybrid.run(driver, TEXT[5:6], PROMPT, TEXT[200:350], PROMPT + TEXT[380:], TEXT[9:12])
    assert [bool(result.cached_tokens) for result in results] == [False, True, False, True, False]


@pytest.mark.parametrize("group", [0, 1])
def test_after_eviction_from_one_group_only(hybrid, group):
    driver = hybrid.rig.driver()
    hybrid.run(driver, PROMPT[:41])
    hybrid.run(driver, PROMPT)
    pool = driver.core.cache.pool
    late = [event for event in driver.events if event.group == group and event.end_tokens > 56]
    for event in late:
        if block := pool.find((group, event.digests[-1])):
            pool.evict(block)
    assert 40 <= hybrid.hit(driver, PROMPT) <= 56


def test_after_preemption(hybrid):
    driver = hybrid.rig.driver(cache_tokens=72)
    hybrid.run(driver, *(TEXT[start : start + 26] for start in (0, 100, 200)), tokens=44)
    assert driver.core.scheduler.preemptions


def test_prompt_logprobs_are_the_same_warm(hybrid):
    driver = hybrid.rig.driver(step_tokens=19)
    driver.run(PROMPT[:41])
    result = driver.run(PROMPT, 0, score_from=45, logprobs=2)
    assert (result.cached_tokens, len(result.prompt_scores)) == (40, len(PROMPT) - 45)
    hybrid.reference.assert_scores(result.prompt_scores, PROMPT, 2)


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_next"])
def test_bfloat16_resumes_as_close_to_float32_as_plain_transformers_runs(kind, device, tmp_path):
    # Where a router all but ties, rounding picks another expert, so all of them are used.
    folder = write_hybrid(tmp_path, kind, saved_dtype="bfloat16", num_experts_per_tok=4)
    driver = Rig(EngineConfig(folder, device=device, dtype="bfloat16", cache_tokens=400)).driver()
    driver.run(PROMPT[:33])
    result = driver.run(PROMPT, 0, score_from=33)
    exact, plain = (
        Reference(folder, device, dtype).logits(PROMPT).log_softmax(dim=-1).cpu()[range(32, 74), PROMPT[33:]]
        for dtype in ("float32", "bfloat16")
    )
    ours = exact.new_tensor([score.logprob for score in result.prompt_scores])
    assert result.cached_tokens == 32
    assert (ours - exact).abs().mean() < 2 * (plain - exact).abs().mean()


@pytest.mark.parametrize(("block_tokens", "hash_unit_tokens", "hit"), [(1536, 32, 64), (3, 1, 74)])
def test_a_state_fits_blocks_of_any_size(block_tokens, hash_unit_tokens, hit, device, tmp_path):
    folder = write_hybrid(tmp_path, "qwen3_next")
    sizes = {"block_tokens": block_tokens, "hash_unit_tokens": hash_unit_tokens, "cache_tokens": 1536}
    driver = Rig(EngineConfig(folder, device=device, dtype="float32", **sizes)).driver()
    driver.run(PROMPT)
    result = driver.run(PROMPT, TOKENS, logprobs=2)
    assert result.cached_tokens == hit
    Reference(folder, device).assert_greedy(PROMPT, result, TOKENS)
