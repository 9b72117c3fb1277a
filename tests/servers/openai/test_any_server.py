"""A server of no known kind. The replies are those of a real llama.cpp."""

import json
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web

from tests.support.other_servers import ScriptedOpenAi
from tests.support.vllm import add_bridge
from tests.support.waiting import until
from warmroute import RequestError
from warmroute_workers.bridge import bridge, supervisor

STREAMS = json.loads(Path(__file__).with_name("llama-cpp.json").read_text())


async def start(cluster, cached=lambda salt, salts: 0):
    """`cached` answers the probe, from a request's salt and the earlier ones."""
    server, salts = ScriptedOpenAi(), []

    async def answer(request, fields):
        if fields.get("stream"):
            return web.Response(text=STREAMS[request.path], content_type="text/event-stream")
        tokens = cached(fields["cache_salt"], salts)
        salts.append(fields["cache_salt"])
        return web.json_response({"usage": {"prompt_tokens": 170, "prompt_tokens_details": {"cached_tokens": tokens}}})

    server.on_request = answer
    return await add_bridge(cluster, "w", await server.start())


@pytest.mark.parametrize(
    ("cached", "words"),
    [
        (lambda salt, salts: 160 * (salt in salts), None),
        (lambda salt, salts: 160 * bool(salts), "it ignores cache_salt"),
        (lambda salt, salts: None, "may ignore cache_salt"),
    ],
)
async def test_it_is_said_at_start_unless_the_server_keeps_tenants_apart(cluster, cached, words):
    _, estimates, *warnings = (await start(cluster, cached)).member.describe().splitlines()
    assert "predictions are estimates" in estimates
    assert [words in warning for warning in warnings] == [True] * bool(words)


@pytest.mark.parametrize("path", STREAMS)
async def test_a_request_goes_whole_and_its_stream_is_billed_by_the_servers_counts(cluster, path):
    server = (await start(cluster)).server
    router = await cluster.add_router()
    text = "When does the ferry leave? " * 20
    name = {"/v1/completions": "prompt", "/v1/responses": "input"}.get(path)
    body = {name: text} if name else {"messages": [{"role": "user", "content": text}]}
    body |= {"model": "m", "stream": True, "mirostat": 2}
    if path.endswith("completions"):
        body["stream_options"] = {"include_usage": True}
    for _ in range(2):
        async with aiohttp.request("POST", router.running.http_url + path, json=body) as reply:
            stream = await reply.text()
        assert server.requests[-1][1] == body
    events = [json.loads(line[5:]) for line in stream.splitlines() if line.startswith("data: {")]
    usage = [usage for event in events if (usage := event.get("response", event).get("usage"))][-1]
    (used,) = usage["prompts"]
    assert used["prompt_tokens"] == (6 if path == "/v1/completions" else 15)
    assert used["cached_tokens"] is not None
    assert used["predicted_cached_tokens"] > 0
    totals = router.running.router.status().totals
    assert (totals.prompts, totals.placed_by_messages, totals.mispredictions) == (2, 2, 0)


async def test_token_ids_over_grpc_are_refused_with_the_cause(cluster):
    await start(cluster)
    with pytest.raises(RequestError, match="only whole requests"):
        await (await cluster.add_router()).client.generate([[5, 6]])


async def test_a_server_that_comes_back_as_another_kind_is_found_out_again(cluster, monkeypatch):
    monkeypatch.setattr(bridge, "_POLL_SECONDS", 0.05)
    monkeypatch.setattr(supervisor, "_RETRY_SECONDS", 0.02)
    server = (await start(cluster)).server
    router = await cluster.add_router()
    assert router.workers["w"].engine == "openai"
    server.is_vllm, server.is_healthy = True, False
    await until(lambda: not router.workers)
    server.is_healthy = True
    await until(lambda: [worker.engine for worker in router.workers.values()] == ["vllm"])
