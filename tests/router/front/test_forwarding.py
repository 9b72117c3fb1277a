"""Chat, Responses and Messages on their way to vLLM servers and back."""

import asyncio
import json
from contextlib import AsyncExitStack

import aiohttp
import anthropic
import openai
import pytest
from aiohttp import web

from tests.support.chat import write_chat_model
from tests.support.vllm import ScriptedServer, add_bridge, add_vllm, event_stream
from tests.support.waiting import until
from warmroute_proto.link.outline import outline_of
from warmroute_proto.link.sse import EventSplitter, split_event
from warmroute_router.tenants import ApiKey, Tenant

PATHS = ["/v1/chat/completions", "/v1/responses", "/v1/messages"]
SCHEMA = {"type": "object", "properties": {"zone": {"type": "string"}}}
SYSTEM = "You are a careful agent. " * 8
HELLO = {"messages": [{"role": "user", "content": "hello"}], "input": "hello", "max_tokens": 4}


@pytest.fixture(autouse=True)
def chat_model(cluster, tmp_path):
    cluster.model, _ = write_chat_model(tmp_path, max_position_embeddings=16384)


@pytest.fixture(params=[False, True], ids=["direct", "relayed"])
async def scripted(cluster, request):
    server = await ScriptedServer().start()
    await add_bridge(cluster, "w", server, api_key="the server's", relays=request.param)
    return server


async def post(router, path, headers=None, **fields):
    async with aiohttp.request("POST", router.running.http_url + path, json=fields, headers=headers) as response:
        return response.status, await response.text()


async def chat_turn(clients, history, text, image, stream):
    content = [{"type": "text", "text": text}, *([{"type": "image_url", "image_url": {"url": image}}] if image else [])]
    history.append({"role": "user", "content": content})
    options = {"model": "toy", "messages": [{"role": "system", "content": SYSTEM}, *history], "max_tokens": 3}
    options["tools"] = [{"function": {"parameters": SCHEMA, "name": "weather"}, "type": "function"}]
    if stream:
        chunks = await clients[0].chat.completions.create(
            **options, stream=True, stream_options={"include_usage": True}
        )
        *chunks, last = [chunk async for chunk in chunks]
        answer, usage = "".join(chunk.choices[0].delta.content for chunk in chunks), last.usage
    else:
        reply = await clients[0].chat.completions.create(**options)
        answer, usage = reply.choices[0].message.content, reply.usage
    history.append({"role": "assistant", "content": answer})
    return usage.prompts[0]


async def response_turn(clients, history, text, image, stream):
    content = [{"type": "input_text", "text": text}, *([{"type": "input_image", "image_url": image}] if image else [])]
    history.append({"role": "user", "content": content})
    options = {"model": "toy", "instructions": SYSTEM, "input": history, "max_output_tokens": 3}
    options["tools"] = [{"type": "function", "name": "weather", "parameters": SCHEMA}]
    if stream:
        *_, last = [event async for event in await clients[0].responses.create(**options, stream=True)]
    reply = last.response if stream else await clients[0].responses.create(**options)
    history += [item.model_dump(exclude_none=True) for item in reply.output]
    history.append({"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{}"})
    history.append({"type": "function_call_output", "call_id": "c", "output": "sunny"})
    return reply.usage.prompts[0]


