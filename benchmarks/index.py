"""How lookup, placement and Redis's memory grow. Live, with a real Redis; workers are only records in it.

CPU is that of this process and of Redis together.
"""

import asyncio
import random
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

import click
import uvloop
from rig import cpu_seconds, verdict

from tests.index.blocks import member
from tests.support.redis_process import RedisProcess
from warmroute_index.hashing import KEY_BYTES
from warmroute_index.ledger import Batch
from warmroute_index.members import Capability, ChainKind, Member, WorkerId, new_worker_id
from warmroute_index.store import IndexStore
from warmroute_index.tiers import Tier, TierSpace, View
from warmroute_proto.link.jobs import Gauges, Load, Report, Sampling
from warmroute_router.dispatch.lookup import look_up
from warmroute_router.placement.placer import Placer
from warmroute_router.placement.policies import POLICIES
from warmroute_router.placement.tickets import Ticket
from warmroute_router.request import Prompt

BLOCK_TOKENS, INDEX_BLOCKS, ROUNDS, REPEATS = 16, 1_000_000, 9, 200
GROWTH_TARGET, MEMORY_TARGET_BYTES = 4.0, 100
RECORD = member("w", context_tokens=2**18, cache_tokens=2**19)
TIERED = replace(
    RECORD,
    tiers=(TierSpace(Tier.HOST),),
    capabilities=frozenset([Capability.PULL]),
    kv_digest="kv",
    pull_address="w:2",
    offered_tiers=tuple(Tier),
)
rng = random.Random(0)


class Cluster:
    def __init__(self, store: IndexStore, record: Member) -> None:
        self.store, self.placer = store, Placer(POLICIES["warm"])
        self.record = record
        self.batches: dict[WorkerId, int] = {}

    async def add_workers(self, count: int) -> list[WorkerId]:
        for number in range(count):
            worker_id, record = new_worker_id(), replace(self.record, name=f"w{number}", address=f"w{number}:1")
            await self.store.join(worker_id, record)
            self.batches[worker_id] = 0
            # No two are alike, as in a cluster at work.
            others = Load(sequences := rng.randint(1, 16), 0, sequences * rng.randint(2000, 8000))
            gauges = Gauges(RECORD.cache_tokens, others.context_tokens)
            self.placer.add_worker(record, Report(worker_id, others, gauges))
        return list(self.batches)

    async def hold(self, worker_id: WorkerId, keys: bytes) -> None:
        """A worker with host memory has only the first half on its device."""
        items = tuple(keys[at : at + KEY_BYTES] for at in range(0, len(keys), KEY_BYTES))
        views = {View.DEVICE: items[: len(items) // 2], View.HOST: items} if self.record.tiers else {View.DEVICE: items}
        for view, held in views.items():
            self.batches[worker_id] += 1
            await self.store.write(worker_id, self.batches[worker_id], Batch(True, held, views=(view,)))

    async def look_up(self, keys: bytes) -> Ticket:
        prompt = Prompt(bytes(4 * BLOCK_TOKENS * len(keys) // KEY_BYTES), Sampling(128))
        (match,) = await look_up(self.store, [prompt], [{ChainKind(RECORD.layout): keys}])
        assert match.units
        return Ticket(prompt, match)

    async def place(self, keys: bytes) -> None:
        ticket, now = await self.look_up(keys), time.monotonic()
        self.placer.arrive([ticket])
        (assignment,) = self.placer.assign(now)
        assert assignment.offer.predicted_tokens > 2048
        self.placer.release(ticket, now)


def random_keys(tokens: int) -> bytes:
    return rng.randbytes(tokens // BLOCK_TOKENS * KEY_BYTES)


async def compare(label: str, redis_pid: int, usual: Callable[[], Awaitable], large: Callable[[], Awaitable]) -> bool:
    costs: tuple[list[float], list[float]] = [], []
    for _ in range(ROUNDS):
        for call, own in zip((large, usual), costs, strict=True):
            before = time.process_time() + cpu_seconds(redis_pid)
            for _ in range(REPEATS):
                await call()
            own.append((time.process_time() + cpu_seconds(redis_pid) - before) / REPEATS)
    medians = " and ".join(f"{statistics.median(own) * 1e6:.0f}" for own in costs)
    return verdict(f"{label}, {medians} us", [one / other for one, other in zip(*costs, strict=True)], GROWTH_TARGET)


async def measure_memory_and_length(redis: RedisProcess, pid: int, record: Member) -> list[bool]:
    cluster = Cluster(IndexStore(redis.url, "long", lease_seconds=3600), record)
    workers, before = await cluster.add_workers(16), redis.client.info("memory")["used_memory"]
    for number in range(INDEX_BLOCKS // 1000):
        await cluster.hold(workers[number % 16], random_keys(1000 * BLOCK_TOKENS))
    size = (redis.client.info("memory")["used_memory"] - before) / INDEX_BLOCKS
    met = [verdict(f"Redis memory for each of {INDEX_BLOCKS} blocks", [size], MEMORY_TARGET_BYTES, " B")]

    short, long = random_keys(8192), random_keys(131_072)
    for keys in (short, long):
        for worker_id, share in zip(workers, (0.9, 0.5, 0.1), strict=False):
            await cluster.hold(worker_id, keys[: int(len(keys) * share) // KEY_BYTES * KEY_BYTES])
    label = "lookup of 131,072 tokens against 8,192"
    met.append(await compare(label, pid, lambda: cluster.look_up(short), lambda: cluster.look_up(long)))
    await cluster.store.close()
    return met


async def measure_width(redis: RedisProcess, pid: int, record: Member) -> bool:
    few, many = (Cluster(IndexStore(redis.url, name, lease_seconds=3600), record) for name in ("few", "many"))
    keys = random_keys(8192)
    for cluster, count in ((few, 16), (many, 256)):
        for number, worker_id in enumerate(await cluster.add_workers(count)):
            await cluster.hold(worker_id, keys[: {3: 4096, 11: 8000}.get(number, 2048) // BLOCK_TOKENS * KEY_BYTES])
    label = "lookup and placement on 256 workers against 16"
    is_met = await compare(label, pid, lambda: few.place(keys), lambda: many.place(keys))
    await asyncio.gather(few.store.close(), many.store.close())
    return is_met


@click.command(help=__doc__)
def main() -> None:
    async def measure() -> list[bool]:
        pid = redis.client.info("server")["process_id"]
        met = []
        for title, record in (("Without tiers", RECORD), ("With host memory and pulls", TIERED)):
            print(title)
            redis.client.flushall()
            met += [*await measure_memory_and_length(redis, pid, record), await measure_width(redis, pid, record)]
        return met

    with RedisProcess() as redis:
        sys.exit(0 if all(uvloop.run(measure())) else 1)


if __name__ == "__main__":
    main()
