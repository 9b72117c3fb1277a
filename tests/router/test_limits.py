"""Overload, and input past each limit."""

import asyncio
import json
import random
import sys

import aiohttp
import grpc
import psutil
import pytest

from tests.support.cluster import prompt
from tests.support.commands import FREE_PORTS, Command
from tests.support.models import write_description
from tests.support.waiting import until
from warmroute import AsyncClient, RequestError
from warmroute_proto.link.wire import MAX_MESSAGE_BYTES
from warmroute_proto.v1 import router_pb2 as pb
from warmroute_proto.v1.router_pb2_grpc import RouterStub
from warmroute_router.limits import MAX_DEPTH, check_json_limits


def test_nesting_is_measured_outside_strings():
    rng = random.Random(0)
    for _ in range(300):
        value, depth = "[" * 200, rng.randint(MAX_DEPTH - 3, MAX_DEPTH + 3)
        for _ in range(depth):
            noise = "".join(rng.choices('[]{}",\\a', k=rng.randint(0, 6)))
            value = rng.choice([[noise, value], {noise: value}, [value, 1]])
        try:
            check_json_limits(json.dumps(value).encode())
        except ValueError:
            assert depth > MAX_DEPTH
        else:
            assert depth <= MAX_DEPTH


async def test_overload_is_refused_at_once_and_only_while_it_lasts(cluster):
    worker = await cluster.add_worker("w")
    router = await cluster.add_router(max_waiting_requests=3)
    admission, stream = router.running.router.admission, router.client.stream("a", max_tokens=10**6, ignore_eos=True)
    await anext(stream)  # It has output, so it waits no more.
    worker.gate.close()
    waiting = [asyncio.ensure_future(router.client.generate(prompt(at, 50), max_tokens=1)) for at in range(3)]
    await until(lambda: admission.waiting_requests == 3)

    with pytest.raises(RequestError, match="RESOURCE_EXHAUSTED: the router is overloaded: 3 requests"):
        await router.client.generate("hello")
    async with aiohttp.ClientSession(router.running.http_url) as http:
        for path in ("/v1/completions", "/v1/chat/completions"):
            reply = await http.post(path, json={"prompt": "hello", "stream": True})
            assert (reply.status, reply.headers["retry-after"]) == (429, "1")
        assert (await http.get("/ready")).status == 200

    waiting.pop().cancel()
    worker.gate.open()
    await asyncio.gather(*waiting)
    assert (await router.client.generate("hello", max_tokens=1)).usage.completion_tokens == 1
    await stream.aclose()
    await cluster.until_idle()
    assert (admission.waiting_requests, admission.waiting_bytes) == (0, 0)


async def test_waiting_prompts_and_uploads_share_a_bound_on_bytes(cluster, monkeypatch):
    monkeypatch.setattr("warmroute_router.admission.MAX_WAITING_BYTES", 5000)
    client = await cluster.start(1)
    running = cluster.routers[0].running
    cluster.workers["worker-0"].gate.close()
    first = asyncio.ensure_future(client.generate(prompt(0, 1000), max_tokens=1))
    await until(lambda: running.router.admission.waiting_bytes)
    with pytest.raises(RequestError, match="RESOURCE_EXHAUSTED"):
        await client.generate(prompt(1, 1000))
    async with aiohttp.ClientSession(running.http_url) as http:
        assert (await http.post("/v1/completions", json={"prompt": "a", "user": "x" * 2000})).status == 429
    cluster.workers["worker-0"].gate.open()
    assert (await first).usage.completion_tokens == 1


def filling(start, item, end):
    return start + item * ((MAX_MESSAGE_BYTES - 100) // len(item)) + end


HUGE_BODIES = [
    (lambda: b" " * (MAX_MESSAGE_BYTES + 1), 413, "exceeds"),
    (lambda: filling(b'{"prompt": [', b"1,", b"1]}"), 400, "values"),
    (lambda: filling(b'{"prompt": [', b"[],", b"[]]}"), 400, "strings, arrays and objects"),
    (lambda: filling(b'{"stop": [', b'"a",', b'"a"]}'), 400, "strings, arrays and objects"),
    (lambda: b'{"user": ' + b"[" * 10**5 + b"]" * 10**5 + b"}", 400, "nested"),
    (lambda: b'{"prompt": "' + b"a " * 10**7 + b'"}', 400, "exceed the model's context"),
    (lambda: json.dumps({"prompt": ["a"] * 10**5}).encode(), 400, "the limit is 16384"),
    (lambda: json.dumps({"prompt": "a", "stop": ["a"] * 10**5}).encode(), 400, "the limit is 64"),
    (lambda: b'{"prompt": "a", "n": 1000000000}', 400, "from 1 to 128"),
]


@pytest.mark.skipif(sys.platform != "linux", reason="caps another process's memory")
async def test_input_past_each_limit_is_refused_under_a_memory_cap(redis_server, tmp_path):
    model = write_description(tmp_path, max_position_embeddings=2**20)
    with Command("router", model, "--redis", redis_server.url, *FREE_PORTS, env={"MALLOC_ARENA_MAX": "1"}) as router:
        address, url = router.grpc_address(), router.wait_for(r"OpenAI +(\S+)/v1")[1]
        process = psutil.Process(router.process.pid)
        process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 2**30,) * 2)
        async with aiohttp.ClientSession(url) as http:
            for body, status, message in HUGE_BODIES:
                async with http.post("/v1/completions", data=aiohttp.BytesPayload(body())) as reply:
                    assert (reply.status, message in await reply.text()) == (status, True), await reply.text()

        async with grpc.aio.insecure_channel(address) as channel:
            ids = pb.Prompt(token_ids=pb.TokenIds(ids=bytes(2**23 + 1)))
            nested = pb.GenerateRequest(
                prompts=[pb.Prompt(text="a")], sampling={"json_schema": '{"a":' * 999 + "1" + "}" * 999}
            )
            for request, message in ((pb.GenerateRequest(prompts=[ids]), "tokens in all"), (nested, "nested")):
                assert message in await RouterStub(channel).Generate(request).details()
            many_ids = pb.GenerateRequest(prompts=[pb.Prompt(token_ids=pb.TokenIds(ids=bytes(2**20)))])
            for message, problem in ((b"\x0a\x00", "fields"), (many_ids.SerializeToString(), "lists of ids")):
                call = channel.unary_unary("/warmroute.v1.Router/Generate")(filling(b"", message, b""))
                assert (await call.code(), problem in await call.details()) == (grpc.StatusCode.INVALID_ARGUMENT, True)
        async with AsyncClient(address) as client:
            assert await client.tokenize("a") == [[66]]