async def message_turn(clients, history, text, image, stream):
    """As Claude Code does it: a billing line that changes, and a cache mark that moves to the newest message."""
    picture = [{"type": "image", "source": {"type": "url", "url": image}}] if image else []
    marked = {
        "role": "user",
        "content": [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}, *picture],
    }
    billing = f"x-anthropic-billing-header: cc_version=2; cch={hash(text)};"
    system = [{"type": "text", "text": part} for part in (billing, SYSTEM)]
    options = {"model": "toy", "system": system, "messages": [*history, marked], "max_tokens": 3}
    options["tools"] = [{"name": "weather", "input_schema": SCHEMA}]
    if stream:
        events = [event async for event in await clients[1].beta.messages.create(**options, stream=True)]
        answer, usage = "".join(e.delta.text for e in events if e.type == "content_block_delta"), events[-2].usage
    else:
        reply = await clients[1].messages.create(**options)
        answer, usage = reply.content[0].text, reply.usage
    call = {"type": "tool_use", "id": "c", "name": "weather", "input": {"zone": "north"}}
    history.append(marked if image else {"role": "user", "content": text})
    history.append({"role": "assistant", "content": [{"type": "text", "text": answer}, call]})
    history.append({"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "sunny"}]})
    return usage.prompts[0]


@pytest.mark.parametrize("case", ["same rendering", "other rendering", "image"])
async def test_follow_up_turns_return_to_their_server_through_either_router(cluster, case):
    for name in ("a", "b", "c"):
        await add_vllm(
            cluster, name, server={"preamble": "Today is Friday.\n" * (case == "other rendering")}, cache_tokens=2**18
        )
    routers = [await cluster.add_router() for _ in range(2)]
    async with AsyncExitStack() as stack:
        settings = {"api_key": "unused", "max_retries": 0}
        clients = [
            (
                await stack.enter_async_context(openai.AsyncOpenAI(base_url=f"{url}/v1", **settings)),
                await stack.enter_async_context(anthropic.AsyncAnthropic(base_url=url, **settings)),
            )
            for url in (router.running.http_url for router in routers)
        ]

        first_turns = asyncio.Barrier(7)

        async def converse(take_turn, number):
            history, turns = [], []
            for turn in range(4):
                # A history that is shorter than one image would rightly lose to a shorter queue.
                text = f"{take_turn.__name__} {number}, turn {turn}. " + "Please look at this. " * (3 if turn else 400)
                image = f"data:image/png;base64,{number}{'A' * 4000}" if (case, turn) == ("image", 1) else None
                turns.append(await take_turn(clients[(number + turn) % 2], history, text, image, stream=number % 2))
                if not turn:  # A follow-up may rightly leave a server where others' cold prompts are still queued.
                    await first_turns.wait()
            return turns

        for take_turn in (chat_turn, response_turn, message_turn):
            conversations = await asyncio.gather(*(converse(take_turn, number) for number in range(7)))
            follow_ups = [(turn, turns[at]) for turns in conversations for at, turn in enumerate(turns[1:])]
            returned = [turn for turn, before in follow_ups if turn["worker"] == before["worker"]]
            assert len({turns[0]["worker"] for turns in conversations}) > 1
            assert len(returned) == len(follow_ups), take_turn.__name__
            assert all(turn["cached_tokens"] > 8400 and turn["predicted_cached_tokens"] > 2100 for turn in returned)
            if case != "image":
                assert all(turn["predicted_cached_tokens"] == turn["cached_tokens"] for turn in returned)

    statuses = [await router.client.status() for router in routers]
    assert not any(worker.vllm.placed_by_messages for worker in statuses[0].workers)
    assert sum(status.totals.prompts for status in statuses) == 84
    assert (sum(status.totals.placed_by_messages for status in statuses) > 0) == (case == "image")
    await cluster.until_idle()


@pytest.mark.parametrize("path", [*PATHS, "/v1/messages/count_tokens"])
async def test_a_request_goes_whole_but_for_its_salt_model_and_credentials(cluster, scripted, path):
    async def answer(*_):
        return web.json_response({"new": [1.5, None]})

    scripted.on_request = answer
    router = await cluster.add_router(api_keys=(ApiKey(Tenant("acme", "acme"), "the caller's"),))
    fields = {"messages": [{"role": "critic", "content": [{"type": "hologram"}]}], "reasoning_effort": "?", "z": None}
    headers = {"x-api-key": "the caller's", "anthropic-beta": "b"}
    for salt in ({"cache_salt": "raw"}, {}):
        status, body = await post(router, f"{path}?beta=true", headers, model="alias", **salt, **fields)
        assert (status, json.loads(body)) == (200, {"new": [1.5, None]})
    (request, first), (_, second) = scripted.requests
    assert len({first.pop("cache_salt"), second.pop("cache_salt"), "raw"}) == 3
    assert first == second == {"model": "m", **fields}
    assert (request.path_qs, request.headers["anthropic-beta"]) == (f"{path}?beta=true", "b")
    assert (request.headers["authorization"], request.headers.get("x-api-key")) == ("Bearer the server's", None)
    assert (await post(router, path, **fields))[0] == 401


@pytest.mark.parametrize("path", PATHS)
async def test_refusals_name_their_field_and_upstream_errors_pass_unchanged(cluster, scripted, path):
    async def refuse(*_):
        return web.Response(status=422, text="not like this")

    scripted.on_request = refuse
    router = await cluster.add_router()
    for fields, status, name in [
        ({"previous_response_id": "resp_1"}, 400, "previous_response_id"),
        ({"vllm_xargs": {"kv_cache_report_mode": "full"}}, 400, "kv_cache_report_mode"),
        ({"kv_transfer_params": {"do_remote_prefill": True}}, 400, "kv_transfer_params"),
        ({"vllm_xargs": {"kv_transfer_params": {"prompt_token_ids": [1]}}}, 400, "kv_transfer_params"),
        ({"ec_transfer_params": {"peer_host": "127.0.0.1"}}, 400, "ec_transfer_params"),
        ({"model": 5}, 400, "model"),
        ({"n": 129}, 400, "n"),
        ({"cache_salt": 5}, 400, "cache_salt"),
        ({"model": "other"}, 404, "model"),
    ]:
        got, body = await post(router, path, **HELLO, **fields)
        assert (got, json.loads(body)["error"]["message"].partition(":")[0]) == (status, name)
        assert (json.loads(body).get("type") == "error") == (path == "/v1/messages")
    assert not scripted.requests
    assert await post(router, path, **HELLO, stream=True) == (422, "not like this")


async def test_a_completion_leaves_its_transfer_fields_at_the_router(cluster, scripted):
    router = await cluster.add_router()
    status, _ = await post(router, "/v1/completions", prompt="hi", kv_transfer_params={"do_remote_prefill": True})
    ((_, sent),) = scripted.requests
    assert (status, "kv_transfer_params" in sent) == (200, False)


@pytest.mark.parametrize("path", PATHS)
async def test_a_field_is_refused_only_where_a_server_would_act_on_it(cluster, scripted, path):
    async def answer(*_):
        return web.json_response({})

    scripted.on_request = answer
    router = await cluster.add_router()
    assert (await post(router, path, **HELLO, kv_transfer_params=None, background=False))[0] == 200
    assert (await post(router, path, **HELLO, background=True))[0] == (400 if path == "/v1/responses" else 200)


async def test_without_its_servers_a_model_is_unavailable_and_not_unknown(cluster, scripted):
    router = await cluster.add_router()
    scripted.is_healthy = False
    await until(lambda: not router.workers)
    for path in PATHS:
        assert (await post(router, path, **HELLO, model="m"))[0] == 503
    assert (await post(router, "/v1/completions", prompt="hi", model="m"))[0] == 503
    assert (await post(router, PATHS[0], **HELLO, model="other"))[0] == 404


async def test_a_chat_stream_is_always_counted_but_shows_usage_only_if_asked(cluster, scripted):
    chunk = '{"choices": [{"delta": {"content": "\\"usage\\""}}], "usage": null}'

    async def answer(*_):
        usage = {"prompt_tokens": 40, "prompt_tokens_details": {"cached_tokens": 32}}
        return event_stream(chunk, json.dumps({"choices": [], "usage": usage}), "[DONE]")

    scripted.on_request = answer
    router = await cluster.add_router()
    assert await post(router, PATHS[0], **HELLO, stream=True) == (200, f"data: {chunk}\n\ndata: [DONE]\n\n")
    assert scripted.requests[0][1]["stream_options"]["include_usage"]
    assert (await router.client.status()).totals.cached_tokens == 32


async def test_a_caller_who_leaves_aborts_the_request_and_an_unstreamed_one_does_not_count_as_prefill(cluster):
    worker = await add_vllm(cluster, "w")
    router = await cluster.add_router()
    fields = {"messages": [{"role": "user", "content": SYSTEM}], "ignore_eos": True}
    caller = asyncio.create_task(post(router, PATHS[0], **fields))
    await until(lambda: (router.workers["w"].in_flight, router.workers["w"].queued_prefill_tokens) == (1, 0))
    caller.cancel()
    await cluster.until_idle()
    assert worker.gate.steps < 3000


@pytest.mark.parametrize("stream", [False, True])
async def test_an_answered_request_does_not_count_as_prefill_while_its_events_are_awaited(
    cluster, scripted, monkeypatch, stream
):
    async def answer(*_):
        return event_stream('{"choices": []}', "[DONE]") if stream else web.json_response({"choices": []})

    monkeypatch.setattr("warmroute_workers.bridge.mirror.rank_cache._EVENT_SECONDS", 600)
    monkeypatch.setattr("warmroute_router.dispatch.server_link.HOLD_SECONDS", 600)
    monkeypatch.setattr("warmroute_workers.bridge.jobs._UNTIMED_TOKENS_PER_SECOND", 0.01)
    scripted.on_request = answer
    routers = [await cluster.add_router() for _ in range(2)]
    caller = asyncio.create_task(
        post(routers[0], PATHS[0], messages=[{"role": "user", "content": SYSTEM}], stream=stream)
    )
    await until(
        lambda: all((r.workers["w"].in_flight, r.workers["w"].queued_prefill_tokens) == (1, 0) for r in routers)
    )
    assert scripted.requests
    caller.cancel()
    await cluster.until_idle()


def test_an_outline_tells_images_apart_and_does_not_grow_with_their_data():
    first, second = (
        outline_of(
            {"messages": [{"role": "user", "content": [{"type": "image", "source": {"data": letter * 10**6}}]}]}, 10**6
        )
        for letter in "ab"
    )
    assert first != second
    assert len(first) < 4096


def test_an_outline_ends_after_a_bounded_number_of_values():
    def outline(padding, last):
        return outline_of({"messages": [{"content": "a", "extra": [[]] * padding}, {"content": last}]}, 10**6)

    assert outline(1000, "b") != outline(1000, "c")
    assert outline(10**6, "b") == outline(10**6, "c")


async def test_a_reply_of_several_mebibytes_comes_back_whole(cluster, scripted):
    reply = {"choices": [{"message": {"content": "é" * 2**21}}], "usage": {"prompt_tokens": 9, "completion_tokens": 4}}

    async def answer(request, fields):
        return web.json_response(reply)

    scripted.on_request = answer
    status, text = await post(await cluster.add_router(), PATHS[0], **HELLO)
    assert (status, json.loads(text)["choices"]) == (200, reply["choices"])


@pytest.mark.parametrize("step", [1, 1000])
def test_events_are_read_however_they_are_cut(step):
    stream, splitter = b": note\n\nevent: a\r\ndata: 1\r\n\r\ndata:2\n\ndata: half", EventSplitter()
    events = [event for at in range(0, len(stream), step) for event in splitter.push(stream[at : at + step])]
    assert [split_event(event) for event in events] == [(b": note", b""), (b"event: a\n", b"1"), (b"", b"2")]
