"""The gRPC and HTTP surfaces."""

import asyncio
import json
import math
import urllib.error
import urllib.request
from dataclasses import replace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from tests.support.cluster import GREEDY, QUICK, call, prompt
from tests.support.engines import LongTokens
from tests.support.models import TOY_CONTEXT_TOKENS, write_description
from warmroute import RequestError
from warmroute_proto.link.wire import MAX_MESSAGE_BYTES
from warmroute_proto.v1 import router_pb2 as pb
from warmroute_proto.v1.router_pb2_grpc import RouterStub

BAD_REQUESTS = [
    ([], {}, "prompts: give at least one"),
    (["ok", ""], {}, "prompts[1].text: the prompt is empty"),
    (["ok", []], {}, "prompts[1].token_ids: the prompt is empty"),
    (["ok", [5, 2000]], {}, "prompts[1].token_ids[1]: unknown token id 2000"),
    ([[-1]], {}, "prompts[0].token_ids[0]: unknown token id -1"),
    (
        ["ok", [5] * TOY_CONTEXT_TOKENS],
        {},
        "prompts[1].token_ids: 32768 tokens and one of output do not fit the model's",
    ),
    (["ok", "x" * 10**7], {}, "prompts[1].text: 10000000 characters exceed the model's context"),
    (["ok", "x" * 1024], {}, "prompts[1].text: 1024 tokens and one of output do not fit the largest worker's KV cache"),
    (["ok"] * 200, {"n": 100}, "prompts: with n=100 they make 20000 choices"),
    (["ok"] * 20_000, {}, "prompts: there are 20000"),
    *(("ok", {"temperature": value}, "sampling.temperature:") for value in (-1, math.nan, math.inf)),
    *(("ok", {"top_p": value}, "sampling.top_p:") for value in (0, 1.5, math.nan)),
    *(("ok", {"max_tokens": value}, "sampling.max_tokens:") for value in (0, -1)),
    *(("ok", {"n": value}, "sampling.n:") for value in (0, 129)),
    ("ok", {"top_k": -2}, "sampling.top_k:"),
    ("ok", {"stop": ["a", ""]}, "sampling.stop[1]:"),
    ("ok", {"stop": ["a"] * 65}, "sampling.stop:"),
    ("ok", {"stop_token_ids": [2000]}, "sampling.stop_token_ids: unknown token id 2000"),
]


def raw_channel(cluster, *options):
    return grpc.aio.insecure_channel(cluster.routers[0].running.grpc_address, options)


async def http(cluster, path, method="GET"):
    def fetch():
        request = urllib.request.Request(cluster.routers[0].running.http_url + path, method=method)
        try:
            response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    return await asyncio.to_thread(fetch)


@pytest.mark.parametrize("streamed", [False, True])
async def test_bad_input_names_its_prompt_and_field_and_runs_nothing(cluster, streamed):
    client = await cluster.start(1, cache_tokens=1024)
    for prompts, options, message in BAD_REQUESTS:
        with pytest.raises(RequestError) as caught:
            await call(client, prompts, streamed=streamed, **options)
        assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT
        assert caught.value.details().startswith(message)
    with pytest.raises(RequestError, match="NOT_FOUND: model: 'gpt-9' is not served here; use 'toy', 'alias'"):
        await call(client, "ok", streamed=streamed, model="gpt-9")
    assert cluster.workers["worker-0"].gate.steps == 0
    choices, _ = await call(client, "x" * 1023, streamed=streamed, model="alias", **GREEDY)
    assert [(len(token_ids), reason) for token_ids, _, reason in choices] == [(1, "length")]


async def test_a_prompt_with_neither_text_nor_ids_is_refused(cluster):
    await cluster.start(1)
    async with raw_channel(cluster) as channel:
        with pytest.raises(grpc.aio.AioRpcError, match=r"prompts\[0\]: the prompt is empty"):
            await RouterStub(channel).Generate(pb.GenerateRequest(prompts=[{}]))


async def test_eos_ends_the_output_unless_it_is_ignored(cluster, tmp_path):
    free = (await (await cluster.start(1)).generate("hello", max_tokens=6, **GREEDY)).choices[0].token_ids
    router = await cluster.add_router(model=write_description(tmp_path, generation={"eos_token_id": [1, free[2]]}))
    for ignore_eos, expected in ((False, (free[:3], "stop")), (True, (free, "length"))):
        (choice,) = (await router.client.generate("hello", max_tokens=6, temperature=0, ignore_eos=ignore_eos)).choices
        assert (choice.token_ids, choice.finish_reason) == expected


async def test_five_mebibytes_pass_each_way_and_more_than_the_limit_is_a_clear_error(cluster, tmp_path):
    cluster.model = write_description(tmp_path, vocab_size=2**31 - 1)
    client = await cluster.start(2, cache_tokens=2**20, speeds=replace(QUICK, prefill_token_seconds=0))
    prompts = [[2**30 + label] * 30_000 for label in range(36)]
    assert pb.GenerateRequest(prompts=[{"token_ids": {"ids": ids}} for ids in prompts]).ByteSize() > 5 * 2**20
    assert (await client.generate(prompts, max_tokens=1)).usage.prompt_tokens == 36 * 30_000

    for worker in cluster.workers.values():
        worker.core._detokenizers[False] = LongTokens(2**15)
    assert len((await client.generate("hi", max_tokens=161, **GREEDY)).choices[0].text) > 5 * 2**20

    with pytest.raises(RequestError, match=f"RESOURCE_EXHAUSTED: .*larger than max.*{MAX_MESSAGE_BYTES}"):
        await client.generate("x" * (MAX_MESSAGE_BYTES + 1))
    assert (await client.generate("hi", max_tokens=1)).usage.completion_tokens == 1


