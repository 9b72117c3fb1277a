"""Completions on vLLM servers: what the servers are sent, and that their own fields work as without a router."""

import asyncio
import gzip
import json

import aiohttp
import pytest
from aiohttp import web

from tests.support.cluster import collect, prompt
from tests.support.completion_cases import RECORDINGS, SCHEMA, complete, gist, roughly
from tests.support.models import TOY_EOS, write_description
from tests.support.observing import read_records, scrape, token_sums
from tests.support.smol import SMOL
from tests.support.vllm import ScriptedServer, add_bridge, add_vllm, completion_stream, event_stream, open_event_stream
from tests.support.waiting import until
from warmroute import RequestError
from warmroute_host.checkpoint import Checkpoint

TEXT = "hi"
CLOCK = {"type": "function", "function": {"name": "clock"}}


async def start(cluster, name="w", *, version=None, relays=False):
    server = await ScriptedServer().start()
    server.version = version
    await add_bridge(cluster, name, server, relays=relays)
    return server


async def post(router, **fields):
    async with aiohttp.request("POST", f"{router.running.http_url}/v1/completions", json=fields) as response:
        return response.status, await response.json()


async def test_replies_are_those_that_real_servers_gave_without_a_router(cluster, tmp_path):
    tokenizer = Checkpoint.open(SMOL).load_tokenizer()
    cluster.model = write_description(tmp_path, tokenizer=tokenizer, vocab_size=49_158, eos_token_id=2)
    server = await start(cluster)
    url = (await cluster.add_router()).running.http_url
    recordings = {
        path.name: json.loads(gzip.decompress(path.read_bytes())) for path in RECORDINGS.glob("completions-*")
    }
    assert len(recordings) >= 2
    for file, cases in recordings.items():
        for name, case in cases.items():

            async def replay(_request, fields, calls=case["calls"]):
                call = next((call for call in calls if call["body"] == fields), None)
                if call is None:
                    return web.Response(status=400, text=f"the recording has no call with {fields}")
                return web.Response(text=call["reply"], content_type=call["content_type"])

            server.on_request = replay
            assert gist(await complete(url, case["fields"]), case["fields"]) == roughly(case["expected"]), (file, name)


