"""What is kept from vLLM servers for the sake of other tenants."""

import asyncio

import aiohttp
import pytest
from aiohttp import web

from tests.support.vllm import ScriptedServer, add_bridge
from warmroute_router.tenants import ApiKey

HELLO = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 4}


async def start(cluster, name, version):
    server = await ScriptedServer().start()
    server.version = version
    server.on_request = lambda *_: asyncio.sleep(0, web.json_response({}))
    await add_bridge(cluster, name, server)
    return server


async def post(router, path, **fields):
    url = router.running.http_url + path
    async with aiohttp.request("POST", url, json=fields, headers={"x-api-key": "k"}) as response:
        return response.status, await response.text()


async def test_a_tenants_message_goes_only_to_a_server_that_reads_its_salt(cluster):
    old = await start(cluster, "old", "0.26.1")
    keyed = await cluster.add_router(api_keys=(ApiKey.parse("ann=k"),))
    keyless = await cluster.add_router()
    for router, salt in ((keyed, None), (keyless, "mine")):
        status, text = await post(router, "/v1/messages", **HELLO, cache_salt=salt)
        assert (status, "vLLM 0.26 ignores cache_salt" in text) == (400, True)
    assert not old.requests
    assert any("upgrade it to 0.27" in note for note in keyed.workers["old"].vllm.notes)

    assert (await post(keyless, "/v1/messages", **HELLO))[0] == 200
    for path in ("/v1/chat/completions", "/v1/messages/count_tokens"):
        assert (await post(keyed, path, **HELLO))[0] == 200

    old.requests.clear()
    new = await start(cluster, "new", "0.27.0")
    replies = await asyncio.gather(*(post(keyed, "/v1/messages", **HELLO) for _ in range(6)))
    assert [status for status, _ in replies] == [200] * 6
    assert "/v1/messages" not in [request.path for request, _ in old.requests]
    assert [request.path for request, _ in new.requests].count("/v1/messages") == 6


@pytest.mark.parametrize("padding", ["", "x" * 5000], ids=["short", "skimmed"])
async def test_a_tenant_cannot_name_media_that_a_server_keeps_for_all(cluster, padding):
    await start(cluster, "w", "0.36.0")
    router = await cluster.add_router()

    async def status_for(part, **fields):
        messages = [{"role": "user", "content": [{"type": "text", "text": padding}, part]}]
        return (await post(router, "/v1/chat/completions", messages=messages, **fields))[0]

    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    assert await status_for({**image, "uuid": "scan-1"}, cache_salt="mine") == 400
    assert await status_for({"image_url": None, "uuid": "scan-1"}, cache_salt="mine") == 400
    assert await status_for({**image, "type": "text", "text": "x", "uuid": "scan-1"}, cache_salt="mine") == 400
    assert await status_for({**image, "uuid": "scan-1"}) == 200
    assert await status_for(image, cache_salt="mine") == 200
