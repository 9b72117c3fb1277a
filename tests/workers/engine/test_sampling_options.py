"""Logprobs, penalties and grammars, through a whole engine on a small generated checkpoint."""

import random
import re

import pytest
import torch
import transformers

from tests.support.engines import DETOKENIZER, Driver, make_core
from tests.support.models import TOY_EOS, TOY_VOCAB_SIZE, byte_tokenizer, toy_tokenizer, write_checkpoint
from tests.workers.engine.reference import Reference, load_runner
from warmroute_host.text_stream import Detokenizer
from warmroute_proto.errors import InvalidRequestError
from warmroute_proto.link.jobs import Sample, Score
from warmroute_proto.token_ids import pack_ids
from warmroute_workers.config import EngineConfig
from warmroute_workers.engine.host_copy import HostCopy
from warmroute_workers.engine.logprobs import score
from warmroute_workers.text.grammar import GrammarCompiler

PROMPT = random.Random(0).choices(range(300, 2000), k=30)
A, B = toy_tokenizer().encode("ab").ids


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def runner(model, device):
    return load_runner(EngineConfig(model, device=device, dtype="float32", cache_tokens=4096))


@pytest.fixture(scope="module")
def reference(model, device):
    return Reference(model, device)


@pytest.fixture
def driver(runner):
    return Driver(make_core(runner))


def test_scores_follow_held_back_tokens_and_cover_the_stop_token(driver, reference):
    free = driver.run(PROMPT, 8).token_ids
    never_completed = DETOKENIZER(free[1:4]) + "never"
    result = driver.submit(PROMPT, 8, logprobs=3, stop=(never_completed,), stop_token_ids=(free[5],))
    plain, other = driver.submit(PROMPT, 8), driver.submit(PROMPT, 8, logprobs=0)
    for _ in range(4):
        driver.step()
    assert len(result.token_ids) == 1
    driver.finish()
    assert (result.token_ids, len(result.scores[0]), plain.scores[0]) == (free[:6], 6, [])
    reference.assert_scores(result.scores[0], PROMPT + free[:6], 3)
    reference.assert_scores(other.scores[0], PROMPT + free, 0)


def test_logprobs_come_before_bias_penalties_grammar_and_temperature(driver, reference):
    options = {"logit_bias": ((A, 9.0),), "repetition_penalty": 2.0, "grammar": "start: /[ab]{6}/", "temperature": 0.5}
    result = driver.run(PROMPT, 8, logprobs=2, **options)
    reference.assert_scores(result.scores[0], PROMPT + result.token_ids, 2)


def test_logprobs_are_finite(device):
    logits = torch.tensor([[0, -torch.inf, -1e6]], device=device, dtype=torch.bfloat16)
    (only,) = score(logits, torch.tensor([1], device=device), [20], HostCopy())()
    assert (only.logprob, [logprob for _, logprob in only.top]) == (-9999, [0, -9999, -9999])
    assert score(logits * torch.nan, torch.tensor([0], device=device), [0], HostCopy())() == [Score(-9999)]


def test_a_long_prompt_is_scored_in_slices(driver, runner, reference, monkeypatch):
    prompt, rows, forward = random.Random(1).choices(range(2000), k=700), [], runner._model.head.forward
    monkeypatch.setattr(runner._model.head, "forward", lambda hidden: rows.append(len(hidden)) or forward(hidden))
    result = driver.run(prompt, 0, score_from=1)
    assert (sum(rows), max(rows), result.token_ids) == (699, runner.limits.sequences, [])
    reference.assert_scores(result.prompt_scores, prompt, 0)


def penalised_greedy(reference, tokens, logit_bias, presence_penalty=0, frequency_penalty=0, repetition_penalty=1.0):
    output = []
    for _ in range(tokens):
        logits = reference.logits(PROMPT + output)[-1:].cpu().clone()
        for token, bias in logit_bias:
            logits[0, token] += bias
        repetition = transformers.RepetitionPenaltyLogitsProcessor(repetition_penalty)
        logits = repetition(torch.tensor([PROMPT + output]), logits)[0]
        for token in set(output):
            logits[token] -= presence_penalty + frequency_penalty * output.count(token)
        output.append(logits.argmax().item())
    return output


