"""One `warmroute serve` with SmolLM2 and two adapters, used as people use it."""

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import openai
import peft
import pydantic
import pytest
import torch

from tests.support.chat import CLOCK, WEATHER
from tests.support.cluster import GREEDY, prompt
from tests.support.commands import FREE_PORTS, Command
from tests.support.models import write_adapter
from tests.support.openai_calls import cached, chat, complete
from tests.support.smol import SMOL, SMOL_NAME
from tests.workers.engine.reference import Reference
from warmroute import Client

ROOT = Path(__file__).parents[2]
BOTH_WAYS = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
TEXT = "The harbour master wrote down every ship that came in, and every ship that left again. Café 안녕"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    adapters = {name: write_adapter(tmp_path_factory.mktemp(name), SMOL, seed) for seed, name in enumerate("xy")}
    flags = [word for name, folder in adapters.items() for word in ("--lora", f"{name}={folder}")]
    flags += [f"--served-model-name={name}" for name in (SMOL_NAME, "toy")]
    flags += ["--device", "cpu", "--kv-cache-tokens", 8192]
    flags += ["--no-pulls"]  # These tests count on a warm prompt staying with its worker, even a busy one.
    with Command("serve", SMOL, *flags, *FREE_PORTS) as serve, Client(serve.grpc_address()) as client:
        url = serve.wait_for(r"OpenAI +(\S+)")[1]
        yield SimpleNamespace(grpc=client, address=serve.grpc_address(), url=url, adapters=adapters, command=serve)


@pytest.fixture(scope="module")
def reference():
    return Reference(SMOL, "cpu")


@pytest.fixture
async def client(served):
    async with openai.AsyncOpenAI(base_url=served.url, api_key="unused", max_retries=0) as client:
        yield client


def test_a_shared_system_prompt_and_a_repeat(served):
    system = list(range(1000))
    a, b = system + [7] * 200, system + [9] * 200
    usages = [served.grpc.generate(ids, max_tokens=1).usage.prompts[0] for ids in (a, b, a)]
    assert [(u.cached_tokens, u.predicted_cached_tokens) for u in usages] == [(0, 0), (992, 992), (1184, 1184)]


def test_greedy_tokens_and_a_stop_string(served, reference):
    (choice,) = served.grpc.generate(prompt(0, 20), max_tokens=12, **GREEDY).choices
    assert choice.token_ids == reference.greedy(prompt(0, 20), 12)
    (choice,) = served.grpc.generate("1, 2, 3, 4,", stop=", 8", temperature=0).choices
    assert (choice.text, choice.finish_reason) == (" 5, 6, 7", "stop")


async def test_two_warm_prompts_on_two_workers_give_the_sum_of_their_single_counts(served, client):
    pair = [" one" * 180, " two" * 260]
    _, usage = await complete(client, pair, streamed=False, max_tokens=1)
    assert (cached(usage), len({p["worker"] for p in usage.prompts})) == (0, 2)
    assert [cached((await complete(client, text, streamed=False, max_tokens=1))[1]) for text in pair] == [176, 256]
    assert served.grpc.generate(pair, n=2, max_tokens=1).usage.cached_tokens == 432

    for number, (streamed, order) in enumerate([(False, 1), (True, 1), (False, -1), (True, -1)]):
        for prompts, options, expected in [
            (pair, {}, 432),
            (pair, {"n": 2}, 432),
            (served.grpc.tokenize(pair), {}, 432),
            (pair, {"echo": True}, 432),
            (pair, {"logprobs": 1}, 432),
            ([pair[0], " one" * 100 + " three"], {}, 176 + 96),
            ([pair[1], f"{number} is a cold one" * 4], {}, 256),
        ]:
            _, usage = await complete(client, prompts[::order], streamed=streamed, max_tokens=1, **options)
            assert cached(usage) == expected


