"""The hit rate of chats while Redis is down. Live, with real Redis, in front of simulated workers and vLLM servers.

Each setup has its own Redis, which is killed. The setups run at the same time: a hit rate needs no quiet machine.
"""

import asyncio
import random
import string
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import aiohttp
import click
from rig import verdict

from tests.support.chat import write_chat_model
from tests.support.cluster import Cluster
from tests.support.redis_process import RedisProcess
from tests.support.vllm import add_vllm

TARGET = 0.9
WORKERS, USERS, TURNS = 4, 16, 12
FIRST_CHARACTERS, TURN_CHARACTERS, PAUSE_SECONDS = 1500, 100, 1.0
WARM_UP_SECONDS, BEFORE_SECONDS = 15, 30


class Traffic:
    """Users who each hold one chat after another, and send each turn to any router."""

    def __init__(self, cluster: Cluster, http: aiohttp.ClientSession) -> None:
        self.phase = "warm-up"
        self._urls = [f"{router.running.http_url}/v1/chat/completions" for router in cluster.routers]
        self._http = http
        self._tokens: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def hit_rate(self, phase: str) -> float:
        return self._tokens[phase]["cached"] / self._tokens[phase]["prompt"]

    async def be_user(self, seed: int) -> None:
        rng = random.Random(seed)
        await self._chat(rng, rng.randint(1, TURNS))  # So that the users are out of step.
        while True:
            await self._chat(rng, TURNS)

    async def _chat(self, rng: random.Random, turns: int) -> None:
        messages = [{"role": "system", "content": random_text(rng, FIRST_CHARACTERS)}]
        for _ in range(turns):
            messages.append({"role": "user", "content": random_text(rng, TURN_CHARACTERS)})
            tokens = self._tokens[self.phase]
            async with self._http.post(rng.choice(self._urls), json={"messages": messages, "max_tokens": 4}) as reply:
                answer = await reply.json()
            tokens["prompt"] += answer["usage"]["prompt_tokens"]
            tokens["cached"] += answer["usage"]["prompt_tokens_details"]["cached_tokens"]
            messages.append({"role": "assistant", "content": answer["choices"][0]["message"]["content"] or ""})
            await asyncio.sleep(rng.uniform(0, 2 * PAUSE_SECONDS))


def random_text(rng: random.Random, characters: int) -> str:
    return "".join(rng.choices(string.ascii_lowercase, k=characters))


async def go_through_outage(traffic: Traffic, redis: RedisProcess, down_seconds: float) -> None:
    await asyncio.sleep(WARM_UP_SECONDS)
    traffic.phase = "before"
    await asyncio.sleep(BEFORE_SECONDS)
    redis.kill()
    traffic.phase = "down"
    await asyncio.sleep(down_seconds)


async def measure(model: str, kind: str, routers: int, down_seconds: float) -> bool:
    with RedisProcess() as redis:
        cluster = Cluster(redis, model)
        try:
            for number in range(WORKERS):
                await (add_vllm(cluster, f"w{number}") if kind == "vLLM" else cluster.add_worker(f"w{number}"))
            for _ in range(routers):
                await cluster.add_router()
            async with aiohttp.ClientSession(raise_for_status=True) as http, asyncio.TaskGroup() as tasks:
                traffic = Traffic(cluster, http)
                users = [tasks.create_task(traffic.be_user(seed)) for seed in range(USERS)]
                await go_through_outage(traffic, redis, down_seconds)
                for user in users:
                    user.cancel()
        finally:
            await cluster.close()
    before = traffic.hit_rate("before")
    down = traffic.hit_rate("down")
    setup = f"{kind}, {routers} router{'s' * (routers > 1)}"
    label = f"{setup}: a hit rate of {down:.1%} without Redis, against {before:.1%}"
    return verdict(label, [down / before], TARGET, at_least=True)


async def measure_all(router_counts: tuple[int, ...], down_seconds: float) -> list[bool]:
    with tempfile.TemporaryDirectory() as folder:
        model, _ = write_chat_model(Path(folder), max_position_embeddings=8192)
        setups = [(kind, routers) for kind in ("built-in", "vLLM") for routers in router_counts]
        return await asyncio.gather(*(measure(model, *setup, down_seconds) for setup in setups))


@click.command(help=__doc__)
@click.option("--down-seconds", type=click.FloatRange(min=1), default=60, show_default=True)
@click.option("--routers", type=click.IntRange(min=1), multiple=True, default=(1, 2), show_default=True)
def main(routers: tuple[int, ...], down_seconds: float) -> None:
    sys.exit(0 if all(asyncio.run(measure_all(routers, down_seconds))) else 1)


if __name__ == "__main__":
    main()