@pytest.mark.parametrize("relays", [False, True], ids=["direct", "relayed"])
async def test_what_a_server_is_sent(cluster, relays):
    server = await start(cluster, relays=relays)
    router = await cluster.add_router()

    async def sent(**fields):
        status, reply = await post(router, prompt=TEXT, **fields)
        assert status == 200, reply
        return server.requests[-1][1]

    assert not {"seed", "priority", "min_p"} & (await sent()).keys()
    assert [(await sent(seed=seed)).get("seed") for seed in (0, -1)] == [0, None]
    assert (await sent(logit_bias={"5": -1000}))["logit_bias"] == {"5": -100}
    assert [(await sent(priority=given))["priority"] for given in (-2, 2**40)] == [-2, 2**31 - 1]
    assert (await sent(repetition_detection={"min_count": 3}))["repetition_detection"] == {"min_count": 3}
    assert (await sent(stop_token_ids=list(range(100, 400))))["stop_token_ids"] == [*range(273, 400), TOY_EOS]

    schema = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
    settings = {"disable_any_whitespace": True}
    assert (await sent(**schema, structured_outputs=settings))["structured_outputs"] == {**settings, "json": SCHEMA}
    tag = {"type": "structural_tag", "format": {"type": "any_text"}}
    assert (await sent(response_format=tag))["response_format"] == tag
    await router.client.generate(TEXT, json_schema=SCHEMA)
    assert server.requests[-1][1]["structured_outputs"] == {"json": SCHEMA}

    count = len(server.requests)
    for fields, param in [
        ({"vllm_xargs": {"kv_transfer_params": ""}}, "kv_transfer_params"),
        ({"vllm_xargs": {"kv_cache_report_mode": "full"}}, "kv_cache_report_mode"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        ({"truncate_prompt_tokens": -2}, "truncate_prompt_tokens"),
        ({"structured_outputs": "a"}, "structured_outputs"),
        ({"prompt": [TEXT] * 200, "bad_words": ["x" * 10**5]}, "bad_words"),
        ({"suffix": "end", "echo": True}, "suffix"),
        ({"prompt_embeds": "AAAA"}, "prompt_embeds"),
    ]:
        status, reply = await post(router, **{"prompt": TEXT, **fields})
        assert (status, reply["error"]["param"]) == (400, param)
    assert len(server.requests) == count


async def test_a_prompt_with_a_suffix_runs_as_the_server_renders_it(cluster):
    server = await start(cluster)
    router = await cluster.add_router()
    server.on_question = lambda *_: asyncio.sleep(0, web.json_response([{"token_ids": [10, 11, 12]}]))
    _, reply = await post(router, prompt="def f(", suffix="): pass")
    assert (server.questions[-1]["prompt"], server.questions[-1]["suffix"]) == ("def f(", "): pass")
    assert (server.requests[-1][1]["prompt"], reply["usage"]["prompt_tokens"]) == ([10, 11, 12], 3)
    assert "suffix" not in server.requests[-1][1]

    server.on_question = None
    _, reply = await post(router, prompt="def f(", suffix="): pass")
    assert "--enable-scale-out" in reply["error"]["message"]


async def test_a_grammar_is_kept_from_a_server_that_could_die_of_it(cluster, chat_tokenizer):
    old = await start(cluster, "old", version="0.25.1")
    router = await cluster.add_router()
    chat = {"messages": [{"role": "user", "content": TEXT}]}
    forced = {**chat, "tools": [CLOCK], "tool_choice": "required"}
    with pytest.raises(RequestError, match=r"tools: .* older than vLLM 0\.26"):
        await router.client.generate(forced)
    assert any("upgrade it to 0.26" in note for note in router.workers["old"].vllm.notes)

    new = await start(cluster, "new", version="0.26.0")
    for _ in range(3):
        assert (await router.client.generate(forced)).usage.prompts[0].worker == "new"
    assert not old.requests

    async def fail(*_):
        return event_stream(json.dumps({"error": {"message": "Internal server error", "code": 500}}))

    new.on_request = fail
    with pytest.raises(RequestError, match=r"structured-outputs-config\.backend guidance"):
        await router.client.generate(forced)


async def test_scores_come_from_a_server_that_omits_them_beside_token_ids(cluster):
    async def answer_as_0_36(_request, fields):
        token_ids = [7] if fields["return_token_ids"] else [*fields["prompt"], 7]
        logprobs = {
            "tokens": [f"token_id:{token}" for token in token_ids],
            "token_logprobs": [-token / 10 for token in token_ids],
            "top_logprobs": [{}] * len(token_ids),
        }
        ids = {"token_ids": [7]} if fields["return_token_ids"] else {}
        return event_stream(json.dumps({"choices": [{"logprobs": logprobs, "finish_reason": "length", **ids}]}))

    (await start(cluster)).on_request = answer_as_0_36
    _, reply = await post(await cluster.add_router(), prompt=[4, 5, 6], echo=True, logprobs=0, max_tokens=1)
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == [None, -0.5, -0.6, -0.7]


@pytest.mark.parametrize("relays", [False, True], ids=["direct", "relayed"])
async def test_a_fifth_stop_string_ends_the_call_at_once_and_the_count_is_still_known(cluster, relays):
    server = await start(cluster, relays=relays)
    router = await cluster.add_router()
    (token_ids,) = await router.client.tokenize("ab!cd")

    async def answer(request, fields):
        if fields["max_tokens"] == 1:
            return completion_stream([7], 96)
        await open_event_stream(request, {"choices": [{"token_ids": token_ids}]})
        return await asyncio.Future()  # It knows no reason to stop.

    server.on_request = answer
    _, reply = await post(router, prompt=prompt(0, 100), max_tokens=500, stop=["1", "2", "3", "4", "!"])
    usage = reply["usage"]
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == ("ab", "stop")
    assert (usage["completion_tokens"], usage["prompt_tokens_details"]["cached_tokens"]) == (3, 96)
    request, fields = server.requests[-1]
    assert fields["stop"] == ["1", "2", "3", "4"]
    await until(lambda: request.transport is None)
    await cluster.until_idle()


async def test_a_warm_prompt_is_predicted_by_what_runs_of_it(cluster):
    await add_vllm(cluster, "w")
    router = await cluster.add_router()
    token_ids = prompt(0, 100)
    await post(router, prompt=token_ids)
    await post(router, prompt=token_ids[-40:])

    async def predicted(path="/explain", **fields):
        url = router.running.http_url + path
        async with aiohttp.request("POST", url, json={"prompt": token_ids, **fields}) as response:
            reply = await response.json()
        return reply.get("tokens") or reply["prompts"][0]["workers"][0]["predicted_cached_tokens"]

    assert await predicted(min_p=0.1) == 96
    assert await predicted(truncate_prompt_tokens=40) == 32
    assert await predicted(truncate_prompt_tokens=70, truncation_side="right") == 64
    assert await predicted("/tokenize", truncate_prompt_tokens=40) == token_ids[-40:]
    # vLLM computes every token of a prompt that it scores.
    assert await predicted(prompt_logprobs=0) == 0
    assert await predicted(echo=True, logprobs=0, score_from=90) == 0


async def test_the_servers_context_counts_and_not_the_configs(cluster, tmp_path):
    cluster.model = write_description(tmp_path, max_position_embeddings=256)
    server = await ScriptedServer().start()
    server.models = {"data": [{"id": "m", "max_model_len": 8192}]}
    await add_bridge(cluster, "w", server)

    async def answer(_request, fields):
        return completion_stream([7] * fields["max_tokens"], 0)

    server.on_request = answer
    router = await cluster.add_router()
    _, reply = await post(router, prompt="x" * 7000, max_tokens=300, ignore_eos=True)
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (7000, 300)
    _, reply = await post(router, prompt="x" * 300_000, max_tokens=1, truncate_prompt_tokens=-1)
    assert reply["usage"]["prompt_tokens"] == 8191
    _, reply = await post(router, prompt="x" * 300_000)
    assert "context of 8192" in reply["error"]["message"]


@pytest.mark.parametrize("front", ["http", "grpc"])
async def test_metrics_and_log_agree_when_one_of_two_prompts_loses_its_server(cluster, tmp_path, front):
    servers = [await start(cluster, name) for name in "ab"]
    log = tmp_path / "usage.jsonl"
    router = await cluster.add_router(usage_log=str(log))
    prompts = [prompt(0, 100), prompt(1, 100)]
    for server in servers:

        async def answer(request, fields, server=server):
            if fields["prompt"] != prompts[1]:
                return completion_stream([70], 96)
            await open_event_stream(request, {"choices": [{"token_ids": [68]}]})
            server.is_healthy = False
            request.transport.close()
            return await asyncio.Future()

        server.on_request = answer
    if front == "http":
        await post(router, prompt=prompts)
    else:
        await collect(router.client.stream(prompts))
    (record,) = await read_records(log, 1)
    assert (record["outcome"], record["cached_tokens"]) == ("ok", None)
    assert [used["cached_tokens"] for used in record["prompts"]] == [96, None]
    assert (await scrape(router)).token_sums == token_sums([record]) == (200, 0, 3)

    for server in servers:
        server.on_request = lambda *_: asyncio.sleep(0, completion_stream([70], 96))
    await post(router, prompt=prompts)
    assert (await scrape(router)).token_sums == token_sums(await read_records(log, 2)) == (400, 192, 5)


async def test_a_prompt_is_billed_if_its_caller_leaves_during_the_servers_prefill(cluster, tmp_path):
    server = await start(cluster)
    server.on_request = lambda *_: asyncio.Future()
    log = tmp_path / "usage.jsonl"
    router = await cluster.add_router(usage_log=str(log))
    call = asyncio.create_task(post(router, prompt=prompt(0, 100)))
    await until(lambda: server.requests)
    call.cancel()
    (record,) = await read_records(log, 1)
    assert (record["outcome"], record["prompt_tokens"], record["cached_tokens"]) == ("cancelled", 100, None)
    assert (await scrape(router)).token_sums == (100, 0, 0)
