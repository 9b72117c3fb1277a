"""Where a live cluster puts its load, and that the load ends at zero on every path."""

import asyncio
import gc
import json
from collections import Counter
from contextlib import suppress

import aiohttp
import grpc
import pytest
from uvicorn.protocols.http.flow_control import FlowControl

from tests.support.cluster import GREEDY, collect, prompt
from tests.support.engines import fail_next_step
from tests.support.observing import scrape
from tests.support.waiting import until
from warmroute import RequestError
from warmroute_index.store import IndexStore
from warmroute_proto.v1 import router_pb2 as pb
from warmroute_proto.v1.router_pb2_grpc import RouterStub
from warmroute_router.output import reply
from warmroute_router.placement.tickets import Ticket

ENDLESS = {"max_tokens": 10**6, **GREEDY}


def in_flight(router):
    return [worker.in_flight for worker in router.workers.values()]


def start(client, prompts, **options):
    return asyncio.ensure_future(collect(client.stream(prompts, **options)))


async def assert_stopped(cluster):
    for worker in cluster.workers.values():
        worker.gate.open()
    await cluster.until_idle()
    assert all(worker.gate.steps < 20_000 for worker in cluster.workers.values()), "a job ran on to the context's end"
    await until(lambda: not any(w.kv_pinned_tokens for router in cluster.routers for w in router.workers.values()))


async def test_long_generations_on_a_hot_prefix_use_all_four_workers(cluster):
    client = await cluster.start(4)
    await client.generate(prompt(0, 2049), max_tokens=1)
    for worker in cluster.workers.values():
        worker.gate.close()
    calls = [start(client, [*prompt(0, 2048), tail], max_tokens=256, **GREEDY) for tail in range(64)]
    await until(lambda: sum(in_flight(cluster.routers[0])) == 64)
    assert min(in_flight(cluster.routers[0])) >= 4
    for worker in cluster.workers.values():
        worker.gate.open()
    reported = [usage.prompts[0] for _, usage in await asyncio.gather(*calls)]
    assert sorted(p.cached_tokens for p in reported) == [0] * 3 + [2048] * 61
    assert all(p.cached_tokens == p.predicted_cached_tokens for p in reported)


async def test_unrelated_prompts_spread_evenly_while_prefill_is_stalled(cluster):
    client = await cluster.start(4)
    for worker in cluster.workers.values():
        worker.gate.close()
    calls = [start(client, prompt(label, 500), **ENDLESS) for label in range(8)]
    await until(lambda: sum(in_flight(cluster.routers[0])) == 8)
    assert in_flight(cluster.routers[0]) == [2, 2, 2, 2]
    for call in calls:
        call.cancel()
    await assert_stopped(cluster)


async def test_a_list_of_32_warm_prompts_spread_over_four_workers_all_hit(cluster):
    client, prompts = await cluster.start(4), [prompt(label, 129) for label in range(32)]
    cold = await client.generate(prompts, max_tokens=1)
    assert Counter(usage.worker for usage in cold.usage.prompts) == dict.fromkeys(cluster.workers, 8)
    warm = await client.generate(prompts, max_tokens=8)
    assert {(usage.cached_tokens, usage.predicted_cached_tokens) for usage in warm.usage.prompts} == {(128, 128)}


async def test_sixteen_cold_prompts_compute_their_shared_prefix_once_on_each_worker_used(cluster):
    client = await cluster.start(4)
    usages = (await client.generate([[*prompt(0, 2048), tail] for tail in range(16)], max_tokens=64)).usage.prompts
    assert sorted(u.worker for u in usages if u.cached_tokens != 2048) == sorted({u.worker for u in usages})
    assert all(usage.cached_tokens == usage.predicted_cached_tokens for usage in usages)


