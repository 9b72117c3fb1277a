"""The scheduler, the block manager and the pool, on plain integers."""

import random

import pytest

from tests.support.engines import Driver, make_core
from tests.workers.cache.integer_runner import IntegerRunner, continuation
from warmroute_index.events import BlockStored
from warmroute_index.layout import Layout


def engine(block_tokens=16, **settings):
    runner = IntegerRunner(Layout.full_attention(block_tokens))
    return Driver(make_core(runner, block_tokens=block_tokens, **settings)), runner


def test_a_hit_skips_its_prefill():
    driver, runner = engine()
    assert [driver.run([5] * 100).cached_tokens for _ in range(2)] == [0, 96]
    assert runner.steps == [[100], [4]]


def test_without_prefix_caching_nothing_is_kept_or_published():
    driver, runner = engine(prefix_caching=False)
    assert [driver.run([5] * 100).cached_tokens for _ in range(2)] == [0, 0]
    assert (runner.computed_tokens, driver.events, driver.core.cache.pool.used_pages) == (200, [], 0)


def test_generated_tokens_are_cached_except_the_last_one_which_has_no_kv():
    for max_tokens, expected in ((12, 16), (13, 32)):
        driver, _ = engine()
        answer = driver.run([5] * 20, max_tokens).token_ids
        assert driver.run([5] * 20 + answer + [6] * 5).cached_tokens == expected


def test_a_long_prompt_runs_in_chunks_beside_running_sequences():
    driver, runner = engine(step_tokens=40)
    driver.submit([5] * 10, 6)
    driver.step()
    driver.run([6] * 100)
    assert runner.steps == [[10], [1, 39], [1, 39], [1, 22], [1], [1]]


def test_running_sequences_share_the_blocks_of_their_prefix():
    driver, _ = engine()
    driver.run([5] * 65)
    for tail in range(8):
        driver.submit([5] * 64 + [10 + tail], 5)
    assert driver.step().gauges.pinned_tokens == 64 + 8 * 16


def test_a_recomputed_last_block_is_merged_with_the_cached_one():
    driver, _ = engine()
    assert [driver.run([5] * 32).cached_tokens for _ in range(3)] == [0, 16, 16]
    assert (len(driver.events), driver.core.cache.pool.used_pages) == (2, 2)


def test_eviction_takes_the_least_recently_used_prefix_from_its_tail():
    driver, _ = engine(blocks=9)
    a, b = [5] * 65, [6] * 65
    for prompt in (a, b, a, [7] * 33):
        driver.run(prompt)
    assert [driver.run(prompt).cached_tokens for prompt in (a, b)] == [64, 32]


def test_a_prompt_waits_for_a_prefix_that_is_being_computed_and_counts_it():
    driver, runner = engine()
    first, second, unrelated = (driver.submit(p) for p in ([5] * 70, [5] * 64 + [6] * 6, [7] * 20))
    driver.finish()
    assert [result.cached_tokens for result in (first, second, unrelated)] == [0, 64, 0]
    assert runner.steps == [[70, 20], [6]]


def test_a_prompt_stops_waiting_when_the_one_ahead_is_cancelled():
    driver, _ = engine(step_tokens=40)
    driver.submit([5] * 100)
    second = driver.submit([5] * 100)
    driver.step()
    driver.core.cancel(0, 0)
    driver.finish()
    assert (second.cached_tokens, second.finish_reason) == (32, "length")


def test_samples_share_their_prompt_without_counting_it():
    driver, runner = engine()
    assert driver.run([5] * 65, n=4).cached_tokens == 0
    assert runner.computed_tokens == 65 + 3
    assert driver.run([5] * 65, n=4).cached_tokens == 64


def test_preemption_changes_neither_the_count_nor_the_output():
    driver, _ = engine(blocks=12)
    prompt = [5] * 32 + [6] * 68
    driver.run([5] * 33)
    driver.submit([7] * 40, 60)
    victim = driver.submit(prompt, 40)
    driver.finish()
    assert driver.core.scheduler.preemptions > 0
    assert (victim.cached_tokens, victim.token_ids) == (32, continuation(prompt, 40))


