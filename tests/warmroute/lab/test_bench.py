import asyncio
import json
import socket

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.support.commands import run
from warmroute.lab.replay import Endpoint, PromptWriter, ReplayError, replay
from warmroute.lab.trace import TracedRequest
from warmroute_router.tenants import ApiKey

FIRST, SECOND = TracedRequest(0, 1100, 8, (0, 1, 2)), TracedRequest(0.05, 1500, 8, (0, 3, 4))


@pytest.mark.parametrize("shrink", [1, 3, 32])
def test_prompts_have_the_traces_lengths_and_share_its_prefixes(shrink):
    writer = PromptWriter(512, shrink, seed=0)
    first, second = writer.write(FIRST).split(), writer.write(SECOND).split()
    assert (len(first), len(second)) == (1100 // shrink, 1500 // shrink)
    parting = next(at for at, word in enumerate(first) if word != second[at])
    assert parting == pytest.approx(512 / shrink, abs=1.5)
    assert PromptWriter(512, shrink, seed=1).write(FIRST).split()[:8] != first[:8]


async def test_the_command_replays_a_trace_on_a_cluster(cluster, tmp_path):
    client = await cluster.start(2)
    rows = [{"timestamp": 300 * n, "input_length": 1024, "output_length": 40, "hash_ids": [1, 2]} for n in range(3)]
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    url = cluster.routers[0].running.http_url
    done = await asyncio.to_thread(run, "bench", "--trace", path, "--url", url, "--shrink", 4, "--json")
    answer = json.loads(done.stdout)
    assert (done.returncode, answer["requests"], answer["failed_requests"]) == (0, 3, 0)
    totals = (await client.status()).totals
    assert 0.5 < answer["hit_rate"] == pytest.approx(totals.cached_tokens / totals.prompt_tokens, abs=0.02)
    assert totals.cached_tokens == totals.predicted_cached_tokens
    assert 0 < answer["ttft_p50_seconds"] <= answer["ttft_p99_seconds"]


async def test_a_strict_chat_endpoint_is_served_and_its_failures_are_counted():
    async def chat(request):
        body = await request.json()
        if "ignore_eos" in body or request.headers["Authorization"] != "Bearer key":
            return web.json_response({"error": "Unrecognized request argument: ignore_eos"}, status=400)
        choices = [{"delta": {"role": "assistant"}}, {"delta": {"content": "a"}}, {"finish_reason": "stop"}]
        is_cut = len(body["messages"][0]["content"].split()) == SECOND.prompt_tokens
        return web.Response(text="".join(f"data: {json.dumps({'choices': [c]})}\n\n" for c in choices[: 3 - is_cut]))

    application = web.Application()
    application.router.add_post("/v1/chat/completions", chat)
    async with TestServer(application) as server:
        endpoint = Endpoint(str(server.make_url("/v1/chat/completions")), "model", "key")
        done = await replay(endpoint, [FIRST, SECOND], PromptWriter(512, 1, 0), lambda: None)
        assert [outcome[2:] for outcome in done.outcomes] == [(1100, 2, None)]
        assert ["finish_reason" in failure for failure in done.failures] == [True]
        with pytest.raises(ReplayError, match=r"/v1/models names no model \(status 404"):
            await replay(Endpoint(endpoint.url), [FIRST], PromptWriter(512, 1, 0), lambda: None)


async def test_an_endpoint_that_is_down_is_named_at_once():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        with pytest.raises(ReplayError, match=f"{url}/v1/models: Cannot connect"):
            await replay(Endpoint(url), [FIRST], PromptWriter(512, 1, 0), lambda: None)


@pytest.mark.parametrize("model", [None, "any"])
async def test_an_endpoint_that_wants_a_key_is_answered_with_the_flag(cluster, model):
    router = await cluster.add_router(api_keys=(ApiKey.parse("key"),))
    with pytest.raises(ReplayError, match=r"with --api-key$"):
        await replay(Endpoint(router.running.http_url, model), [FIRST], PromptWriter(512, 1, 0), lambda: None)