async def test_waiting_prompts_go_by_priority_through_every_api(cluster):
    client, router = await cluster.start(1, cache_tokens=3000), cluster.routers[0]
    cluster.workers["worker-0"].gate.close()
    blocker, ended = start(client, prompt(0, 2000), **ENDLESS), []
    await until(lambda: in_flight(router) == [1])

    async def call(priority, route):
        # No two of these fit the cache together, so they end in the order in which they were sent.
        token_ids = prompt(priority + 5, 1600)
        if route == "grpc":
            await client.generate(token_ids, max_tokens=1, priority=priority)
        else:
            async with aiohttp.ClientSession(router.running.http_url, raise_for_status=True) as session:
                await session.post(route, json={"prompt": token_ids, "max_tokens": 1, "priority": priority})
        ended.append(priority)

    async with asyncio.TaskGroup() as calls:
        for number, order in enumerate([(2, "grpc"), (1, "/v1/completions"), (0, "grpc"), (-1, "grpc")], start=1):
            calls.create_task(call(*order))
            await until(lambda number=number: router.waiting_prompts == number)
        blocker.cancel()
        cluster.workers["worker-0"].gate.open()
    assert ended == [-1, 0, 1, 2]


async def test_a_waiting_prompt_takes_a_new_worker_and_fails_with_the_last(cluster):
    client, router = await cluster.start(1, cache_tokens=3000), cluster.routers[0]
    cluster.workers["worker-0"].gate.close()
    blocker = start(client, prompt(0, 2000), **ENDLESS)
    await until(lambda: in_flight(router) == [1])
    waiting = start(client, prompt(1, 2000), max_tokens=1)
    await until(lambda: router.waiting_prompts == 1)
    await cluster.add_worker("worker-1")
    assert (await waiting)[1].prompts[0].worker == "worker-1"
    await cluster.workers.pop("worker-1").stop()
    await until(lambda: len(router.workers) == 1)
    waiting = start(client, prompt(2, 2000), max_tokens=1)
    await until(lambda: router.waiting_prompts == 1)
    router.running.router.model.fleet._followers[cluster.workers["worker-0"].member.address].cancel()
    for call in (waiting, blocker):
        with pytest.raises(RequestError, match="UNAVAILABLE"):
            await call
    await assert_stopped(cluster)


async def test_a_router_avoids_the_load_that_another_has_placed(cluster):
    first, second = await cluster.start(2), await cluster.add_router()
    cluster.workers["worker-0"].gate.close()
    stalled = start(first, prompt(0, 500), **ENDLESS)
    await until(lambda: in_flight(second) == [1, 0])
    assert (await second.client.generate(prompt(1, 500), max_tokens=1)).usage.prompts[0].worker == "worker-1"
    stalled.cancel()
    await assert_stopped(cluster)


async def test_cancel_during_the_lookup(cluster, monkeypatch):
    client = await cluster.start(1)
    entered, left = asyncio.Event(), asyncio.Event()

    async def hang(*_):
        entered.set()
        try:
            await asyncio.Future()
        finally:
            left.set()

    monkeypatch.setattr(IndexStore, "lookup", hang)
    call = start(client, prompt(0, 100), **ENDLESS)
    await entered.wait()
    call.cancel()
    await left.wait()
    await client.generate([5], max_tokens=1)
    assert cluster.workers["worker-0"].gate.steps == 1
    await assert_stopped(cluster)


async def test_cancel_while_waiting_for_room(cluster):
    client = await cluster.start(1, cache_tokens=30_000)
    running = client.stream(prompt(0, 20_000), **ENDLESS)
    await anext(running)
    waiting = start(client, prompt(1, 20_000), **ENDLESS)
    await until(lambda: cluster.routers[0].waiting_prompts == 1)
    waiting.cancel()
    await until(lambda: cluster.routers[0].waiting_prompts == 0)
    await running.aclose()
    await assert_stopped(cluster)
    assert (await client.status()).totals.prompts == 1


async def test_cancel_during_prefill(cluster):
    client = await cluster.start(1)
    worker = cluster.workers["worker-0"]
    worker.gate.close()
    call = start(client, prompt(0, 30_000), **ENDLESS)
    await until(lambda: worker.gate.is_blocking)
    call.cancel()
    await worker.until_commands_wait()
    await assert_stopped(cluster)
    assert worker.gate.steps == 1


async def test_cancel_while_streaming_stops_every_prompt_and_sample(cluster):
    client = await cluster.start(2)
    stream = client.stream([prompt(0, 100), prompt(1, 100)], n=2, **ENDLESS)
    await anext(stream)
    assert in_flight(cluster.routers[0]) == [2, 2]
    await stream.aclose()
    await assert_stopped(cluster)