def test_cache_keys_keep_equal_prompts_apart():
    driver, _ = engine()
    assert [driver.run([5] * 40, cache_key=key).cached_tokens for key in ("", "x", "y", "x", "")] == [0, 0, 0, 32, 32]


@pytest.mark.parametrize("seed", range(30))
def test_random_traffic_reads_only_its_own_kv_and_leaks_no_block(seed):
    rng = random.Random(seed)
    driver, _ = engine(block_tokens=4, blocks=rng.randint(11, 30), step_tokens=rng.choice([3, 8, 64]))
    expected = {}
    for job_id in range(60):
        prompt = [300] * rng.randint(0, 20) + rng.choices([300, 301, 302], k=rng.randint(1, 8))
        max_tokens, n = rng.randint(1, 14), rng.choice([1, 1, 3])
        driver.submit(prompt, max_tokens, n=n)
        expected[job_id] = dict.fromkeys(range(n), continuation(prompt, max_tokens))
        for _ in range(rng.randint(0, 6)):
            driver.step()
        if rng.random() < 0.2:
            driver.core.cancel(0, cancelled := rng.choice(list(expected)))
            del expected[cancelled]
    driver.finish()

    assert {job_id: driver.results[job_id].samples for job_id in expected} == expected
    assert not any(result.error or len(result.counts) > 1 for result in driver.results)
    published = set()
    for event in driver.events:
        digest = event.digests[-1] if isinstance(event, BlockStored) else event.digest
        assert (digest not in published) == isinstance(event, BlockStored)
        published ^= {digest}
    pool = driver.core.cache.pool
    assert len(published) == pool.used_pages
    assert all(pool.find((0, digest)) is not None for digest in published)


def scored_positions(result):
    return [-score.logprob for score in result.prompt_scores]


@pytest.mark.parametrize(("score_from", "cached"), [(1, 0), (32, 16), (33, 32), (69, 64), (70, 64)])
def test_scoring_hits_only_what_lies_before_the_token_ahead_of_the_first_score(score_from, cached):
    driver, runner = engine(step_tokens=24)
    driver.run([5] * 70, 0, score_from=1)
    result = driver.run([5] * 70, 0, score_from=score_from)
    assert (result.cached_tokens, runner.computed_tokens) == (cached, 140 - cached)
    assert scored_positions(result) == list(range(score_from, 70))


def test_scoring_waits_only_for_a_prefix_that_it_can_use():
    driver, runner = engine()
    results = [driver.submit([5] * 70, 0, score_from=score_from) for score_from in (None, 16, 40)]
    driver.finish()
    assert [result.cached_tokens for result in results] == [0, 0, 32]
    assert runner.steps == [[70, 70], [38]]


def test_one_sample_scores_the_prompt_and_the_others_hit_it():
    driver, runner = engine()
    driver.run([5] * 65)
    result = driver.run([5] * 65, n=3, score_from=1)
    assert (result.cached_tokens, scored_positions(result)) == (0, list(range(1, 65)))
    assert runner.steps[1:] == [[65], [1, 1]]


def test_random_traffic_scores_each_position_once_across_chunks_and_preemption():
    interrupted = 0
    for seed in range(20):
        rng = random.Random(seed)
        driver, _ = engine(block_tokens=4, blocks=rng.randint(11, 16), step_tokens=rng.choice([3, 8]))
        expected = []
        for _ in range(30):
            prompt = [300] * rng.randint(0, 20) + rng.choices([300, 301], k=rng.randint(1, 8))
            score_from, max_tokens, n = rng.randint(1, len(prompt)), rng.choice([0, 5, 14]), rng.choice([1, 3])
            driver.submit(prompt, max_tokens, n=n, score_from=score_from)
            samples = dict.fromkeys(range(n), continuation(prompt, max_tokens))
            expected.append((list(range(score_from, len(prompt))), samples))
            for _ in range(rng.randint(0, 12)):
                driver.step()
                waiting = driver.core.scheduler._waiting
                interrupted += any(s.score_from and s.cached_tokens is not None for s in waiting)
        driver.finish()
        assert [(scored_positions(result), result.samples) for result in driver.results] == expected
    assert interrupted
