"""Workers and routers that stop on purpose, and workers that hang."""

import asyncio

import aiohttp
import pytest

from tests.support.cluster import GREEDY, collect, prompt
from tests.support.waiting import until
from warmroute import RequestError
from warmroute_proto.errors import EngineError

LONG = {"max_tokens": 300, "seed": 1, "ignore_eos": True}


async def stalled_stream(cluster, client):
    """A stream that has begun on worker-0, whose gate is closed, and what it must add up to."""
    expected, _ = await collect(client.stream(prompt(0, 100), **LONG))
    worker, steps = cluster.workers["worker-0"], cluster.workers["worker-0"].gate.steps
    call = asyncio.ensure_future(collect(client.stream(prompt(0, 100), **LONG)))
    await until(lambda: worker.gate.steps > steps + 2)
    worker.gate.close()
    return call, expected


async def test_a_draining_worker_gets_nothing_new_and_finishes_what_it_has(cluster):
    client = await cluster.start(2)
    call, expected = await stalled_stream(cluster, client)
    leaving = cluster.workers["worker-0"]
    drained = asyncio.ensure_future(leaving.running.drain(60))
    await until(lambda: list(cluster.routers[0].workers) == ["worker-1"])
    assert (await client.generate(prompt(0, 100), max_tokens=1)).usage.prompts[0].worker == "worker-1"
    assert not drained.done()
    leaving.gate.open()
    assert (await call)[0] == expected
    await drained
    assert cluster.workers["worker-1"].gate.steps == 1


async def test_a_job_that_takes_too_long_moves_and_that_is_no_attempt(cluster, monkeypatch):
    monkeypatch.setattr("warmroute_router.dispatch.link._FINISH_SECONDS", 1)
    monkeypatch.setattr("warmroute_router.dispatch.runs.MAX_ATTEMPTS", 1)
    client = await cluster.start(2)
    call, expected = await stalled_stream(cluster, client)
    await cluster.workers["worker-0"].running.drain(60)
    choices, usage = await call
    assert (choices, usage.cached_tokens) == (expected, 96)


async def test_the_last_worker_keeps_its_jobs_while_it_drains(cluster, monkeypatch):
    monkeypatch.setattr("warmroute_router.dispatch.link._FINISH_SECONDS", 1)
    client = await cluster.start(1)
    call, expected = await stalled_stream(cluster, client)
    await cluster.workers["worker-0"].running.drain(1.5)
    with pytest.raises(RequestError, match="UNAVAILABLE"):
        await client.generate("hello")
    cluster.workers["worker-0"].gate.open()
    assert (await call)[0] == expected


async def test_a_worker_that_left_is_no_cause_for_a_warning_while_redis_still_lists_it(cluster, monkeypatch, caplog):
    client = await cluster.start(1)
    service, callers = cluster.workers["worker-0"].running.service, []
    admit = service._admit
    monkeypatch.setattr(service, "_admit", lambda *caller: callers.append(caller) or admit(*caller))
    with monkeypatch.context() as patch:
        patch.setattr(service.publisher, "stop", lambda: until(lambda: len(callers) > 1))
        await service.drain(60)
    with pytest.raises(RequestError, match="'worker-0': it is stopping"):
        await client.generate("hello")
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []


async def test_a_draining_router_refuses_connections_and_finishes_its_calls(cluster):
    client = await cluster.start(1)
    running, worker = cluster.routers[0].running, cluster.workers["worker-0"]
    call, expected = await stalled_stream(cluster, client)
    async with aiohttp.ClientSession(running.http_url) as http:
        reply = await http.post("/v1/completions", json={"prompt": "hello", "max_tokens": 3, "stream": True})
        drained = asyncio.ensure_future(running.drain(60))

        async def is_refused():
            try:
                (await http.get("/health")).close()
            except aiohttp.ClientError as error:
                return isinstance(error, aiohttp.ClientConnectorError)

        await until(is_refused)
        with pytest.raises(RequestError, match="UNAVAILABLE"):
            await client.generate("hello")
        assert not drained.done()
        worker.gate.open()
        assert (await reply.text()).endswith("data: [DONE]\n\n")
    assert (await call)[0] == expected
    await drained


async def test_a_routers_drain_is_bounded(cluster):
    client = await cluster.start(1)
    call = asyncio.ensure_future(client.generate("hello", max_tokens=10**6, **GREEDY))
    await until(lambda: not cluster.workers["worker-0"].is_idle)
    await cluster.routers[0].running.drain(0.1)
    with pytest.raises(RequestError, match="UNAVAILABLE"):
        await call
    await cluster.until_idle()


async def test_a_worker_whose_engine_hangs_gives_up_and_its_prompts_move(cluster, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("warmroute_workers.core.engine_thread.MIN_HANG_SECONDS", 1)
        patch.setattr("warmroute_workers.core.engine_thread._HANG_WARM_UPS", 0)
        hung = await cluster.add_worker("worker-0")
    await cluster.add_worker("worker-1")
    call, expected = await stalled_stream(cluster, (await cluster.add_router()).client)
    with pytest.raises(EngineError, match="the engine has hung"):
        await hung.running.watch()
    await hung.stack.aclose()  # With the gate still closed.
    assert (await call)[0] == expected


async def test_a_worker_that_falls_silent_counts_as_lost(cluster, monkeypatch, caplog):
    monkeypatch.setattr("warmroute_host.links._SILENT_SECONDS", 3)
    client = await cluster.start(2)
    call, expected = await stalled_stream(cluster, client)
    for channel in cluster.workers["worker-0"].running.service._channels.values():
        channel.outbox = None
    assert (await call)[0] == expected
    assert "said nothing" in caplog.text
