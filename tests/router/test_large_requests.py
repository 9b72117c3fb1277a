"""Requests that are large or costly. benchmarks/largest.py measures what they do to others."""

import asyncio
import json
import random
import threading
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web

from tests.support.chat import write_chat_model
from tests.support.cluster import GREEDY, prompt
from tests.support.models import piece_tokenizer, toy_tokenizer, write_description
from tests.support.vllm import ScriptedServer, add_bridge, add_vllm
from tests.support.waiting import until
from warmroute_host.checkpoint import Checkpoint
from warmroute_proto.link.jobs import Sample, Sampling
from warmroute_proto.token_ids import pack_ids
from warmroute_router.chat import checking
from warmroute_router.dispatch.link import open_link
from warmroute_router.errands import stop_if_abandoned
from warmroute_router.intake.prompts import Intake
from warmroute_router.limits import LARGE_BYTES
from warmroute_router.request import Prompt
from warmroute_router.text import tokenizer as tokenizer_module
from warmroute_router.text.tokenizer import TextTokenizer

HELLO = [{"role": "user", "content": "Hello"}]
PADDING = {"user": "é" * (LARGE_BYTES // 2)}


async def post(router, path, **fields):
    body = aiohttp.BytesPayload(json.dumps(fields, ensure_ascii=False).encode())
    async with aiohttp.request("POST", router.running.http_url + path, data=body) as reply:
        return reply.status, await reply.json()


def strict_tools(*schemas):
    functions = [{"name": f"f{at}", "strict": True, "parameters": schema} for at, schema in enumerate(schemas)]
    return [{"type": "function", "function": function} for function in functions]


def combinations(count):
    def either(at):
        return {
            "anyOf": [{"properties": {name: {"type": "string"}}, "required": [name]} for name in (f"a{at}", f"b{at}")]
        }

    return {"allOf": [either(at) for at in range(count)]}


PATTERNS = {"patternProperties": {f"^p{at}_.*": {"type": "string"} for at in range(400)}}


@pytest.fixture
async def router(cluster, tmp_path):
    cluster.model, _ = write_chat_model(tmp_path, max_position_embeddings=4096)
    await cluster.add_worker("w")
    return await cluster.add_router()


async def test_a_large_body_is_answered_as_a_small_one_is(router):
    for path, fields in [
        ("/v1/completions", {"prompt": prompt(0, 40), "max_tokens": 3, **GREEDY}),
        ("/v1/completions", {"prompt": [prompt(1, 40), "text", [5.0, 6]], "max_tokens": 3, **GREEDY}),
        ("/v1/completions", {"prompt": [[5, 6], [5, 2000]]}),
        ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 3, **GREEDY}),
        ("/detokenize", {"tokens": prompt(2, 40)}),
        ("/detokenize", {"tokens": [5, "6"]}),
        ("/tokenize", {"prompt": "Hello"}),
    ]:
        answers = [await post(router, path, **fields, **padding) for padding in ({}, PADDING)]
        small, large = [(status, reply.get("choices") or reply) for status, reply in answers]
        assert small == large


async def test_no_field_of_a_forwarded_request_breaks_a_link(cluster, tmp_path):
    cluster.model, _ = write_chat_model(tmp_path, max_position_embeddings=4096)
    await add_vllm(cluster, "w", bridge={"relays": True})
    router = await cluster.add_router()
    for fields, status in [(PADDING, 200), ({"priority": 2**70}, 400)]:
        assert (await post(router, "/v1/chat/completions", messages=HELLO, max_tokens=1, **fields))[0] == status
    await cluster.until_idle()


async def test_a_huge_schema_is_refused(router):
    schema = {"type": "json_schema", "json_schema": {"schema": {"description": "é" * 12_000_000}}}
    status, reply = await post(router, "/v1/chat/completions", messages=HELLO, response_format=schema)
    assert (status, reply["error"]["message"]) == (400, "response_format: the schema exceeds 8388608 bytes")


async def test_a_job_larger_than_any_request_leaves_the_link_up(cluster):
    worker, updates = await cluster.add_worker("w"), []
    async with open_link(worker.member.address) as link:
        pump = asyncio.create_task(link.pump(lambda _: None))
        link.submit(
            Prompt(pack_ids([5]), Sampling(1, grammar="a" * 72_000_000)),
            (Sample(0),),
            SimpleNamespace(on_update=updates.append),
        )
        await until(lambda: updates or pump.done())
        assert updates[0].error_field == "grammar"
        pump.cancel()


@pytest.mark.parametrize("schemas", [[PATTERNS], [combinations(9)] * 400], ids=["one", "together"])
async def test_costly_tools_are_refused(router, schemas):
    status, reply = await post(router, "/v1/chat/completions", messages=HELLO, tools=strict_tools(*schemas))
    assert status == 400
    assert "takes too long to compile" in reply["error"]["message"]


