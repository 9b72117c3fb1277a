"""The event with which a forwarded stream ends when no server can carry it on."""

import json

import anthropic
import openai
import pytest

from tests.support.broken_streams import FAILURE, BreaksOnce
from tests.support.vllm import ScriptedServer, add_bridge

HELLO = [{"role": "user", "content": "hello"}]


@pytest.mark.parametrize("last_event", [None, FAILURE], ids=["ends early", "fails"])
async def test_the_official_packages_raise_on_it(cluster, connect, last_event):
    server = await ScriptedServer().start()
    await add_bridge(cluster, "w", server)
    router = await cluster.add_router()
    client = connect()

    server.on_request = BreaksOnce(last_event)
    with pytest.raises(openai.APIError) as caught:
        async for _ in await client.chat.completions.create(model="m", messages=HELLO, stream=True):
            pass
    assert caught.value.type == "server_error"

    server.on_request = BreaksOnce(last_event)
    with pytest.raises(openai.APIError) as caught:
        async with client.responses.stream(model="m", input="hello") as stream:
            await stream.until_done()
    assert caught.value.type == "server_error"

    server.on_request = BreaksOnce(last_event)
    async with anthropic.AsyncAnthropic(base_url=router.running.http_url, api_key="unused", max_retries=0) as caller:
        with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
            async with caller.messages.stream(model="m", messages=HELLO, max_tokens=99) as stream:
                await stream.until_done()
        assert stream.request_id

    server.on_request = BreaksOnce(last_event)
    async with client.responses.with_streaming_response.create(model="m", input="hello", stream=True) as response:
        lines = [line async for line in response.iter_lines() if line.startswith("data: ")]
    events = [json.loads(line[6:]) for line in lines]
    assert (events[-1]["type"], [event["sequence_number"] for event in events]) == ("error", [0, 1, 2, 3, 4])
