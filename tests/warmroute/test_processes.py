"""Several router processes behind the same ports, with the test as their parent."""

import asyncio
import os
import re
import signal
import socket
import sys
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import replace

import psutil
import pytest

from tests.support.cluster import collect, prompt
from tests.support.observing import read_records, scrape
from tests.support.router_processes import Caller, caller_of, router_processes
from tests.support.waiting import until
from warmroute import AsyncClient, Client
from warmroute.local import router_processes as parent
from warmroute.local.routers import run_routers
from warmroute.local.tally import Tally
from warmroute_proto.errors import StartError
from warmroute_router.config import RouterConfig
from warmroute_router.front.overview import FigureTeller
from warmroute_router.tenants import ApiKey

KEYS = (ApiKey.parse("alice=a"), ApiKey.parse("bob=b"))


@pytest.fixture
def config(cluster):
    return RouterConfig(cluster.model, ("toy",), cluster.redis.url, "test", grpc_port=0, http_port=0, processes=2)


@pytest.fixture
async def start(cluster, config):
    """Starts a worker and two processes. Returns those, and a caller of each."""
    async with AsyncExitStack() as stack:

        async def start(**settings):
            worker = await cluster.add_worker("w", cache_tokens=1024)
            routers = await stack.enter_async_context(run_routers(replace(config, api_keys=KEYS, **settings)))
            await routers.wait_for_links([worker.member])
            return routers, [await caller_of(router_processes()[number], routers.http_url) for number in (0, 1)]

        yield start
    assert not router_processes()


def counters(samples):
    names = {key: key if isinstance(key, str) else key[0] for key in samples}
    return {key: samples[key] for key, name in names.items() if name.endswith(("_total", "_sum", "_count", "_bucket"))}


async def test_whichever_process_answers_tells_of_all(start, cluster, tmp_path):
    log = tmp_path / "usage"
    routers, callers = await start(usage_log=str(log))
    for number in range(4):
        assert await callers[number % 2].complete(prompt(0, 40), **{"x-request-id": f"r{number}"}) == 200
        records = await read_records(log, number + 1)
    log.rename(tmp_path / "rotated")
    assert await callers[1].complete(prompt(0, 40), key="b") == 200
    await read_records(log, 1)

    alone = await scrape(await cluster.add_router())
    for caller in callers:
        samples = await caller.get("/metrics")
        assert list(samples) == list(alone)
        assert samples.token_sums == (200, 96, 5)
        assert samples["requests_total", "ok"] == samples["time_to_first_token_seconds_count"] == 5
        assert (samples["workers"], samples["index_reachable"], samples["worker_kv_cache_tokens", "w"]) == (1, 1, 1024)
        assert (await caller.get("/status"))["totals"]["cached_tokens"] == 96
        assert (await caller.get("/status", key="b"))["totals"]["prompts"] == 1
        recent = await caller.get("/requests")
        for name in ("prompt_tokens", "cached_tokens"):
            assert sum(minute[name] for minute in recent["last_hour"]) == sum(record[name] for record in records)
        assert sorted(recent["requests"], key=lambda record: record["id"]) == records
        assert [record["time"] for record in recent["requests"]] == [record["time"] for record in records[::-1]]
        assert recent["saved_prefill_seconds"] == pytest.approx(samples["saved_prefill_seconds_total"])
        assert [record["key_name"] for record in (await caller.get("/requests", key="b"))["requests"]] == ["bob"]
    async with AsyncClient(routers.grpc_address, api_key="a") as client:
        assert (await client.status()).totals.prompts == 4

    for label in (1, 2):
        await callers[0].complete(prompt(label, 1000))

    async def counts_evictions_once():
        shown = [await callers[1].get("/metrics"), await scrape(cluster.routers[0])]
        return shown[0]["worker_evicted_blocks_total", "w"] == shown[1]["worker_evicted_blocks_total", "w"] > 60

    await until(counts_evictions_once)


async def test_what_waits_is_added_up_and_each_process_takes_its_share_of_the_limit(start, cluster):
    routers, watchers = await start(max_waiting_requests=4)
    gate, calls = cluster.workers["w"].gate, []
    gate.close()

    async def send(number, tokens):
        caller = await caller_of(router_processes()[number], routers.http_url)
        calls.append(asyncio.create_task(caller.complete(prompt(len(calls), tokens))))

    async def both_show(*expected):
        names = ("waiting_requests", "waiting_prompts", ("worker_waiting_prompts", "w"))
        return all([tuple(map((await watcher.get("/metrics")).get, names)) == expected for watcher in watchers])

    await send(1, 8)
    await until(lambda: both_show(1, 0, 1))
    await send(0, 900)
    await until(lambda: both_show(2, 0, 2))
    await send(0, 900)  # The worker has no room for this one.
    await until(lambda: both_show(3, 1, 2))
    assert [(await watcher.get("/status"))["waiting_prompts"] for watcher in watchers] == [1, 1]
    await send(0, 8)
    await asyncio.wait(calls[-1:], timeout=10)
    gate.open()
    assert await asyncio.gather(*calls) == [200, 200, 200, 429]
    await until(lambda: both_show(0, 0, 0))


