"""Seeded mutations of what callers forward, and of what a vLLM server sends back. No 500, hang or crash may come."""

import asyncio
import json
import logging
import random
from collections import Counter

import aiohttp
import msgspec
import pytest
from aiohttp import web

from tests.faults.mutations import damaged, mutated
from tests.support.chat import CLOCK, write_chat_model
from tests.support.cluster import prompt
from tests.support.vllm import ScriptedServer, add_bridge, event_stream, removed, stored
from tests.support.waiting import until

COMMON = {"model": "toy", "cache_salt": "s", "priority": 1, "max_tokens": 4, "chat_template_kwargs": {"a": True}}
FUNCTION = {"name": "clock", "description": "The time.", "strict": True}
SCHEMA = {"type": "object", "properties": {"zone": {"type": "string"}}}
TEXT = {"type": "text", "text": "x-anthropic-billing-header: cch=1\nBe brief.", "cache_control": {"type": "ephemeral"}}
CALL = {"id": "c", "type": "function", "function": {"name": "clock", "arguments": '{"zone": "north"}'}}
CHAT = {
    "messages": [
        {"role": "system", "content": [TEXT]},
        {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning": "hm"},
        {"role": "tool", "content": "noon", "tool_call_id": "c"},
    ],
    "tools": [CLOCK],
    "n": 2,
    "stream_options": {"include_usage": False},
    "vllm_xargs": {"a": 1},
}
RESPONSE = {
    "instructions": "Be brief.",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "When?"}]},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "hm"}]},
        {"type": "function_call", "call_id": "c", **CALL["function"]},
        {"type": "function_call_output", "call_id": "c", "output": "noon"},
    ],
    "tools": [{"type": "function", **FUNCTION, "parameters": SCHEMA}],
    "reasoning": {"effort": "low"},
}
MESSAGE = {
    "system": [TEXT],
    "messages": [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "clock", "input": {"zone": "n"}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [TEXT]}, TEXT]},
    ],
    "tools": [{**FUNCTION, "input_schema": SCHEMA}],
}
IMAGE = {"messages": [{"role": "user", "content": [{"type": "image", "source": {"data": "AAAA"}}]}]}
REQUESTS = [
    ("/v1/chat/completions", CHAT),
    ("/v1/responses", RESPONSE),
    ("/v1/messages?beta=true", MESSAGE),
    ("/v1/messages", IMAGE),
    ("/v1/messages/count_tokens", MESSAGE),
]
USAGE = {"prompt_tokens": 40, "prompt_tokens_details": {"cached_tokens": 32}, "cache_read_input_tokens": 32}
REPLIES = [{"choices": [], "usage": USAGE}, {"type": "response.completed", "response": {"usage": USAGE}}]
ENDINGS = {
    "/v1/chat/completions": [json.dumps(REPLIES[0]), "[DONE]"],
    "/v1/responses": [json.dumps(REPLIES[1])],
    "/v1/messages": [
        json.dumps({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"input_tokens": 40}}),
        json.dumps({"type": "message_stop"}),
    ],
}
"""A stream that lacks its end is an error of the server's."""

FULL = {"group_idx": 0, "kv_cache_spec_kind": "full_attention"}
WINDOW = {"group_idx": 1, "kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 8}
EVENTS = [
    stored([1, 2], prompt(0, 8), block_size=4, extra_keys=[["salt"], None], **FULL),
    stored([3], [5, 6, 7, 8], 2, block_size=4, lookahead_token_ids=None, **FULL),
    stored([2], prompt(0, 8), block_size=4, **WINDOW),
    stored([4], [5, 6], 9, block_size=2, group_idx=2, kv_cache_spec_kind="mamba"),
    *({**removed(), "block_hashes": [name], "group_idx": group} for name, group in [(3, 0), (2, 1), (1, 0)]),
]


@pytest.fixture
async def server(cluster, tmp_path, caplog):
    cluster.model, _ = write_chat_model(tmp_path, max_position_embeddings=4096)
    server = await ScriptedServer('vllm:cache_config_info{block_size="4",num_gpu_blocks="4096"} 1.0').start()
    yield server
    await cluster.until_idle()
    assert [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []


def spoiled(rng, value, encode):
    try:
        return damaged(rng, encode(value)) if rng.random() < 0.15 else encode(mutated(rng, value))
    except (OverflowError, UnicodeError):  # No message can hold that value.
        return damaged(rng, encode(value))


def to_json(value):
    return json.dumps(value).encode()


async def test_forwarded_requests_and_their_replies(cluster, server, pytestconfig):
    rng, statuses = random.Random(pytestconfig.getoption("fault_seed")), Counter()

    async def answer(request, fields):
        data = spoiled(rng, rng.choice(REPLIES), to_json)
        if not fields.get("stream"):
            return web.Response(body=data)
        return event_stream(data.decode(errors="replace"), *ENDINGS.get(request.path, ()))

    server.on_request = answer
    await add_bridge(cluster, "w", server)
    async with aiohttp.ClientSession((await cluster.add_router()).running.http_url) as http:
        for _ in range(pytestconfig.getoption("fault_requests")):
            path, good = rng.choice(REQUESTS)
            body = spoiled(rng, {**good, **COMMON, "stream": rng.random() < 0.5}, to_json)
            async with asyncio.timeout(60), http.post(path, data=body) as reply:
                text = await reply.read()
            assert reply.status in (200, 400, 404), (body, text)
            assert b"server_error" not in text, (body, text)
            assert b"api_error" not in text, (body, text)
            statuses[reply.status] += 1
    assert min(statuses[200], statuses[400]) > statuses.total() / 20


async def test_events(cluster, server, pytestconfig):
    rng = random.Random(pytestconfig.getoption("fault_seed"))
    worker, router = await add_bridge(cluster, "w", server), await cluster.add_router()
    await server.until_subscribed()

    async def matched():
        workers = (await router.client.explain([prompt(1, 9)])).prompts[0].workers
        return workers[0].matched_tokens

    for _ in range(pytestconfig.getoption("fault_requests") // 30):
        for _ in range(100):
            events = rng.sample(EVENTS, rng.randint(1, 4))
            await server.publish(spoiled(rng, [0.0, events, 0], msgspec.msgpack.encode))
        await worker.until_published()
        await server.restart_publisher()  # A store that looks right may have taught the bridge a wrong layout.
        await server.until_subscribed()
        await worker.until_published()
    await server.publish([stored([1, 2], prompt(1, 8), block_size=4)])
    await until(lambda: router.workers["w"].vllm.malformed_events > 100)
    await until(matched)