def test_penalties_equal_a_reference_in_a_batch_after_preemption_and_on_resume(runner, reference):
    # The bias keeps a few tokens of the prompt, and a few others, in contention, so that every penalty matters.
    bias = tuple((token, 6.0) for token in (*PROMPT[:3], 10, 11, 12))
    everything_negative = tuple((token, -50.0) for token in range(TOY_VOCAB_SIZE))
    settings = [
        {"logit_bias": ()},
        {"logit_bias": bias},
        {"logit_bias": bias, "presence_penalty": 2.0},
        {"logit_bias": bias, "frequency_penalty": 2.0},
        {"logit_bias": bias, "repetition_penalty": 1.5},
        {"logit_bias": everything_negative, "repetition_penalty": 0.95},
        {"logit_bias": (), "presence_penalty": -1.0, "frequency_penalty": -1.0},
    ]
    expected = [penalised_greedy(reference, 24, **options) for options in settings]
    assert len(set(map(tuple, expected))) == len(settings)

    driver = Driver(make_core(runner, blocks=12))
    results = [driver.submit(PROMPT, 24, **options) for options in settings]
    resumed = [
        driver.submit(PROMPT, 24, samples=(Sample(0, pack_ids(output[:9])),), **options)
        for options, output in zip(settings, expected, strict=True)
    ]
    driver.finish()
    assert driver.core.scheduler.preemptions > 0
    assert [result.token_ids for result in results] == expected
    assert [result.token_ids for result in resumed] == [output[9:] for output in expected]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1.0, "top_k": 1},
        {"temperature": 2.0, "top_p": 0.01},
        {"temperature": 1e-4, "logit_bias": ((A, -1e300), (B, -1e300), (500, 1e300)), "repetition_penalty": 1e300},
    ],
    ids=["greedy", "top-k", "top-p", "extreme penalties"],
)
def test_a_grammar_holds_whatever_the_sampling_and_stops_once_it_is_complete(driver, options):
    plain = driver.submit(PROMPT, 6)
    result = driver.run(PROMPT, 6, grammar='start: /[ab]{5}/ "!"', **options)
    assert re.fullmatch("[ab]{5}!", result.text)
    assert (len(result.token_ids), result.finish_reason) == (6, "stop")
    assert plain.token_ids == driver.run(PROMPT, 6).token_ids


def test_samples_keep_their_own_place_in_a_grammar_across_preemption(runner):
    driver = Driver(make_core(runner, blocks=7))
    result = driver.run(PROMPT, 50, n=4, temperature=5.0, grammar="start: /a{25}|b{25}/")
    assert driver.core.scheduler.preemptions > 0
    assert set(map(tuple, result.samples.values())) == {(A,) * 25, (B,) * 25}


@pytest.mark.parametrize(("end", "stop_token_ids"), [(TOY_EOS, (TOY_EOS,)), (TOY_EOS, ()), (700, (700,))])
def test_eos_and_stop_tokens_end_a_grammar_only_where_it_may_end(driver, end, stop_token_ids):
    options = {"logit_bias": ((end, 100.0),), "stop_token_ids": stop_token_ids, "keep_special_tokens": True}
    result = driver.run(PROMPT, 9, grammar="start: /a{3,}/", **options)
    assert (result.token_ids, result.text, result.finish_reason) == ([A, A, A, end], "aaa", "stop")


def test_a_stop_token_inside_a_grammar_is_text(driver):
    assert driver.run(PROMPT, 9, grammar='start: "aba"', stop_token_ids=(B,)).text == "aba"


def test_max_tokens_still_cuts_a_grammar(driver):
    result = driver.run(PROMPT, 2, grammar='start: "aba"')
    assert (result.text, result.finish_reason) == ("ab", "length")


@pytest.mark.parametrize(
    ("eos_token_ids", "text"), [((), "aaaa"), ((5000,), "aaaa"), ((0, TOY_EOS), "a")], ids=["none", "unknown", "two"]
)
@pytest.mark.parametrize("tokenizer", [toy_tokenizer(), byte_tokenizer()], ids=["full", "padded"])
def test_a_model_may_have_any_number_of_eos_tokens(runner, tokenizer, eos_token_ids, text):
    driver = Driver(make_core(runner, grammars=GrammarCompiler(tokenizer, TOY_VOCAB_SIZE, eos_token_ids)))
    tempting = tuple((token, 100.0) for token in (TOY_EOS, 258))
    for grammar, expected in (("start: /a{1,4}/", text), ('start: ""', "")):
        result = driver.run(PROMPT, 9, grammar=grammar, logit_bias=tempting)
        assert (result.text, result.finish_reason) == (expected, "stop")


def test_a_grammar_names_added_tokens_by_id_whether_special_or_not(runner):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["</think>", "plain"])
    tokenizer.add_special_tokens(["<tool_call>"])
    grammars = GrammarCompiler(tokenizer, TOY_VOCAB_SIZE, [TOY_EOS])
    driver = Driver(make_core(runner, grammars=grammars, detokenizer=Detokenizer(tokenizer)))
    grammar = 'start: <[258]> <[259]> <[260]> %json {"const": 1}'
    result = driver.run(PROMPT, 9, grammar=grammar, keep_special_tokens=True)
    assert (result.text, result.finish_reason) == ("</think>plain<tool_call>1", "stop")


@pytest.mark.parametrize(
    "options",
    [
        {"grammar": "start: ("},
        {"grammar": "start: <[5000]>"},
        {"grammar": 'start: "a"', "samples": (Sample(0), Sample(1, pack_ids([B])))},
        {"grammar": 'start: "a" <[2000]>', "n": 2},
    ],
    ids=["syntax", "unknown token", "wrong delivered ids", "dead end in mid-stream"],
)
def test_a_grammar_that_fails_fails_only_its_own_job(runner, reference, options):
    tokenizer = toy_tokenizer()
    tokenizer.add_tokens(["<beyond the model>"])
    driver = Driver(make_core(runner, grammars=GrammarCompiler(tokenizer, TOY_VOCAB_SIZE, [TOY_EOS])))
    bad, good = driver.submit(PROMPT, 5, **options), driver.run(PROMPT, 5)
    assert isinstance(bad.error, InvalidRequestError)
    assert str(bad.error).startswith("grammar: ")
    assert (bad.ended, good.token_ids) == (True, reference.greedy(PROMPT, 5))