async def test_the_check_of_a_grammar_ends_when_its_caller_leaves(router, monkeypatch):
    checkers, check = [], checking._Checker.check
    monkeypatch.setattr(checking._Checker, "check", lambda self, data, _: checkers.append(self) or check(self, data, 0))
    call = asyncio.ensure_future(post(router, "/explain", messages=HELLO, tools=strict_tools(PATTERNS)))
    (checker,) = await until(lambda: checkers)  # It has been given no time limit.
    call.cancel()
    await until(lambda: not checker.is_alive)


@pytest.mark.parametrize(("path", "step"), [("/v1/completions", "_prepare_plain"), ("/tokenize", "pack")])
async def test_the_work_on_many_prompts_ends_when_their_caller_leaves(router, monkeypatch, path, step):
    calls, work, has_left, has_ended = [], getattr(Intake, step), threading.Event(), threading.Event()

    def held(*arguments, **named):
        calls.append(has_left.wait(20))
        return work(*arguments, **named)

    def watched():
        try:
            stop_if_abandoned()
        except Exception:
            has_ended.set()
            raise

    monkeypatch.setattr(Intake, step, held)
    monkeypatch.setattr("warmroute_router.intake.prompts.stop_if_abandoned", watched)
    admission = router.running.router.admission
    call = asyncio.ensure_future(post(router, path, prompt=["text"] * 1000))
    await until(lambda: admission.waiting_requests)
    call.cancel()
    await until(lambda: not admission.waiting_requests)
    has_left.set()
    await until(has_ended.is_set)
    assert len(calls) <= 1


async def test_many_prompts_are_all_answered_and_found_again(router):
    prompts = [[10 + at % 1000, 10 + at // 1000, *range(300, 318)] for at in range(600)]
    await router.client.generate(prompts[:200], max_tokens=1)
    usage = (await router.client.generate(prompts, max_tokens=1)).usage
    assert [(p.cached_tokens, p.predicted_cached_tokens) for p in usage.prompts] == [(16, 16)] * 200 + [(0, 0)] * 400


@pytest.mark.parametrize("make", [toy_tokenizer, piece_tokenizer])
def test_ids_decode_in_slices_as_they_do_whole(make, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer_module, "SLICE_TOKENS", 100)
    library, rng = make(), random.Random(0)
    ours = TextTokenizer.load(Checkpoint.describe(write_description(tmp_path, tokenizer=library), None, None))
    texts = ["".join(rng.choices(characters, k=2000)) for characters in ("aw é한🙂\n", "한", "é한🙂", " ")]
    samples = [library.encode(text).ids for text in texts]
    if make is toy_tokenizer:  # Bytes that make no characters.
        samples += [rng.choices(range(300), k=2000), [library.token_to_id("ÿ")] * 2000]
    for ids in samples:
        assert len(list(ours._find_cuts(memoryview(pack_ids(ids)).cast("I")))) >= len(ids) // 200
        assert ours.decode_packed(pack_ids(ids)) == library.decode(ids, skip_special_tokens=False)


async def test_a_chat_with_more_messages_than_the_context_has_tokens_is_not_rendered(router):
    for path in ("/v1/chat/completions", "/tokenize"):
        status, reply = await post(router, path, messages=[{"role": "user", "content": ""}] * 70_000)
        assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
        assert "70000 messages exceed the model's context of 4096 tokens" in reply["error"]["message"]


async def test_many_prompts_of_ids_are_read_as_a_few_are(router):
    prompts = [prompt(number % 3, 5) for number in range(600)]
    _, reply = await post(router, "/v1/completions", prompt=prompts, max_tokens=1, **GREEDY)
    _, few = await post(router, "/v1/completions", prompt=prompts[:3], max_tokens=1, **GREEDY)
    assert [choice["text"] for choice in reply["choices"]] == [choice["text"] for choice in few["choices"]] * 200
    status, reply = await post(router, "/v1/completions", prompt=[*prompts, [5, -1]])
    assert (status, reply["error"]["param"]) == (400, "prompt[600][1]")


async def test_a_huge_chat_reaches_its_server_whole_and_under_its_name_and_is_not_rendered(cluster, tmp_path):
    cluster.model, _ = write_chat_model(tmp_path, max_position_embeddings=4096)
    server = await ScriptedServer().start()

    async def answer(*_):
        return web.json_response({})

    server.on_request = answer
    await add_bridge(cluster, "w", server)
    router = await cluster.add_router()
    for characters, questions in [(2**23 + 1, 0), (5, 1)]:
        messages = [{"role": "user", "content": "é" * characters}]
        await post(router, "/v1/chat/completions", messages=messages, cache_salt="secret")
        _, fields = server.requests[-1]
        assert (fields["model"], fields["messages"] == messages, len(server.questions)) == ("m", True, questions)
        assert fields["cache_salt"] != "secret"
