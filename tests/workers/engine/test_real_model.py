"""SmolLM2 in float32 gives the greedy tokens of plain transformers, whatever the cache has been through."""

import json

import pytest
import transformers
from llguidance import LLMatcher

from tests.support.engines import Driver, make_core
from tests.support.smol import SMOL
from tests.workers.engine.reference import Reference, load_runner
from warmroute_host.checkpoint import Checkpoint
from warmroute_host.text_stream import Detokenizer
from warmroute_proto.link.jobs import Sample
from warmroute_proto.token_ids import pack_ids
from warmroute_workers.config import EngineConfig
from warmroute_workers.text.grammar import GrammarCompiler

TOKENS = 16
SHARED = (
    "The lighthouse stood at the end of a long stone pier. Every evening its keeper climbed two hundred steps, "
    "cleaned the great lens, wound the clockwork and wrote the weather in a book. "
)
TEXTS = [
    SHARED + "One night in November a fishing boat failed to come home, and",
    SHARED + "His daughter wanted to know how the light could be seen so far away. He said",
    "def fibonacci(n):\n    if n < 2:\n        return n\n",
    "Paris",
]


@pytest.fixture(scope="module")
def runner(device):
    config = EngineConfig(SMOL, device=device, dtype="float32", cache_tokens=1024)
    return load_runner(config)


@pytest.fixture(scope="module")
def reference(device):
    return Reference(SMOL, device)


@pytest.fixture(scope="module")
def prompts():
    return transformers.AutoTokenizer.from_pretrained(SMOL)(TEXTS).input_ids


def test_cold_and_warm(runner, reference, prompts):
    driver = Driver(make_core(runner, blocks=64))
    for prompt, cached_tokens in ((prompts[0], 0), (prompts[0], 48), (prompts[1], 32)):
        result = driver.run(prompt, TOKENS)
        assert (result.cached_tokens, result.token_ids) == (cached_tokens, reference.greedy(prompt, TOKENS))


def test_a_batch_that_mixes_decoding_with_cold_warm_and_chunked_prefill(runner, reference, prompts):
    driver = Driver(make_core(runner, blocks=64, step_tokens=24))
    results = []
    for prompt in reversed(prompts):
        results.append(driver.submit(prompt, TOKENS))
        driver.step()
    driver.finish()
    assert [result.cached_tokens for result in results] == [0, 0, 0, 32]
    assert [result.token_ids for result in results] == [reference.greedy(p, TOKENS) for p in reversed(prompts)]


def test_after_eviction(runner, reference, prompts):
    driver = Driver(make_core(runner, blocks=5))
    driver.run(prompts[0])
    for evicting_tokens, cached_tokens in ((60, 16), (79, 0)):
        driver.run([100 + evicting_tokens] * evicting_tokens)
        result = driver.run(prompts[0], TOKENS)
        assert (result.cached_tokens, result.token_ids) == (cached_tokens, reference.greedy(prompts[0], TOKENS))


def test_after_preemption(runner, reference, prompts):
    driver = Driver(make_core(runner, blocks=8))
    results = [driver.submit(prompt, TOKENS) for prompt in prompts[:3]]
    driver.finish()
    assert driver.core.scheduler.preemptions > 0
    assert [result.token_ids for result in results] == [reference.greedy(p, TOKENS) for p in prompts[:3]]


def test_a_seed_gives_the_same_tokens_cold_warm_and_in_a_batch(runner, prompts):
    driver = Driver(make_core(runner, blocks=64))
    sampling = {"temperature": 0.9, "top_p": 0.95, "seed": 11}
    cold = driver.run(prompts[0], TOKENS, **sampling).token_ids
    other_seed = driver.submit(prompts[0], TOKENS, **{**sampling, "seed": 12})
    driver.submit(prompts[2], TOKENS)
    warm = driver.run(prompts[0], TOKENS, n=2, **sampling).samples
    assert warm[0] == cold
    assert cold not in (warm[1], other_seed.token_ids)


def test_logprobs_and_prompt_logprobs_cold_and_warm(runner, reference, prompts):
    driver, prompt = Driver(make_core(runner, blocks=64, step_tokens=24)), prompts[0]
    for score_from, cached_tokens in ((1, 0), (1, 0), (33, 32)):
        result = driver.run(prompt, 3, score_from=score_from, logprobs=5)
        assert (result.cached_tokens, len(result.prompt_scores)) == (cached_tokens, len(prompt) - score_from)
        reference.assert_scores(result.prompt_scores + result.scores[0], prompt + result.token_ids, 5)


def test_a_json_schema_holds_and_resumes(runner, prompts):
    checkpoint = Checkpoint.open(SMOL)
    tokenizer = checkpoint.load_tokenizer()
    grammars = GrammarCompiler(tokenizer, checkpoint.vocab_size, checkpoint.eos_token_ids)
    driver = Driver(make_core(runner, blocks=64, detokenizer=Detokenizer(tokenizer), grammars=grammars))
    properties = {"city": {"type": "string", "maxLength": 8}, "big": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    grammar = LLMatcher.grammar_from_json_schema(schema, {"whitespace_flexible": False})
    sampling = {"grammar": grammar, "temperature": 1.0, "top_k": 3, "seed": 1}

    whole = driver.run(prompts[3], 40, **sampling)
    assert whole.finish_reason == "stop"
    assert {key: type(value) for key, value in json.loads(whole.text).items()} == {"city": str, "big": bool}
    rest = driver.run(prompts[3], 40, samples=(Sample(0, pack_ids(whole.token_ids[:4])),), **sampling)
    assert (rest.token_ids, rest.finish_reason) == (whole.token_ids[4:], "stop")