async def test_cancel_during_a_retry(cluster):
    client = await cluster.start(2)
    second = cluster.workers["worker-1"]
    second.gate.close()
    stream = client.stream(prompt(0, 100), **ENDLESS)
    await anext(stream)
    await cluster.workers.pop("worker-0").stop()
    await until(lambda: second.gate.is_blocking)
    await stream.aclose()
    await assert_stopped(cluster)


async def test_a_deadline_stops_the_workers(cluster):
    client = await cluster.start(2)
    with pytest.raises(RequestError) as caught:
        await client.generate([prompt(0, 100), prompt(1, 100)], timeout=0.3, **ENDLESS)
    assert caught.value.code() is grpc.StatusCode.DEADLINE_EXCEEDED
    await assert_stopped(cluster)


async def test_one_failed_prompt_stops_the_others_and_the_cluster_serves_on(cluster):
    client = await cluster.start(2)
    fail_next_step(cluster.workers["worker-1"].core)
    with pytest.raises(RequestError, match=r"INTERNAL: prompts\[1\]: the engine failed"):
        await client.generate([prompt(0, 200), prompt(1, 100)], **ENDLESS)
    await assert_stopped(cluster)
    assert len((await client.generate([prompt(2, 50), prompt(3, 50)], max_tokens=1)).choices) == 2


async def test_a_reader_that_stalls_is_cut_off_and_delays_no_one(cluster, monkeypatch):
    monkeypatch.setattr(reply, "MAX_UNREAD_TOKENS", 2000)
    client = await cluster.start(1)
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    async with grpc.aio.insecure_channel(cluster.routers[0].running.grpc_address, small_window) as channel:
        request = pb.GenerateRequest(prompts=[{"text": "hi"}], sampling={"n": 16, **ENDLESS})
        stalled = RouterStub(channel).GenerateStream(request)
        await stalled.read()
        assert (await client.generate("another", max_tokens=20, **GREEDY)).usage.completion_tokens == 20
        await assert_stopped(cluster)
        with suppress(grpc.aio.AioRpcError):
            while await stalled.read():
                pass
        assert await stalled.code() is grpc.StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.parametrize("comes_back", [True, False])
async def test_an_http_reader_that_stalls_loses_nothing_until_it_is_cut_off(cluster, monkeypatch, comes_back):
    flows, start_flow = [], FlowControl.__init__
    monkeypatch.setattr(FlowControl, "__init__", lambda flow, *given: flows.append(flow) or start_flow(flow, *given))
    monkeypatch.setattr(reply, "MAX_UNREAD_TOKENS", 2000 if comes_back else 50)
    client, gate = await cluster.start(1), cluster.workers["worker-0"].gate
    options = {"max_tokens": 600, **GREEDY}
    expected = (await client.generate("hi", **options)).choices[0].text
    url = f"{cluster.routers[0].running.http_url}/v1/completions"
    async with aiohttp.ClientSession() as http, http.post(url, json={"prompt": "hi", "stream": True, **options}) as got:
        content = await got.content.readany()
        flows[0].pause_writing()  # As the server does when a socket is full.
        steps = gate.steps
        await until(lambda: gate.steps > steps + 100 or not in_flight(cluster.routers[0])[0])
        flows[0].resume_writing()
        content += await got.read()
    events = [json.loads(line[6:]) for line in content.splitlines() if line.startswith(b"data: {")]
    text = "".join(choice["text"] for event in events for choice in event.get("choices", ()))
    assert expected.startswith(text)
    assert (text == expected, "left unread" in str(events[-1])) == (comes_back, not comes_back)
    assert (await scrape(cluster.routers[0]))["requests_total", "cancelled"] == (not comes_back)


async def test_an_ended_request_leaves_no_prompt_to_the_collector(cluster):
    client = await cluster.start(1)
    gc.collect()
    gc.disable()
    try:
        await client.generate(prompt(0, 77), max_tokens=2)
        await until(lambda: not any(type(each) is Ticket and each.prompt.tokens == 77 for each in gc.get_objects()), 2)
    finally:
        gc.enable()
