import random

from tests.support.engines import Driver, make_core
from warmroute_index.hashing import packed_encoding
from warmroute_proto.link.jobs import Sampling
from warmroute_workers.cache.sequence import Sequence
from warmroute_workers.core.ngram import NgramDrafter


def propose(token_ids):
    return NgramDrafter(3).propose(Sequence(token_ids, 1, packed_encoding(), Sampling(1)))


def test_the_longest_ending_wins_and_then_the_latest():
    assert propose([1, 2, 3, 7, 8, 9, 0, 2, 3, 4, 5, 6, 1, 2, 3]) == (7, 8, 9)
    assert propose([2, 3, 7, 8, 9, 2, 3, 4, 5, 6, 2, 3]) == (4, 5, 6)


def test_a_loop_goes_on():
    assert propose([5, 5, 5]) == (5, 5, 5)
    assert propose([1, 2, 1, 2]) == (1, 2, 1)


def test_nothing_is_guessed_from_one_token_or_from_bytes_that_straddle_ids():
    assert propose([1]) == propose([1, 2]) == propose([1, 2, 3, 1]) == ()
    assert propose([1 << 8, 2 << 8, 0, 9, 1, 2]) == ()


def test_drafts_change_no_output_and_are_counted_by_position():
    rng = random.Random(0)
    prompts = [rng.choices(range(3), k=60) for _ in range(6)]
    outputs = []
    for settings in ({}, {"draft_tokens": 3, "ngrams": True}):
        driver = Driver(make_core(step_tokens=16, **settings))
        driver.core.runner.vocab_size = 3
        results = [
            driver.submit(prompt, 40, n=2, temperature=seed % 2, seed=seed) for seed, prompt in enumerate(prompts)
        ]
        driver.finish()
        outputs.append([result.samples for result in results])
    gauges = driver.core.take_progress().gauges
    assert outputs[0] == outputs[1]
    assert gauges.drafted_tokens[0] > gauges.accepted_tokens[0] > gauges.accepted_tokens[1] > gauges.accepted_tokens[2]
