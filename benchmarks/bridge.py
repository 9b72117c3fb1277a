"""How many stored blocks one mirror takes in per second of its CPU time. Live, over ZeroMQ and into real Redis.

The mirror runs in `warmroute worker --vllm`, and all of that command's time counts. The rate with Redis's time is
printed beside it. The events are made up, in vLLM's encoding: one batch for each prompt. They first fill an empty
cache. From then on each block evicts another, with an event for each removal, as vLLM sends them. A few prompts go at
a time, and the next wait until Redis has these, so no store is cancelled by its removal on the way.
"""

import asyncio
import random
import statistics
import sys
import tempfile
from collections import deque
from pathlib import Path
from typing import NamedTuple

import click
from rig import cpu_seconds, process_tree, verdict

from tests.support.commands import Command
from tests.support.models import write_description
from tests.support.redis_process import RedisProcess
from tests.support.vllm import removed, stored
from tests.support.waiting import until
from warmroute.lab.stand_in.events import EventSockets
from warmroute.lab.stand_in.server import StandInConfig, run_stand_in
from warmroute_index.hashing import chain, index_keys, packed_encoding
from warmroute_index.store import IndexStore, Query
from warmroute_proto.token_ids import pack_ids
from warmroute_workers.config import EngineConfig

BLOCK_TOKENS, PROMPT_BLOCKS, CACHE_PROMPTS, WAVE_PROMPTS = 16, 128, 512, 8
CACHE_BLOCKS = CACHE_PROMPTS * PROMPT_BLOCKS
TARGET_BLOCKS_PER_SECOND = 100_000
QUIET_SECONDS = 0.003


class Turnover(NamedTuple):
    """The rates are stored blocks per CPU second."""

    rate: float
    rate_with_redis: float
    memory_mib: float


class Traffic:
    def __init__(self, sockets: EventSockets, store: IndexStore, mirror_pid: int, redis_pid: int) -> None:
        self._sockets = sockets
        self._store = store
        self._mirror = process_tree(mirror_pid)
        self._redis_pid = redis_pid
        self._rng = random.Random(0)
        self._held: deque[tuple[list[int], bytes]] = deque()

    async def turn_over(self) -> Turnover:
        """Store as many blocks as the cache holds."""
        mirror_before = self._mirror_seconds()
        redis_before = cpu_seconds(self._redis_pid)
        for _ in range(CACHE_PROMPTS // WAVE_PROMPTS):
            await self._send_wave()
        mirror_seconds = self._mirror_seconds() - mirror_before
        redis_seconds = cpu_seconds(self._redis_pid) - redis_before
        memory_mib = sum(process.memory_info().rss for process in self._mirror) / 2**20
        return Turnover(CACHE_BLOCKS / mirror_seconds, CACHE_BLOCKS / (mirror_seconds + redis_seconds), memory_mib)

    def _mirror_seconds(self) -> float:
        return cpu_seconds(*(process.pid for process in self._mirror))

    async def _send_wave(self) -> None:
        batches, expected = [], {}
        for _ in range(WAVE_PROMPTS):
            events = []
            if len(self._held) == CACHE_PROMPTS:
                names, keys = self._held.popleft()
                events, expected[keys] = [removed(name, group_idx=0) for name in reversed(names)], 0
            token_ids = self._rng.choices(range(150_000), k=PROMPT_BLOCKS * BLOCK_TOKENS)
            names = [self._rng.getrandbits(64) for _ in range(PROMPT_BLOCKS)]
            keys = index_keys(chain(pack_ids(token_ids), packed_encoding(), BLOCK_TOKENS))
            self._held.append((names, keys))
            expected[keys] = PROMPT_BLOCKS
            details = {"extra_keys": [None] * PROMPT_BLOCKS, "group_idx": 0, "kv_cache_spec_kind": "full_attention"}
            batches.append([*events, stored(names, token_ids, **details)])
        for events in batches:
            await self._sockets.publish(events, 0)

        async def is_in_redis() -> bool:
            before = self._mirror_seconds()
            await asyncio.sleep(QUIET_SECONDS)
            if self._mirror_seconds() > before:  # Needless lookups would add to Redis's time.
                return False
            answers = await self._store.lookup([Query(keys) for keys in expected])
            return [sum(answer.matched_units.values()) for answer in answers] == [*expected.values()]

        await until(is_in_redis)


async def measure(model: str, rounds: int) -> list[Turnover]:
    """The first fills the cache, and the rest evict."""
    engine = EngineConfig(model, simulated=True, block_tokens=BLOCK_TOKENS, cache_tokens=CACHE_BLOCKS * BLOCK_TOKENS)
    with RedisProcess() as redis:
        async with run_stand_in(StandInConfig(engine)) as server:
            with Command("worker", model, "--redis", redis.url, "--cluster", "bench", "--vllm", server.url) as command:
                await asyncio.to_thread(command.wait_for, "Serving cluster")
                sockets, store = server.ranks[0].sockets, IndexStore(redis.url, "bench")
                assert sockets is not None
                traffic = Traffic(sockets, store, command.process.pid, redis.client.info()["process_id"])
                turnovers = [await traffic.turn_over() for _ in range(1 + rounds)]
                await store.close()
    return turnovers


def report(label: str, turnovers: list[Turnover]) -> bool:
    print(f"  {label}, with Redis's time: {statistics.median(each.rate_with_redis for each in turnovers):.0f}")
    rates = [each.rate for each in turnovers]
    title = f"Stored blocks per CPU second of a mirror, {label}"
    return verdict(title, rates, TARGET_BLOCKS_PER_SECOND, "", at_least=True, digits=0)


@click.command(help=__doc__)
@click.option("--rounds", type=click.IntRange(min=1), default=7, show_default=True, help="Each replaces the cache.")
def main(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        filling, *evicting = asyncio.run(measure(write_description(Path(folder)), rounds))
    print(f"a cache of {CACHE_BLOCKS:,} blocks of {BLOCK_TOKENS} tokens")
    print(f"  memory after each round: {', '.join(f'{each.memory_mib:.0f}' for each in evicting)} MiB")
    met = [report("filling", [filling]), report("evicting", evicting)]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
