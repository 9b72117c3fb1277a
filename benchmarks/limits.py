"""How a router copes with size, age and loss. Live, with real Redis, in front of simulated workers.

The router is a process of its own. Its memory is read from Linux's /proc.
"""

import asyncio
import os
import random
import re
import statistics
import string
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import click
import psutil
from rig import cpu_seconds, verdict

from tests.index.blocks import member
from tests.support.cluster import GREEDY, Cluster, collect
from tests.support.commands import FREE_PORTS, Command
from tests.support.models import write_description
from tests.support.redis_process import RedisProcess
from tests.support.waiting import until
from warmroute import AsyncClient
from warmroute_index.events import BlockStored
from warmroute_index.hashing import index_keys
from warmroute_index.publisher import Publisher
from warmroute_index.store import IndexStore, Query

GROWTH, ROUNDS = 10, 5
FLAT_TARGET, FLUSH_TARGET_SECONDS, KILL_TARGET_SECONDS = 1.05, 5.0, 2.0
FLUSHED_BLOCKS, CHAIN_BLOCKS = 1_000_000, 500
AGE_PROMPT_TOKENS, AGE_CALLERS = 4096, 50
FILLING_REQUESTS = 12_000
"""So many fill the router's caches of ids, hashes and text. That of text is the last, after about 10,300."""
rng = random.Random(0)
WORDS = ["".join(rng.choices(string.ascii_lowercase, k=7)) + " " for _ in range(2000)]


def cold_prompt(tokens: int) -> list[int]:
    return rng.choices(range(2, 2000), k=tokens)


