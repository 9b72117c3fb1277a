"""A live cluster whose Redis fails over, or is away for long."""

import aiohttp
import pytest

from tests.support.chat import write_chat_model
from tests.support.cluster import prompt
from tests.support.proxies import run_proxy
from tests.support.redis_process import RedisProcess, SentinelProcess
from tests.support.vllm import add_vllm
from tests.support.waiting import until
from warmroute_index import sentinel as sentinels
from warmroute_index.errors import IndexUnreachableError


async def predicted(router, token_ids):
    explanation = await router.client.explain(token_ids)
    return max(match.predicted_cached_tokens for match in explanation.prompts[0].workers)


async def check_that_all_follow(cluster, primary):
    """Prompt 0 was run before the failover."""
    old = cluster.routers[0]
    await old.client.generate(prompt(1, 100), max_tokens=1)
    cluster.redis.url = f"redis://127.0.0.1:{primary.port}"
    new = await cluster.add_router()
    await until(lambda: new.workers)
    await old.client.generate(prompt(2, 100), max_tokens=1)
    for router in (old, new):
        for label in range(3):
            assert await until(lambda router=router, label=label: predicted(router, prompt(label, 100))) == 96


async def test_all_follow_a_primary_that_becomes_a_replica_with_its_sockets_open(cluster):
    with RedisProcess() as successor:
        async with run_proxy(cluster.redis.port) as endpoint:  # The address of a managed Redis.
            cluster.redis.url = f"redis://{endpoint.address}"
            client = await cluster.start(1)
            await client.generate(prompt(0, 100), max_tokens=1)
            endpoint.target_port = successor.port
            cluster.redis.client.replicaof("127.0.0.1", successor.port)
            await check_that_all_follow(cluster, successor)
            await cluster.close()


@pytest.mark.parametrize(("cause", "has_mirror"), [("killed", False), ("ordered", True)])
async def test_a_sentinel_failover_needs_no_restart(cluster, tmp_path, monkeypatch, cause, has_mirror):
    """After an ordered one the old primary takes writes for many seconds, so no error would show the change."""
    monkeypatch.setattr(sentinels, "_POLL_SECONDS", 0.05)
    first = cluster.redis
    first.client.config_set("repl-diskless-sync-delay", 0)
    with RedisProcess("--replicaof", "127.0.0.1", first.port, "--dir", tmp_path) as second:
        await until(lambda: second.client.info("replication")["master_link_status"] == "up")
        with SentinelProcess(tmp_path, first.port) as sentinel:
            first.url = f"redis+sentinel://{sentinel.address}/index"
            await (add_vllm(cluster, "w") if has_mirror else cluster.add_worker("w"))
            await (await cluster.add_router()).client.generate(prompt(0, 100), max_tokens=1)
            await until(
                lambda: any(each["master-link-status"] == "ok" for each in sentinel.client.sentinel_slaves("index"))
            )
            if cause == "killed":
                first.kill()
            else:
                sentinel.client.sentinel_failover("index")
            await until(lambda: sentinel.client.sentinel_master("index")["port"] == second.port)
            await check_that_all_follow(cluster, second)
            if cause == "ordered":
                assert first.client.info("replication")["role"] == "master"
            await cluster.close()


async def take_turns(router, turns):
    """Of seven chats. Returns the worker of each, and whether it was warm there."""
    served = []
    for label in "abcdefg":
        messages = [{"role": "user", "content": label * 200}] * turns
        url = f"{router.running.http_url}/v1/chat/completions"
        async with aiohttp.request("POST", url, json={"messages": messages, "max_tokens": 1}) as reply:
            (usage,) = (await reply.json())["usage"]["prompts"]
        served.append((usage["worker"], usage["cached_tokens"] >= 192))
    return served


@pytest.mark.parametrize("has_mirrors", [False, True])
async def test_chats_stay_on_their_workers_until_redis_is_back_and_refilled(cluster, tmp_path, has_mirrors):
    cluster.model, _ = write_chat_model(tmp_path)
    for name in "wxyz":
        await (add_vllm(cluster, name) if has_mirrors else cluster.add_worker(name))
    router = await cluster.add_router()
    fleet = router.running.router.model.fleet
    homes = [(worker, True) for worker, _ in await take_turns(router, 1)]
    assert len(set(homes)) == 4

    cluster.redis.kill()
    assert await take_turns(router, 2) == homes
    await until(lambda: not fleet.index_reachable)
    assert await take_turns(router, 3) == homes

    async def stay_away(*_):
        raise IndexUnreachableError("not yet")

    with pytest.MonkeyPatch.context() as patch:  # Redis then lists no worker, as when all leases have run out.
        patch.setattr("warmroute_index.store.IndexStore.join", stay_away)
        cluster.redis.start()
        await until(lambda: fleet.index_reachable)
        assert await take_turns(router, 4) == homes
