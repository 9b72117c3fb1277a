import pytest

from tests.support.engines import DETOKENIZER, Driver, fail_next_step, make_core
from tests.support.models import TOY_EOS
from warmroute_proto.errors import EngineError, InvalidRequestError
from warmroute_proto.link.jobs import Load, Sample, Speeds
from warmroute_proto.token_ids import pack_ids
from warmroute_workers.cache.sequence import Chunk, Sequence
from warmroute_workers.core.simulated import step_seconds

PROMPT = list(range(300, 340))


@pytest.fixture
def driver():
    return Driver(make_core())


def test_a_stop_token_ends_the_output_and_adds_no_text(driver):
    free = driver.run(PROMPT, 8).token_ids
    result = driver.run(PROMPT, 8, stop_token_ids=(free[3],))
    assert (result.token_ids, result.text, result.finish_reason) == (free[:4], DETOKENIZER(free[:3]), "stop")


@pytest.mark.parametrize("max_tokens", [4, 8])
def test_a_stop_string_ends_the_output_also_on_its_last_allowed_token(driver, max_tokens):
    free = driver.run(PROMPT, 8).token_ids
    result = driver.run(PROMPT, max_tokens, stop=(DETOKENIZER(free[2:4]),))
    assert (result.token_ids, result.text, result.finish_reason) == (free[:4], DETOKENIZER(free[:2]), "stop")


@pytest.mark.parametrize("limit", [{"context_tokens": 48}, {"blocks": 3}])
def test_output_ends_where_the_context_or_the_cache_is_full(limit):
    result = Driver(make_core(**limit)).run(PROMPT, 1000)
    assert (len(result.token_ids), result.finish_reason) == (8, "length")


def test_a_resumed_sample_goes_on_as_if_it_had_never_moved(driver):
    whole = driver.run(PROMPT, 30, n=2, temperature=1.0, seed=7).samples
    assert whole[0] != whole[1]
    samples = (Sample(0, pack_ids(whole[0][:20])), Sample(1, pack_ids(whole[1][:3])))
    resumed = Driver(make_core()).run(PROMPT, 30, samples=samples, temperature=1.0, seed=7).samples
    assert resumed == {0: whole[0][20:], 1: whole[1][3:]}


@pytest.mark.parametrize("prompt", [[], [2000], [5] * 4096], ids=["empty", "unknown id", "too long"])
def test_a_job_that_cannot_run_is_refused_alone(driver, prompt):
    bad, good = driver.submit(prompt), driver.run(PROMPT)
    assert isinstance(bad.error, InvalidRequestError)
    assert good.finish_reason == "length"


def test_an_engine_that_is_broken_for_good_gives_up(driver):
    driver.core.runner.run = lambda _: 1 / 0
    with pytest.raises(ZeroDivisionError):
        driver.run(PROMPT)


def test_a_failed_step_fails_its_jobs_and_caches_nothing(driver):
    fail_next_step(driver.core)
    failed = driver.run(PROMPT, n=3)
    assert isinstance(failed.error, EngineError)
    assert driver.run(PROMPT).cached_tokens == 0


def test_load_counts_only_the_prefill_that_is_left():
    driver = Driver(make_core(step_tokens=16))
    driver.run(PROMPT)
    driver.submit([*PROMPT[:32], *[5] * 28], 3, n=2)
    assert driver.core.take_progress().loads == {0: Load(2, 28, 120)}
    assert [driver.step().loads[0].prefill_tokens for _ in range(3)] == [12, 0, 0]


def test_the_time_model_adds_up_its_terms():
    sequence = Sequence([0] * 1001, 1000, None, None)
    model = Speeds(step_seconds=1e9, prefill_token_seconds=1e6, prefill_pair_seconds=1, decode_context_seconds=1e-4)
    seconds = step_seconds(model, [Chunk(sequence, 10, 13), Chunk(sequence, 1000, 1001)])
    assert seconds == pytest.approx(1e9 + 3e6 + (10 + 11 + 12) + 0.1001, abs=1e-5)


@pytest.mark.parametrize("limit", [{"context_tokens": 48}, {"blocks": 3}])
def test_a_prompt_that_wants_no_output_may_fill_the_context_or_the_cache(limit):
    driver = Driver(make_core(step_tokens=20, **limit))
    result = driver.run([5] * 48, 0, n=2)
    assert (result.samples, result.finish_reason, result.ended) == ({0: [], 1: []}, "length", True)
    assert driver.run([5] * 48, 0).cached_tokens == 32
    assert isinstance(driver.run([5] * 49, 0).error, InvalidRequestError)
    assert isinstance(driver.run([5] * 48, 1).error, InvalidRequestError)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"adapter": "nobody"}, "adapter: .*'nobody'"),
        ({"logprobs": 0}, "logprobs: "),
        ({"score_from": 1}, "score_from: this worker"),
        ({"score_from": 0}, "score_from: must"),
        ({"score_from": 41}, "score_from: must"),
        ({"grammar": 'start: "a"'}, "grammar: "),
        ({"repetition_penalty": 0}, "repetition_penalty: "),
        ({"logit_bias": ((2000, 1.0),)}, "token id 2000"),
        ({"samples": (Sample(0, pack_ids([2000])),)}, "token id 2000"),
    ],
    ids=str,
)
def test_an_option_that_the_engine_cannot_honour_is_refused_by_name(driver, options, named):
    with pytest.raises(InvalidRequestError, match=f"^{named}"):
        raise driver.run(PROMPT, **options).error


@pytest.mark.parametrize(("keep", "text"), [(False, " w42"), (True, "<s> w42")])
def test_special_tokens_show_only_if_asked_for_and_a_stop_token_never(driver, keep, text):
    driver.core.runner._next_tokens = lambda sequence, _: [[0, 300, TOY_EOS][sequence.output_tokens]]
    assert driver.run(PROMPT, 8, stop_token_ids=(TOY_EOS,), keep_special_tokens=keep).text == text
