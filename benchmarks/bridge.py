"""How many stored blocks one bridge takes in per second of its CPU time. Live, over ZeroMQ and into real Redis.

The bridge is `warmroute worker --vllm`, and all of that process's time counts. The events are made up, in vLLM's
encoding: one batch for each prompt. They first fill an empty cache. From then on each block evicts another, with an
event for each removal, as vLLM sends them. A few prompts go at a time, and the next wait until Redis has these, so
no store is cancelled by its removal on the way.
"""

import asyncio
import random
import statistics
import sys
import tempfile
from collections import deque
from pathlib import Path

import click
import psutil
from rig import cpu_seconds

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


class Traffic:
    def __init__(self, sockets: EventSockets, store: IndexStore, bridge: psutil.Process) -> None:
        self._sockets, self._store, self._bridge = sockets, store, bridge
        self._rng = random.Random(0)
        self._held: deque[tuple[list[int], bytes]] = deque()

    async def turn_over(self) -> float:
        """Store as many blocks as the cache holds. Returns how many that makes per CPU second."""
        started = cpu_seconds(self._bridge.pid)
        for _ in range(CACHE_PROMPTS // WAVE_PROMPTS):
            await self._send_wave()
        return CACHE_BLOCKS / (cpu_seconds(self._bridge.pid) - started)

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
            answers = await self._store.lookup([Query(keys) for keys in expected])
            return [sum(answer.matched_units.values()) for answer in answers] == [*expected.values()]

        await until(is_in_redis)


async def measure(model: str, rounds: int) -> tuple[float, list[float], list[float]]:
    """The rate while filling, the rates while evicting, and the bridge's MiB after each of those."""
    engine = EngineConfig(model, simulated=True, block_tokens=BLOCK_TOKENS, cache_tokens=CACHE_BLOCKS * BLOCK_TOKENS)
    with RedisProcess() as redis:
        async with run_stand_in(StandInConfig(engine)) as server:
            with Command("worker", model, "--redis", redis.url, "--cluster", "bench", "--vllm", server.url) as command:
                await asyncio.to_thread(command.wait_for, "Serving cluster")
                sockets, store = server.ranks[0].sockets, IndexStore(redis.url, "bench")
                assert sockets is not None
                bridge = psutil.Process(command.process.pid)
                traffic = Traffic(sockets, store, bridge)
                filling, evicting, sizes_mib = await traffic.turn_over(), [], []
                for _ in range(rounds):
                    evicting.append(await traffic.turn_over())
                    sizes_mib.append(bridge.memory_info().rss / 2**20)
                await store.close()
    return filling, evicting, sizes_mib


@click.command(help=__doc__)
@click.option("--rounds", type=click.IntRange(min=1), default=7, show_default=True, help="Each replaces the cache.")
def main(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        filling, evicting, sizes_mib = asyncio.run(measure(write_description(Path(folder)), rounds))
    steady = statistics.median(evicting)
    is_met = min(filling, steady) >= TARGET_BLOCKS_PER_SECOND
    print(f"a cache of {CACHE_BLOCKS:,} blocks of {BLOCK_TOKENS} tokens, in stored blocks per CPU second of the bridge")
    print(f"  filling:  {filling:9,.0f}")
    print(f"  evicting: {steady:9,.0f} ({min(evicting):,.0f} to {max(evicting):,.0f})")
    print(f"memory after each round: {', '.join(f'{size:.0f}' for size in sizes_mib)} MiB")
    print(f"target {TARGET_BLOCKS_PER_SECOND:,} for both: {'met' if is_met else 'MISSED'}")
    sys.exit(0 if is_met else 1)


if __name__ == "__main__":
    main()
