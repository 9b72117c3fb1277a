"""Chats on outside servers while those sicken and die. `make test-faults` is the long form."""

import asyncio
import random
import resource
import signal
from functools import partial
from urllib.parse import urlsplit

import psutil
import pytest

from tests.faults.outside import ChatLoad, OutsideCluster
from tests.faults.test_fault_run import REDIS_FAULTS
from tests.support.waiting import until

pytestmark = pytest.mark.timeout(7200)

FEW_FILES = 320


async def ail(cluster, server, seconds, **ailment):
    await server.ail(**ailment)
    await asyncio.sleep(seconds)
    await server.ail()


async def kill(cluster, server, _):
    await server.end(signal.SIGKILL)
    await server.start()


async def pause(cluster, server, seconds):
    server.signal(signal.SIGSTOP)
    await asyncio.sleep(seconds)
    server.signal(signal.SIGCONT)


async def restart_mirrors(cluster, *_):
    await cluster.mirrors.end(signal.SIGKILL)
    await cluster.mirrors.start()


async def block_usage_log(cluster, rng, seconds):
    log = rng.choice(cluster.logs)
    for router in cluster.routers:  # Or one might make a new file in between.
        router.signal(signal.SIGSTOP)
    log.rename(f"{log}.{rng.random()}")
    log.mkdir()
    for router in cluster.routers:
        router.signal(signal.SIGCONT)
    await asyncio.sleep(seconds)
    log.rmdir()
    await until(log.is_file)


async def use_up_open_files(cluster, rng, seconds):
    """Callers that connect and say nothing take all that one router has."""
    url, router = rng.choice(list(zip(cluster.urls, cluster.routers, strict=True)))
    process = psutil.Process(router.command.process.pid)
    usual = process.rlimit(resource.RLIMIT_NOFILE)
    process.rlimit(resource.RLIMIT_NOFILE, (FEW_FILES, usual[1]))
    port = urlsplit(url).port
    silent = [await asyncio.open_connection("127.0.0.1", port) for _ in range(FEW_FILES)]
    await asyncio.sleep(seconds)
    for _, writer in silent:
        writer.close()
    process.rlimit(resource.RLIMIT_NOFILE, usual)


OTHER_FAULTS = [*REDIS_FAULTS, restart_mirrors, block_usage_log, use_up_open_files]
QUICK_FAULTS = [
    *(partial(ail, status=status) for status in (500, 503, 429)),
    partial(ail, is_asleep=True),
    kill,
]
SERVER_FAULTS = [
    *QUICK_FAULTS,
    partial(ail, is_frozen=True),
    partial(ail, slowdown=30),
    partial(ail, metrics_seconds=11),
    partial(ail, swallows=True),
    pause,
]


async def test_no_chat_fails_or_differs_and_each_has_one_record(tmp_path, pytestconfig):
    seed, faults, requests = (pytestconfig.getoption(name) for name in ("fault_seed", "faults", "fault_requests"))
    rng = random.Random(seed)
    is_long = faults > 6
    kinds = []
    done = 0
    async with OutsideCluster(tmp_path) as cluster:
        async with ChatLoad(cluster, seed) as load:
            while done < faults:
                goal = max(len(load.usages) + 20, requests * done // (faults + 6))
                await until(lambda goal=goal: load.has_done(goal), seconds=180)
                # Two servers fail at a time, and with them Redis, the mirrors, a usage log or a router's open files.
                seconds = rng.choice([0.5, 2, 7, 12]) if is_long else 2.5
                running = [rng.choice(OTHER_FAULTS)(cluster, rng, seconds)]
                for server in rng.sample(cluster.servers, 2):
                    pool = SERVER_FAULTS if is_long else QUICK_FAULTS
                    kinds = kinds or rng.sample(pool, len(pool))
                    running.append(kinds.pop()(cluster, server, seconds))
                await asyncio.gather(*running)
                await cluster.until_whole()
                done += len(running)
            await until(lambda: load.has_done(requests), seconds=1800)

        async def is_settled():
            await asyncio.sleep(0.1)
            views = await cluster.workers()
            return not any(view["in_flight"] or view["queued_prefill_tokens"] for view in views)

        await until(is_settled)
        assert not load.failures
        await until(lambda: len(cluster.records()) >= len(load.usages) + len(load.refused))
        records = cluster.records()
    assert sorted(each["id"] for each in records if each["outcome"] == "overloaded") == sorted(load.refused)
    records = [each for each in records if each["outcome"] != "overloaded"]
    assert len(records) == len(load.usages)
    assert {each["id"]: (each["prompt_tokens"], each["completion_tokens"]) for each in records} == load.usages
    assert {each["outcome"] for each in records} == {"ok"}
    moved = sum(each["failovers"] > 0 for each in records)
    assert moved
    print(f"seed {seed}: {len(records)} requests, of which {moved} moved, and {done} faults")
    print(f"{len(load.refused)} were first refused by a router without open files")