async def test_a_call_that_is_silent_through_many_keepalive_pings_completes(cluster):
    await cluster.start(1, speeds=QUICK)
    runner = cluster.workers["worker-0"].core.runner
    runner._speeds = replace(QUICK, step_seconds=7)  # gRPC sends at most about one ping a second.
    async with raw_channel(
        cluster, ("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)
    ) as channel:
        request = pb.GenerateRequest(prompts=[{"text": "hi"}], sampling={"max_tokens": 1})
        assert (await RouterStub(channel).Generate(request)).usage.completion_tokens == 1


async def test_reflection_lists_the_service(cluster):
    await cluster.add_router()
    async with raw_channel(cluster) as channel:
        stub = reflection_pb2_grpc.ServerReflectionStub(channel)
        (answer,) = [
            r async for r in stub.ServerReflectionInfo([reflection_pb2.ServerReflectionRequest(list_services="")])
        ]
    assert {"warmroute.v1.Router", "grpc.health.v1.Health"} <= {s.name for s in answer.list_services_response.service}


async def test_health_and_readiness_follow_the_workers(cluster):
    client = (await cluster.add_router()).client
    states = health_pb2.HealthCheckResponse
    async with raw_channel(cluster) as channel:
        stub = health_pb2_grpc.HealthStub(channel)
        watch = stub.Watch(health_pb2.HealthCheckRequest(service="warmroute.v1.Router"))

        async def observe():
            watched, checked = await watch.read(), await stub.Check(health_pb2.HealthCheckRequest())
            return (
                watched.status,
                checked.status,
                (await http(cluster, "/health"))[0],
                (await http(cluster, "/ready"))[0],
            )

        assert await observe() == (states.NOT_SERVING, states.NOT_SERVING, 200, 503)
        with pytest.raises(RequestError, match="UNAVAILABLE: no worker of cluster 'test'"):
            await client.generate("hello")
        worker = await cluster.add_worker("w")
        assert await observe() == (states.SERVING, states.SERVING, 200, 200)
        await worker.stop()
        assert await observe() == (states.NOT_SERVING, states.NOT_SERVING, 200, 503)


async def test_status_and_metrics_over_http(cluster):
    await cluster.add_worker('<b>"w"\n')
    client = (await cluster.add_router()).client
    for _ in range(2):
        await client.generate(prompt(0, 40), max_tokens=1)
    (worker,) = json.loads((await http(cluster, "/status"))[1])["workers"]
    expected = {"name": '<b>"w"\n', "model": cluster.model, "in_flight": 0, "engine": "simulated", "kv_used_tokens": 32}
    assert expected.items() <= worker.items()
    metrics = (await http(cluster, "/metrics"))[1].splitlines()
    for name, value in {
        "prompt_tokens": 80,
        "cached_tokens": 32,
        "predicted_cached_tokens": 32,
        "mispredictions": 0,
    }.items():
        assert f"warmroute_{name}_total {value}.0" in metrics
    assert ((await http(cluster, "/nothing"))[0], (await http(cluster, "/status", "POST"))[0]) == (404, 405)


async def test_explain_gives_each_workers_match_price_and_reason(cluster):
    await cluster.add_worker("off", prefix_caching=False, cache_tokens=16)
    client = await cluster.start(2)
    text = "0123456789abcdef" * 4
    await client.generate(text, max_tokens=1)
    steps = [worker.gate.steps for worker in cluster.workers.values()]

    async def reasons(text):
        (explained,) = (await client.explain(text, max_tokens=1)).prompts
        return explained, {match.worker: match.reason for match in explained.workers}

    explained, said = await reasons(text[:32] + "the text changes here")
    off, warm, cold = explained.workers
    assert (explained.worker, warm.matched_tokens, warm.predicted_cached_tokens, off.price) == (
        "worker-0",
        32,
        32,
        None,
    )
    assert warm.price.prefill_seconds / cold.price.prefill_seconds == pytest.approx(21 / 53, rel=0.01)
    assert "lacks tokens 32 to 47 ('the text changes'), as does every worker" in said["worker-0"]
    assert "lacks tokens 0 to 15 ('0123456789abcdef'), which worker-0 holds" in said["worker-1"]
    assert "do not fit" in said["off"]

    explained, said = await reasons(text)
    assert (explained.workers[1].matched_tokens, explained.workers[1].predicted_cached_tokens) == (64, 48)
    assert "last block must run again" in said["worker-0"]
    assert "the last 3 of" in (await reasons(text + "xyz"))[1]["worker-0"]
    _, said = await reasons("short")
    assert "shorter than one block" in said["worker-0"]
    assert "caching is off" in said["off"]
    assert [worker.gate.steps for worker in cluster.workers.values()] == steps