async def test_a_process_that_dies_or_hangs_is_replaced_and_no_counter_goes_back(start, monkeypatch, caplog):
    monkeypatch.setattr(parent, "_RESTART_SECONDS", 0.1)
    monkeypatch.setattr(parent, "_PATIENCE_POLLS", 2)
    routers, (survivor, caller) = await start()
    for sent, fault in enumerate((signal.SIGKILL, signal.SIGSTOP), start=1):
        assert await caller.complete(prompt(sent, 40)) == 200
        await caller.get("/requests")
        before = counters(await survivor.get("/metrics"))
        assert before["requests_total", "ok"] == sent
        lost = router_processes()[1]
        lost.send_signal(fault)
        assert counters(await survivor.get("/metrics")) == before

        successor = await until(lambda lost=lost: not lost.is_running() and router_processes().get(1))
        await until(lambda new=successor: [c.status for c in new.net_connections()].count(psutil.CONN_LISTEN) == 2)
        caller = await caller_of(successor, routers.http_url)
        assert counters(await caller.get("/metrics")) == before
        assert len((await caller.get("/requests"))["requests"]) == sent
    assert caplog.text.count("router process 1 was killed by signal 9") == 2


async def test_one_client_takes_turns_over_the_processes(start, capfd, monkeypatch):
    monkeypatch.setattr("warmroute.client_channels._CONNECTIONS_PER_PROCESS", 20)  # So that luck plays no part.
    monkeypatch.setattr("warmroute.local.routers.logs_are_json", lambda: True)
    routers, _ = await start()

    def served():
        """capfd has put a file there. Emptying it, as `readouterr` does, could lose a line that is being written."""
        return Counter(re.findall(r'a request ended", "process": "(\d)"', os.pread(2, 2**24, 0).decode()))

    async def served_after(call, count):
        total = served().total() + count
        for _ in range(count):
            await call()
        await until(lambda: served().total() == total)
        return served()

    with Client(routers.grpc_address, api_key="a") as plain, Client(routers.grpc_address, api_key="a") as streaming:
        async with (
            AsyncClient(routers.grpc_address, api_key="a") as waiting,
            AsyncClient(routers.grpc_address, api_key="a") as waiting_stream,
        ):
            for call in (
                lambda: asyncio.to_thread(plain.generate, "hi", max_tokens=1),
                lambda: asyncio.to_thread(list, streaming.stream("hi", max_tokens=1)),
                lambda: waiting.generate("hi", max_tokens=1),
                lambda: collect(waiting_stream.stream("hi", max_tokens=1)),
            ):
                before = await served_after(call, 40)
                assert await served_after(call, 20) - before == {"0": 10, "1": 10}


async def test_a_worker_counts_only_once_every_process_can_use_it(cluster, monkeypatch):
    async def ask_all(_):
        return figures

    first, second = await cluster.add_router(), await cluster.add_router()
    tellers = [FigureTeller(router.running.router) for router in (first, second)]
    monkeypatch.setattr(first.running.router, "ask_all", ask_all)
    caller, tally = Caller(first.running.http_url), Tally()
    tally.add(1, None, tellers[1].tell(None))
    await cluster.add_worker("w")
    for number, expected in enumerate([(503, 0), (200, 1)]):
        tally.add(number, None, tellers[number].tell(None))
        figures = tally.total(None, answering=(0, 1))
        assert ((await caller.send("/ready"))[0], len((await first.client.status()).workers)) == expected


async def test_no_other_router_can_take_the_ports_even_while_no_process_listens(config, monkeypatch):
    async def start_none(_):
        return 0

    monkeypatch.setattr(parent.RouterProcesses, "start", start_none)
    async with run_routers(config) as routers:
        for processes in (1, 2):
            for name in ("http_port", "grpc_port"):
                second = replace(config, processes=processes, **{name: getattr(routers.config, name)})
                with pytest.raises(StartError, match="already in use"):
                    await run_routers(second).__aenter__()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((config.host, routers.config.http_port))


async def test_macos_is_refused(config, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(StartError, match="--processes needs Linux"):
        await run_routers(config).__aenter__()