@BOTH_WAYS
async def test_logprobs_match_plain_transformers_cold_and_warm(served, client, reference, streamed):
    text = f"{streamed}: {TEXT}"
    (ids,) = served.grpc.tokenize(text)
    whole = ids + reference.greedy(ids, 1)
    table = reference.logits(ids).log_softmax(-1)
    expected = table[range(len(ids)), whole[1:]].tolist()

    options = {"streamed": streamed, "echo": True, "logprobs": 1, "temperature": 0}
    for max_tokens, score_from, cached_tokens in ((1, None, 0), (1, None, 0), (0, 16, 0), (0, 17, 16)):
        extra = {"score_from": score_from}
        (choice,), usage = await complete(client, text, max_tokens=max_tokens, extra_body=extra, **options)
        logprobs, first = choice["logprobs"], score_from or 1
        assert cached(usage) == cached_tokens
        assert {len(values) for values in logprobs.values()} == {len(ids) + max_tokens}
        assert logprobs["token_logprobs"][:first] == logprobs["top_logprobs"][:first] == [None] * first
        scored = slice(first - 1, len(ids) - 1 + max_tokens)
        assert logprobs["token_logprobs"][first:] == pytest.approx(expected[scored], abs=1e-3)
        best = [max(top.values()) for top in logprobs["top_logprobs"][first:]]
        assert best == pytest.approx(table.max(-1).values[scored].tolist(), abs=1e-3)
        for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
            assert token.startswith("bytes:") or choice["text"].startswith(token, offset)

    (choice,) = served.grpc.generate(text, echo=True, logprobs=0, max_tokens=0, score_from=20).choices
    assert [entry.logprob for entry in choice.logprobs[20:]] == pytest.approx(expected[19:-1], abs=1e-3)
    assert b"".join(entry.token_bytes for entry in choice.logprobs).decode() == choice.text == text


def test_adapters_equal_peft_and_share_a_batch_with_the_base_model(served, reference):
    (ids,) = served.grpc.tokenize("Adapters: " + TEXT)
    expected = {SMOL_NAME: reference.greedy(ids, 8)}
    for name in "xy":
        tuned = peft.PeftModel.from_pretrained(Reference(SMOL, "cpu").model, served.adapters[name])
        expected[name] = tuned.generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False)[0, len(ids) :].tolist()
    assert len(set(map(tuple, expected.values()))) == 3

    with openai.OpenAI(base_url=served.url, api_key="unused") as client, ThreadPoolExecutor() as threads:
        assert [card.id for card in client.models.list()] == [SMOL_NAME, "toy", "x", "y"]

        def ask(model):
            options = {
                "max_tokens": 8,
                "temperature": 0,
                "extra_body": {"ignore_eos": True, "skip_special_tokens": False},
            }
            return client.completions.create(model=model, prompt=ids, **options)

        for cached_tokens in (0, (len(ids) - 1) // 16 * 16):
            for model, reply in zip(expected, threads.map(ask, expected), strict=True):
                assert reply.choices[0].text == served.grpc.detokenize(expected[model])
                assert cached(reply.usage) == cached_tokens


def test_penalties_bias_and_seeds_reach_the_model(served):
    with openai.OpenAI(base_url=served.url, api_key="unused") as client:

        def text(**options):
            options = {"model": SMOL_NAME, "prompt": "1," * 6, "max_tokens": 12, "temperature": 0, **options}
            return "".join(chunk.choices[0].text for chunk in client.completions.create(stream=True, **options))

        ((one,),) = served.grpc.tokenize(" one")
        assert text() == "1," * 6
        assert text(logit_bias={str(one): 100}) == " one" * 12
        assert text(extra_body={"repetition_penalty": 50}) != text()
        assert text(presence_penalty=2, frequency_penalty=2) != text()
        assert text(temperature=2, seed=1) == text(temperature=2, seed=1) != text(temperature=2, seed=2)


@BOTH_WAYS
async def test_a_second_turn_hits_the_first_turns_prompt_and_answer(client, streamed):
    messages = [
        {"role": "user", "content": [{"type": "text", "text": f"Is it {streamed} that the sea is salty? Why?"}]}
    ]
    options = {"streamed": streamed, "temperature": 0, "logprobs": True, "top_logprobs": 2}
    first = await chat(client, messages, max_completion_tokens=24, **options)
    answer, entries = first.choices[0].message.content, first.choices[0].logprobs.content
    assert bytes(byte for entry in entries[:24] for byte in entry.bytes).decode().startswith(answer)
    assert all([top.token for top in entry.top_logprobs][:1] == [entry.token] for entry in entries)

    messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "Go on."}]
    second = await chat(client, messages, max_completion_tokens=1, **options)
    assert cached(second.usage) == (first.usage.total_tokens - 1) // 16 * 16 > first.usage.prompt_tokens


