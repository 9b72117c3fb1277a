"""Tenants through the commands, with two router processes."""

import asyncio
import signal

import pytest

from tests.support.cluster import GREEDY, prompt
from tests.support.commands import Command, run
from tests.support.observing import parse_samples
from tests.support.router_processes import caller_of, router_processes
from tests.support.tenants import with_tenants
from tests.support.waiting import until
from warmroute import AsyncClient

CONFIG = "tenants:\n  ann: {requests_per_minute: 3}\n  ops: {admin: true}\n  serach: {weight: 2}\n"


async def test_keys_limits_and_an_admins_view_hold_across_processes(cluster, tmp_path):
    keys, config = tmp_path / "keys", tmp_path / "config.yaml"
    keys.write_text("ann=a\nbob=b\nops=o\n")
    config.write_text(CONFIG)
    worker = await cluster.add_worker("w")
    flags = ["--cluster", "test", "--redis", cluster.redis.url, "--http-port", 0, "--grpc-port", 0]
    flags += ["--served-model-name", "toy", "--processes", 2, "--api-key", f"@{keys}", "--config", config]
    with Command("router", cluster.model, *flags) as command:
        address = await asyncio.to_thread(command.grpc_address)
        url = command.wait_for(r"(http://127\S+?)(/v1)?\s")[1]
        assert "tenant 'serach' is neither the name nor the group of any API key" in command.stderr
        callers = [await caller_of(process, url) for process in router_processes(command.process.pid).values()]

        statuses = [await callers[n % 2].complete(prompt(0, 65), **{"x-request-id": f"r{n}"}) for n in range(5)]
        assert statuses == [200, 200, 200, 429, 429]
        assert await callers[0].complete(prompt(0, 65), "b") == 200
        for caller in callers:
            await check_what_each_key_sees(caller)
        port = address.rpartition(":")[2]
        told = await asyncio.to_thread(run, "explain", "--request", "r1", "--grpc-port", port, "--api-key", "a")
        assert "Prompt 0 ran on w, with 64 of its 65 tokens cached.\nhit: " in told.stdout

        worker.gate.close()
        async with AsyncClient(address, api_key="b") as client:
            running = asyncio.create_task(client.generate("Hello", max_tokens=5, **GREEDY))
            await until(lambda: worker.gate.is_blocking)
            keys.write_text("ann=a\nbob=a\n")
            command.process.send_signal(signal.SIGHUP)
            await until(lambda: "'ann' and 'bob' have the same key" in command.stderr)
            assert (await callers[0].send("/status", key="b"))[0] == 200
            keys.write_bytes(b"\xef\xbb\xbfann=a\r\nbob=new\r\n")
            await until(lambda: "again: 2 keys" in command.stdout + command.stderr, seconds=5)
            worker.gate.open()
            assert (await running).usage.completion_tokens == 5
        callers = [await caller_of(process, url) for process in router_processes(command.process.pid).values()]
        for caller in callers:
            assert [(await caller.send("/status", key=key))[0] for key in ("b", "o", "new")] == [401, 401, 200]


async def check_what_each_key_sees(caller):
    own, everyones = [await caller.get("/status", key) for key in "bo"]
    assert (own["tenants"], own["totals"]["prompts"], everyones["totals"]["prompts"]) == ([], 1, 4)
    assert [list(tenant.values()) for tenant in everyones["tenants"]] == [
        ["ann", 5, 2, 195, 128, 3],
        ["bob", 1, 0, 65, 0, 1],
    ]
    assert [len((await caller.get("/requests", key))["requests"]) for key in "oab"] == [6, 5, 1]
    assert [(await caller.send("/requests?id=r1", key=key))[0] for key in "aob"] == [200, 200, 404]
    for key in ("a", "wrong"):
        _, text = await caller.send("/metrics", key=key)
        assert ("ann" in text.replace("cannot", ""), parse_samples(text)["model_cached_tokens_total", "toy"]) == (
            False,
            128,
        )
    samples = await caller.get("/metrics", "o")
    assert [samples["tenant_prompt_tokens_total", "toy", name] for name in ("ann", "bob")] == [195, 65]


@pytest.mark.parametrize("shape", ["flood", "choices"])
async def test_a_small_request_is_served_beside_another_keys_flood(cluster, shape):
    worker = await cluster.add_worker("w", cache_tokens=2**21)
    router = await cluster.add_router(**with_tenants(ann={}))
    address = router.running.grpc_address
    async with AsyncClient(address, api_key="ann") as ann, AsyncClient(address, api_key="bob") as bob:
        options = {"max_tokens": 2000, "priority": -1000, "ignore_eos": True}
        requests = [[prompt(n, 20) for n in range(32)]] if shape == "choices" else [[prompt(n, 20)] for n in range(40)]
        flood = [asyncio.create_task(ann.generate(prompts, n=128, **options)) for prompts in requests]
        await until(lambda: router.waiting_prompts > 20 and worker.gate.steps > 2)
        assert (await bob.generate("Hello", max_tokens=2, timeout=15, **GREEDY)).usage.completion_tokens == 2
        assert router.waiting_prompts > 20
        for call in flood:
            call.cancel()
    await cluster.until_idle()
