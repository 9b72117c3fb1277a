"""What one tenant notices while another floods at ten times the capacity, at top priority.

`live` sends chats through `warmroute serve` to two stand-in vLLM servers on loopback. `simulated` runs the real placer
and scheduler in simulated time, for floods of other shapes. Without shares, the router has just one key.
"""

import asyncio
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path

import aiohttp
import click
import uvloop
from rig import HOST, KEY, NAME, as_flags, plan_stand_ins, running, verdict

from tests.support.chat import write_chat_model
from tests.support.floods import FULL_STEP_SECONDS, Flood, Traffic
from tests.support.ports import free_port
from tests.support.waiting import until
from warmroute_proto.link.jobs import Speeds
from warmroute_workers.core.simulated import SIMULATED_LIMITS

OVERLOAD = 10
TOP = -1000
WARM = Traffic("warm", 1, 8200, 50, shared_tokens=8000)
COLD = Traffic("cold", 0.5, 2000, 50)
FLOODS = {
    "chats": Traffic("flood", 20 * OVERLOAD, 2000, 300, priority=TOP),
    "long prompts": Traffic("flood", 7.5 * OVERLOAD, 8000, 20, priority=TOP),
    "long outputs": Traffic("flood", 15 * OVERLOAD, 200, 1500, priority=TOP),
}
SIMULATED_RUN = {"seconds": 70, "warm_up_seconds": 20}
WEIGHED_RUN = {"seconds": 160, "warm_up_seconds": 80}
"""Idle workers first fill up with whatever comes, and long outputs keep that mix for a minute."""

SERVERS = 2
SPEEDS = Speeds(step_seconds=0.02, prefill_token_seconds=1e-4, prefill_pair_seconds=0, decode_context_seconds=0)
"""Slow enough that two cores can carry the flood."""
LIVE_STEP_SECONDS = SPEEDS.step_seconds + SPEEDS.prefill_seconds(0, SIMULATED_LIMITS.tokens)
LIVE_WORDS = 800
LIVE_TOKENS = 4000
"""About as many as those words make."""
LIVE_FLOOD_PER_SECOND = OVERLOAD * SERVERS / SPEEDS.prefill_seconds(0, LIVE_TOKENS)
WARM_UP_SECONDS = 6
TENANTS = "tenants: {two: {weight: 2}}\n"


def judge_waits(label: str, alone: dict[str, float], flooded: dict[str, float], step_seconds: float) -> list[bool]:
    verdicts = []
    for name, seconds in alone.items():
        title = f"{label}, {name} first token ({seconds * 1000:.0f} ms alone)"
        verdicts.append(
            verdict(title, [flooded[name] * 1000], round((2 * seconds + step_seconds) * 1000), " ms", digits=0)
        )
    return verdicts


def judge_weights(label: str, ratio: float) -> bool:
    return verdict(f"{label}, weights 2 and 1 gave {ratio:.2f}, off by", [abs(ratio / 2 - 1) * 100], 10, "%", digits=1)


def simulate() -> list[bool]:
    def waits_of(run: Flood) -> dict[str, float]:
        return {each.name: run.mean_wait(each.name) for each in (WARM, COLD)}

    alone = waits_of(Flood([WARM, COLD], **SIMULATED_RUN))
    verdicts = []
    for label, flood in FLOODS.items():
        shared = Flood([flood, WARM, COLD], **SIMULATED_RUN)
        unshared = Flood([flood, WARM, COLD], has_shares=False, **SIMULATED_RUN)
        verdicts += judge_waits(label, alone, waits_of(shared), FULL_STEP_SECONDS)
        throughput = shared.tokens.total() / unshared.tokens.total()
        verdicts.append(verdict(f"{label}, throughput against none", [throughput], 0.9, at_least=True))
        served = Flood([flood, replace(flood, name="two", weight=2, priority=0)], **WEIGHED_RUN).tokens
        verdicts.append(judge_weights(label, served["two"] / served["flood"]))
    return verdicts