def cold_text(tokens: int) -> str:
    """Random words. The toy tokenizer has one token for each character."""
    return "".join(rng.choices(WORDS, k=tokens // len(WORDS[0])))


WORKLOADS: dict[str, tuple[int, Callable[[AsyncClient, int], Awaitable[object]]]] = {
    "prompt tokens": (8192, lambda client, size: client.generate(cold_prompt(size), max_tokens=1)),
    "prompts in a list": (
        32,
        lambda client, size: client.generate([cold_prompt(256) for _ in range(size)], max_tokens=1),
    ),
    "streams": (
        64,
        lambda client, size: asyncio.gather(
            *(collect(client.stream(cold_prompt(256), max_tokens=32, **GREEDY)) for _ in range(size))
        ),
    ),
}


def memory_mib(pid: int, field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


@asynccontextmanager
async def fresh_router(cluster: Cluster) -> AsyncIterator[tuple[Command, AsyncClient]]:
    with Command("router", cluster.model, "--redis", cluster.redis.url, "--cluster", "test", *FREE_PORTS) as router:
        async with AsyncClient(await asyncio.to_thread(router.grpc_address)) as client:
            await until_workers(client, len(cluster.workers))
            await client.generate("warm up", max_tokens=2)
            yield router, client


async def until_workers(client: AsyncClient, count: int) -> None:
    async def are_listed() -> bool:
        return len((await client.status()).workers) == count

    await until(are_listed, seconds=60)


async def measure_growth(cluster: Cluster) -> list[bool]:
    met = []
    for name, (usual, run) in WORKLOADS.items():
        figures = []
        for size in (usual, GROWTH * usual):
            async with fresh_router(cluster) as (router, client):
                pid, costs = router.process.pid, []
                for _ in range(ROUNDS):
                    before = cpu_seconds(pid)
                    await run(client, size)
                    costs.append(cpu_seconds(pid) - before)
                figures.append((statistics.median(costs), memory_mib(pid, "VmHWM")))
        (seconds, mib), (more_seconds, more_mib) = figures
        label = f"{GROWTH * usual} against {usual} {name}"
        cpu, memory = f"{more_seconds * 1e3:.0f} and {seconds * 1e3:.1f} ms", f"{more_mib:.1f} and {mib:.1f} MiB"
        met.append(verdict(f"{label}, CPU {cpu}", [more_seconds / seconds], GROWTH))
        met.append(verdict(f"{label}, peak memory {memory}", [more_mib / mib], GROWTH))
    return met


async def send_cold_prompts(client: AsyncClient, url: str, count: int) -> None:
    """Send new prompts under new salts. Ids and text, over gRPC and HTTP, each make a quarter of them."""
    numbers = iter(range(count))

    async def call_in_turn(http: aiohttp.ClientSession) -> None:
        for number in numbers:
            write = cold_prompt if number % 4 < 2 else cold_text
            prompt = write(AGE_PROMPT_TOKENS)
            options = {"max_tokens": 2, "cache_salt": str(rng.random())}
            if number % 2:
                await client.generate(prompt, **options)
            else:
                async with http.post(f"{url}/completions", json={"prompt": prompt, "stream": True, **options}) as reply:
                    reply.raise_for_status()
                    await reply.read()

    async with aiohttp.ClientSession() as http:
        await asyncio.gather(*(call_in_turn(http) for _ in range(AGE_CALLERS)))


async def measure_age(cluster: Cluster, requests: int) -> bool:
    """Whether memory stays flat once the caches are full."""
    async with fresh_router(cluster) as (router, client):
        url = router.wait_for(r"OpenAI +(\S+)")[1]
        pid = router.process.pid
        empty_mib = memory_mib(pid, "VmRSS")
        await send_cold_prompts(client, url, FILLING_REQUESTS)
        full_mib = memory_mib(pid, "VmRSS")
        print(f"memory: {empty_mib:.1f} MiB at the start, {full_mib:.1f} after {FILLING_REQUESTS} requests", flush=True)
        await send_cold_prompts(client, url, requests - FILLING_REQUESTS)
        aged_mib = memory_mib(pid, "VmRSS")
    label = f"memory after {requests} requests, {aged_mib:.1f} MiB, against that with the caches just filled"
    return verdict(label, [aged_mib / full_mib], FLAT_TARGET)


async def measure_kill(cluster: Cluster) -> bool:
    async with fresh_router(cluster) as (_, client):
        with Command(
            "worker", cluster.model, "--simulated", "--redis", cluster.redis.url, "--cluster", "test"
        ) as extra:
            await until_workers(client, len(cluster.workers) + 1)
            started = time.perf_counter()
            psutil.Process(extra.process.pid).kill()
            await until_workers(client, len(cluster.workers))
            seconds = time.perf_counter() - started
    return verdict("a killed worker is out of use after", [seconds], KILL_TARGET_SECONDS, " s")


async def measure_flush(redis: RedisProcess) -> bool:
    store, sample = IndexStore(redis.url, "flushed"), []
    publisher = Publisher(store, member("w"))
    await publisher.start()
    for number in range(FLUSHED_BLOCKS // CHAIN_BLOCKS):
        digests = [os.urandom(32) for _ in range(CHAIN_BLOCKS)]
        links = enumerate(zip(digests, [None, *digests], strict=False), start=1)
        publisher.record([BlockStored((digest,), parent, 0, 16 * depth) for depth, (digest, parent) in links])
        sample += [Query(index_keys(digests))] * (number % 100 == 99)
        await publisher.settled()

    async def all_match() -> bool:
        await asyncio.sleep(0.05)
        if redis.client.hlen(store.keys[0]) <= FLUSHED_BLOCKS:
            return False
        return all(answer.matched_units == {publisher.worker_id: CHAIN_BLOCKS} for answer in await store.lookup(sample))

    times = []
    for _ in range(3):
        await until(all_match, seconds=120)
        redis.client.flushall()
        started = time.perf_counter()
        await until(all_match, seconds=120)
        times.append(time.perf_counter() - started)
    await publisher.stop()
    await store.close()
    label = f"{FLUSHED_BLOCKS} blocks match again after a flush, at worst in"
    return verdict(label, [max(times)], FLUSH_TARGET_SECONDS, " s")


async def measure(parts: tuple[str, ...], requests: int) -> list[bool]:
    with RedisProcess() as redis, tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(redis, write_description(Path(folder), max_position_embeddings=131_072))
        try:
            for number in range(4):
                await cluster.add_worker(f"worker-{number}", cache_tokens=131_072)
            met = await measure_growth(cluster) if "growth" in parts else []
            met += [await measure_age(cluster, requests)] if "age" in parts else []
            met += [await measure_kill(cluster)] if "loss" in parts else []
        finally:
            await cluster.close()
        return met + ([await measure_flush(redis)] if "loss" in parts else [])


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(["growth", "age", "loss"]))
@click.option(
    "--requests",
    type=click.IntRange(FILLING_REQUESTS, min_open=True),
    default=100_000,
    show_default=True,
    help="For the part `age`, with those that fill the caches.",
)
def main(parts: tuple[str, ...], requests: int) -> None:
    sys.exit(0 if all(asyncio.run(measure(parts or ("growth", "age", "loss"), requests))) else 1)


if __name__ == "__main__":
    main()