def test_structured_output_and_forced_tools(served):
    class Capital(pydantic.BaseModel):
        city: str
        is_in_europe: bool

    question = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
    common = {"model": SMOL_NAME, "messages": question, "temperature": 0, "max_completion_tokens": 80}
    with openai.OpenAI(base_url=served.url, api_key="unused") as client:
        assert (
            client.chat.completions.parse(response_format=Capital, **common).choices[0].message.parsed.city == "Paris"
        )
        reply = client.chat.completions.create(response_format={"type": "json_object"}, **common)
        assert isinstance(json.loads(reply.choices[0].message.content), dict)

        forced = {"tools": [CLOCK, WEATHER], "tool_choice": {"type": "function", "function": {"name": "weather"}}}
        (call,) = client.chat.completions.create(**forced, **common).choices[0].message.tool_calls
        assert (call.function.name, list(json.loads(call.function.arguments))) == ("weather", ["zone", "alert"])


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/openai.md"])
def test_the_examples_in_the_docs_run(served, page):
    text = (ROOT / page).read_text().replace("127.0.0.1:50051", served.address)
    text = text.replace("http://127.0.0.1:8000/v1", served.url)
    programs = [(sys.executable, "-c", code) for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL)]
    shell = "curl|warmroute generate" if shutil.which("curl") else "warmroute generate"
    programs += [("sh", "-ec", code) for code in re.findall(rf"```sh\n((?:{shell}).*?)```", text, re.DOTALL)]
    env = {**os.environ, "WARMROUTE_GRPC_PORT": served.address.rpartition(":")[2]}
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    outputs = [subprocess.check_output(program, text=True, env=env) for program in programs]
    assert outputs
    assert not any('"error"' in output for output in outputs)
    for promised in re.findall(r"```text\n(.*?)```", text, re.DOTALL):
        assert promised in outputs


def test_greedy_and_seeded_output_survive_a_worker_that_is_killed_in_mid_stream(served):
    """This comes last, since it leaves the cluster a worker short."""
    common = {"max_tokens": 40, "ignore_eos": True, "frequency_penalty": 0.5}
    settings = [{"temperature": 0, **common}, {"temperature": 0.9, "seed": 7, **common}]
    text = "Killed: " + TEXT * 4
    undisturbed = [served.grpc.generate(text, **options).choices[0] for options in settings]

    streams = [served.grpc.stream(text, **options) for options in settings]
    chunks = [[next(stream)] for stream in streams]
    (busy,) = [worker for worker in served.grpc.status().workers if worker.in_flight]
    port = int(busy.address.rpartition(":")[2])
    (process,) = [p for p in served.command.family() if any(c.laddr.port == port for c in p.net_connections("tcp"))]
    assert busy.in_flight == 2
    process.kill()

    for expected, stream, received in zip(undisturbed, streams, chunks, strict=True):
        received += stream
        pieces, usage = [piece for chunk in received for piece in chunk.choices], received[-1].usage
        assert [token for piece in pieces for token in piece.token_ids] == expected.token_ids
        assert "".join(piece.text for piece in pieces) == expected.text
        assert (usage.completion_tokens, usage.cached_tokens) == (40, (usage.prompt_tokens - 1) // 16 * 16)
