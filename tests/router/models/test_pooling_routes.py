"""Embeddings, reranking and scores."""

import asyncio
import json

import pytest
from aiohttp import web

from tests.support.fleets import name_of
from tests.support.waiting import until
from warmroute_host.settings import ModelEntry, Settings
from warmroute_router.tenants import ApiKey


async def embedder(fleet, vector=(0.6, 0.8), on_work=None):
    server = await fleet.scripted("embed")
    server.asked = []

    async def answer(_request, fields):
        server.asked.append(fields)
        if on_work and "user" in fields:
            await on_work()
        return web.json_response({"data": [{"embedding": vector}], "usage": {"prompt_tokens": 7, "total_tokens": 7}})

    server.on_pooling = server.on_request = answer
    return server


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/rerank", "/v2/rerank", "/rerank", "/v1/score", "/score"])
async def test_a_request_passes_whole_and_is_billed(fleet, tmp_path, path):
    server = await embedder(fleet)
    settings = Settings(models={"embed": ModelEntry(("text-embedding-*",))})
    log = tmp_path / "usage.jsonl"
    await fleet.start(server, settings=settings, usage_log=str(log), api_keys=(ApiKey.parse("search=secret"),))
    await fleet.until_serving(embed=[server])
    fleet.http.headers["Authorization"] = "Bearer secret"
    fields = {"input": ["more than the context " * 400, [1, 2]], "dimensions": 2}
    status, reply = await fleet.post(path, model="text-embedding-3-small", **fields)
    assert (status, reply["data"], reply["usage"]["prompt_tokens"]) == (200, [{"embedding": [0.6, 0.8]}], 7)
    assert server.asked[-1].pop("cache_salt")
    assert server.asked[-1] == {"model": "embed", **fields}
    record = json.loads(await until(log.read_text))
    assert (record["model"], record["key_name"], record["outcome"]) == ("embed", "search", "ok")
    assert (record["prompt_tokens"], record["completion_tokens"]) == (7, 0)
    assert fleet.router.status().workers[0].vllm.notes == []
    named = {"content": [{"type": "image_url", "uuid": "shared"}]}
    assert (await fleet.post(path, model="embed", documents=[named]))[0] == 400


async def test_requests_spread_by_load_and_a_server_with_other_weights_stays_out(fleet, caplog):
    may_end = asyncio.Event()
    servers = [await embedder(fleet, on_work=may_end.wait) for _ in range(3)]
    await fleet.start(*servers)
    stranger = await embedder(fleet, (0.8, -0.6))
    fleet.relist(*servers, stranger)
    await until(lambda: f"cannot use vLLM at {stranger.url}" in caplog.text)
    await fleet.until_serving(embed=servers)
    requests = [fleet.post("/v1/embeddings", model="embed", input="the same text", user="u") for _ in range(9)]
    replies = asyncio.gather(*requests)
    await until(lambda: sum("user" in fields for server in servers for fields in server.asked) == 9)
    may_end.set()
    workers = [reply["usage"]["prompts"][0]["worker"] for _, reply in await replies]
    assert sorted(workers) == sorted([name_of(server) for server in servers] * 3)
    await until(lambda: not any(worker.in_flight for worker in fleet.router.status().workers))