class Scene:
    """Figures leave out the start of each run."""

    def __init__(self, http: aiohttp.ClientSession, seconds: float) -> None:
        self.new_words = 0
        """Of the prompts that got their first token in time."""
        self.waits: defaultdict[str, list[float]] = defaultdict(list)
        self._http = http
        self._seconds = seconds
        self._rng = random.Random(0)
        self._words = ["".join(self._rng.choices("abcdefghijklmnop", k=4)) for _ in range(1000)]
        self._notes = self._text(LIVE_WORDS)
        self._counted_from = 0.0

    async def run(self, *senders: tuple[str, str, float]) -> None:
        """Each has a kind of chat, a key, and its chats a second."""
        self.waits.clear()
        self.new_words = 0
        self._counted_from = time.monotonic() + WARM_UP_SECONDS
        calls: dict[asyncio.Task[None], str] = {}
        await asyncio.gather(*(self._send_steadily(*sender, calls) for sender in senders))
        for call, kind in calls.items():
            if kind not in ("warm", "cold"):
                call.cancel()
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome
        await until(self._is_idle, seconds=60)

    def mean_waits(self) -> dict[str, float]:
        return {kind: statistics.fmean(self.waits[kind]) for kind in ("warm", "cold")}

    async def has_all_servers(self) -> bool:
        return len(await self._workers()) == SERVERS

    async def _workers(self) -> list[dict[str, int]]:
        async with self._http.get("/status", headers={"x-api-key": KEY}) as reply:
            return list((await reply.json())["workers"])

    async def _is_idle(self) -> bool:
        return not any(worker["in_flight"] for worker in await self._workers())

    def _text(self, words: int) -> str:
        return " ".join(self._rng.choices(self._words, k=words))

    async def _send_steadily(self, kind: str, key: str, rate: float, calls: dict[asyncio.Task[None], str]) -> None:
        due_at = time.monotonic()
        while (due_at := due_at + self._rng.expovariate(rate)) < self._counted_from + self._seconds:
            await asyncio.sleep(due_at - time.monotonic())
            calls[asyncio.create_task(self._chat(kind, key))] = kind

    async def _chat(self, kind: str, key: str) -> None:
        words = {"warm": 20, "cold": LIVE_WORDS // 4}.get(kind, LIVE_WORDS)
        body = {"model": NAME, "stream": True, "max_tokens": 4, "priority": TOP * (kind == "flood")}
        body["messages"] = [{"role": "user", "content": self._notes * (kind == "warm") + self._text(words)}]
        sent_at = time.monotonic()
        async with self._http.post("/v1/chat/completions", json=body, headers={"x-api-key": key}) as reply:
            reply.raise_for_status()
            async for line in reply.content:
                if line.startswith(b"data:"):
                    break
            if time.monotonic() > self._counted_from:
                self.waits[kind].append(time.monotonic() - sent_at)
                self.new_words += words * (time.monotonic() < self._counted_from + self._seconds)
            await reply.read()


@asynccontextmanager
async def stage(folder: Path, processes: int, seconds: float, keys: list[str]) -> AsyncIterator[Scene]:
    model, _ = write_chat_model(folder / f"model-{len(keys)}", max_position_embeddings=16384)
    (folder / "config.yaml").write_text(TENANTS)
    servers = plan_stand_ins(SERVERS)
    port = free_port()
    url = f"http://{HOST}:{port}"
    serve = [sys.executable, "-m", "warmroute", "serve", model, *(f"--server={server.url}" for server in servers)]
    serve += as_flags(host=HOST, http_port=port, grpc_port=0, served_model_name=NAME, processes=processes)
    serve += [f"--config={folder / 'config.yaml'}", *(f"--api-key={key}={key}" for key in keys)]
    async with AsyncExitStack() as stack:
        stand_ins = [server.command(model, **vars(SPEEDS)) for server in servers]
        for commands, urls in ((stand_ins, [server.url for server in servers]), ([serve], [url])):
            await asyncio.to_thread(stack.enter_context, running(commands, urls))
        http = aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0))
        scene = Scene(await stack.enter_async_context(http), seconds)
        await until(scene.has_all_servers, seconds=60)
        yield scene


async def measure_live(processes: int, seconds: float) -> list[bool]:
    label = f"live with --processes {processes}"
    light = [("warm", KEY, 1.5), ("cold", KEY, 1.0)]
    with tempfile.TemporaryDirectory() as folder:
        async with stage(Path(folder), processes, seconds, [KEY, "one", "two"]) as scene:
            await scene.run(*light)
            alone = scene.mean_waits()
            await scene.run(*light, ("flood", "one", LIVE_FLOOD_PER_SECOND))
            verdicts = judge_waits(label, alone, scene.mean_waits(), LIVE_STEP_SECONDS)
            shared_words = scene.new_words
            await scene.run(("flood", "one", LIVE_FLOOD_PER_SECOND / 2), ("other", "two", LIVE_FLOOD_PER_SECOND / 2))
            verdicts.append(judge_weights(label, len(scene.waits["other"]) / len(scene.waits["flood"])))
        async with stage(Path(folder), processes, seconds, [KEY]) as scene:
            await scene.run(*light, ("flood", KEY, LIVE_FLOOD_PER_SECOND))
            verdicts.append(
                verdict(f"{label}, throughput against none", [shared_words / scene.new_words], 0.9, at_least=True)
            )
    return verdicts


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("parts", nargs=-1, type=click.Choice(["live", "simulated"]))
@click.option("--processes", default=[1], multiple=True, type=click.IntRange(min=1), help="May be repeated.")
@click.option("--seconds", default=45.0, help="Of each live run. In 20, one prompt is 3% of the weights' ratio.")
def main(parts: tuple[str, ...], processes: Iterable[int], seconds: float) -> None:
    verdicts = []
    if "live" in parts or not parts:
        for count in processes:
            verdicts += uvloop.run(measure_live(count, seconds))
    if "simulated" in parts or not parts:
        verdicts += simulate()
    if not all(verdicts):
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
