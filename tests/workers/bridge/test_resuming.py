"""A stream whose vLLM server is lost goes on elsewhere only where that gives the very same tokens."""

import asyncio
import json

import aiohttp
import pytest

from tests.support.cluster import collect, prompt
from tests.support.vllm import ScriptedServer, add_bridge, completion_stream, open_event_stream
from tests.support.waiting import until
from warmroute import RequestError

BARRED = [
    ({"seed": 1}, "a seed"),
    ({"presence_penalty": 0.5}, "penalties"),
    ({"frequency_penalty": -0.5}, "penalties"),
    ({"json_schema": {"type": "string"}}, "enforced output"),
]
# A greedy draw uses no seed, and the repetition penalty treats the prompt like the output.
EXACT = [{}, {"seed": 1, "temperature": 0}, {"repetition_penalty": 1.2}]


async def lose_the_first_server(cluster, first_ids, **options):
    """It sends `first_ids` and dies. Returns the stream's choices, and the request that the other server got."""
    servers, requests, has_read = [await ScriptedServer().start() for _ in range(2)], [], asyncio.Event()
    for name, server in zip("ab", servers, strict=True):

        async def answer(request, fields, server=server):
            requests.append(fields)
            if len(requests) > 1:
                return completion_stream([70], 96)
            await open_event_stream(request, {"choices": [{"index": 0, "token_ids": first_ids}]})
            await until(lambda: has_read.is_set() or not first_ids)
            server.is_healthy = False
            request.transport.close()
            return await asyncio.Future()

        server.on_request = answer
        await add_bridge(cluster, name, server)
    client = (await cluster.add_router()).client

    async def chunks():
        async for chunk in client.stream([prompt(0, 100)], max_tokens=9, **options):
            has_read.set()
            yield chunk

    try:
        choices, _ = await collect(chunks())
    finally:
        await cluster.until_idle()
    return choices[0][0], requests[1]


@pytest.mark.parametrize("options", EXACT, ids=str)
async def test_a_stream_goes_on_from_its_delivered_tokens(cluster, options):
    token_ids, request = await lose_the_first_server(cluster, [68, 69], **options)
    assert token_ids == [68, 69, 70]
    assert (request["prompt"], request["max_tokens"]) == ([*prompt(0, 100), 68, 69], 7)


@pytest.mark.parametrize(("options", "cause"), BARRED)
async def test_a_stream_that_would_go_on_differently_ends_with_an_error(cluster, options, cause):
    with pytest.raises(RequestError, match=f"UNAVAILABLE: .* lost in mid-stream.* cannot resume .* with {cause}"):
        await lose_the_first_server(cluster, [68, 69], **options)


async def test_before_its_first_token_any_request_moves(cluster):
    options = {name: value for barred, _ in BARRED for name, value in barred.items()}
    token_ids, request = await lose_the_first_server(cluster, [], **options)
    assert (token_ids, request["prompt"], request["seed"]) == ([70], prompt(0, 100), 1)


async def test_vllms_own_fields_go_on_too_unless_they_read_the_output(cluster):
    servers = [await ScriptedServer().start() for _ in range(3)]
    for name, server in zip("abc", servers, strict=True):

        async def answer(request, fields, server=server):
            if len(fields["prompt"]) > 100:
                return completion_stream([fields["min_tokens"], fields["allowed_token_ids"][0]], 96)
            await open_event_stream(request, {"choices": [{"index": 0, "token_ids": [68, 69]}]})
            server.is_healthy = False
            request.transport.close()
            return await asyncio.Future()

        server.on_request = answer
        await add_bridge(cluster, name, server)
    url = (await cluster.add_router()).running.http_url + "/v1/completions"

    async def complete(**fields):
        async with aiohttp.request("POST", url, json={"prompt": prompt(0, 100), **fields}) as response:
            return await response.text()

    reply = json.loads(await complete(min_tokens=7, allowed_token_ids=[70], return_token_ids=True))
    assert reply["choices"][0]["token_ids"] == [68, 69, 7 - 2, 70]
    assert "cannot resume a request with bad_words" in await complete(bad_words=["no way"])
