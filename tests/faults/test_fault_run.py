"""Load on two routers and four workers while parts fail. `make test-faults` is the long form of the first test."""

import asyncio
import random
import signal

import pytest

from tests.faults.cluster import ProcessCluster
from tests.faults.load import Load, random_prompt
from tests.faults.tier_faults import TIER_FAULTS
from tests.support.waiting import until

pytestmark = pytest.mark.timeout(1800)


async def kill_a_worker(cluster, rng, _):
    worker = rng.choice(cluster.workers)
    await worker.end(signal.SIGKILL)
    await worker.start()


async def restart_a_worker(cluster, rng, _):
    worker = rng.choice(cluster.workers)
    await worker.end(signal.SIGTERM)
    await worker.start()


async def pause_a_worker(cluster, rng, seconds):
    worker = rng.choice(cluster.workers)
    worker.signal(signal.SIGSTOP)
    await asyncio.sleep(seconds)
    worker.signal(signal.SIGCONT)


async def flush_redis(cluster, *_):
    cluster.redis.client.flushall()


async def pause_redis(cluster, _, seconds):
    cluster.redis.pause()
    await asyncio.sleep(seconds)
    cluster.redis.resume()


async def restart_redis(cluster, _, seconds):
    cluster.redis.kill()
    await asyncio.sleep(seconds / 4)
    cluster.redis.start()


WORKER_FAULTS = (kill_a_worker, restart_a_worker, pause_a_worker)
REDIS_FAULTS = (flush_redis, pause_redis, restart_redis)


async def test_no_request_fails_or_differs_and_all_is_cleaned_up(toy_model, pytestconfig):
    seed, faults, requests = (pytestconfig.getoption(name) for name in ("fault_seed", "faults", "fault_requests"))
    rng, done = random.Random(seed), 0
    async with ProcessCluster(toy_model) as cluster:
        async with Load(cluster, seed) as load:
            while done < faults:
                # Each round has every kind of fault, and each fault of a worker overlaps one of Redis.
                for pair in zip(rng.sample(WORKER_FAULTS, 3), rng.sample(REDIS_FAULTS, 3), strict=True):
                    goal = max(load.requests + 20, requests * (done + 1) // (faults + 6))
                    await until(lambda goal=goal: load.has_done(goal), seconds=120)
                    # Only a long run pauses for longer than a ping, and than a lease.
                    seconds = rng.choice([0.5, 2, 7, 12]) if faults > 6 else 1.5
                    await asyncio.gather(*(fault(cluster, rng, seconds) for fault in pair))
                    await cluster.until_whole()
                    done += 2
                for fault in TIER_FAULTS:
                    await fault(cluster, rng)
                    done += 1
            await until(lambda: load.has_done(requests), seconds=600)
        await cluster.until_settled()

        for _ in range(100):  # The counts agree. These show that the blocks do too.
            (usage,) = (await rng.choice(cluster.clients).generate(random_prompt(rng), max_tokens=1)).usage.prompts
            assert usage.predicted_cached_tokens == usage.cached_tokens
    assert load.cached_tokens > 0
    print(f"seed {seed}: {load.requests} requests and {done} faults")


async def test_a_rolling_restart_that_changes_the_block_size_fails_no_request(toy_model):
    async with ProcessCluster(toy_model, workers=3) as cluster:
        async with Load(cluster, 0, reconnects=True) as load:
            for part in (*cluster.workers, *cluster.routers):
                goal = load.requests + 20
                await until(lambda goal=goal: load.has_done(goal), seconds=60)
                await part.end(signal.SIGTERM)
                part.arguments += ["--block-size", 32] if part in cluster.workers else []
                await part.start()
                await cluster.until_whole()
        await cluster.until_settled()
        assert {worker.block_size for worker in (await cluster.clients[0].status()).workers} == {32}
