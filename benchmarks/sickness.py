"""What callers notice when one of three servers is sick or slow, through warmroute, vllm-router and smg.

The servers are stand-ins for vLLM, and their health check always passes. Chats arrive at a steady rate, and half of
them repeat an earlier one. Everything listens on loopback; `vllm-router` and `smg` must be on PATH.
"""

import asyncio
import itertools
import random
import statistics
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import aiohttp
import click
from rig import HOST, NAME, StandIn, as_flags, peer_flags, plan_stand_ins, running, verdict

from tests.support.chat import write_chat_model
from tests.support.ports import free_port

AILMENTS: dict[str, dict[str, object]] = {
    "500": {"status": 500},
    "503": {"status": 503},
    "429": {"status": 429},
    "hang": {"is_frozen": True},
    "sleep": {"is_asleep": True},
}
ROUTERS = ("warmroute", "vllm-router", "smg")
WARM_SECONDS = 5
GRACE_SECONDS = 10
SICK_SECONDS = 35
RECOVERY_SECONDS = 30
SHARE_SECONDS = 10
PATIENCE_SECONDS = 20
"""After which a caller gives up."""

_ALIKE = "import warmroute_router.placement.speeds as s; s._NOISE_RATIO = 1e9; from warmroute.cli import main; main()"


class Scene:
    """Three servers behind one router, and its callers."""

    def __init__(self, http: aiohttp.ClientSession, servers: list[StandIn], url: str) -> None:
        self.errors = 0
        self.waits: list[float] = []
        self._http = http
        self._servers = servers
        self._url = url
        self._rng = random.Random(0)
        self._numbers = itertools.count()
        self._calls: list[asyncio.Task[None]] = []

    async def ail(self, ailment: dict[str, object]) -> None:
        async with self._http.post(f"{self._servers[0].url}/stand_in/ailment", json=ailment):
            pass

    async def load(self, seconds: float, rate: float, *, repeats: bool = True, words: int = 40) -> float:
        """Returns the first server's share of the attempts."""
        before = await self._attempts()
        due_at = time.monotonic()
        end = due_at + seconds
        while (due_at := due_at + self._rng.expovariate(rate)) < end:
            await asyncio.sleep(due_at - time.monotonic())
            number = next(self._numbers)
            if repeats and number % 2:
                number = self._rng.randrange(0, min(number, 60), 2)
            self._calls.append(asyncio.create_task(self._call(number, words)))
        gained = [now - then for now, then in zip(await self._attempts(), before, strict=True)]
        return gained[0] / max(1, sum(gained))

    async def finish(self) -> int:
        """Returns how many calls there were."""
        await asyncio.gather(*self._calls)
        return len(self._calls)

    async def _attempts(self) -> list[int]:
        return [await (await self._http.get(f"{server.url}/stand_in/attempts")).json() for server in self._servers]

    async def _call(self, number: int, words: int) -> None:
        text = " ".join(map(str, random.Random(number).choices(range(1000, 10_000), k=words)))
        fields = {"model": NAME, "messages": [{"role": "user", "content": text}], "max_tokens": 8, "stream": True}
        started_at = time.monotonic()
        try:
            async with self._http.post(f"{self._url}/v1/chat/completions", json=fields) as reply:
                body = await reply.content.readany()
                self.waits.append(time.monotonic() - started_at)
                body += await reply.content.read()
            self.errors += reply.status != 200 or b'"error"' in body or b"[DONE]" not in body
        except (TimeoutError, aiohttp.ClientError):
            self.errors += 1


@asynccontextmanager
async def stage(model: str, router: str, **speeds: float) -> AsyncIterator[Scene]:
    servers = plan_stand_ins(3)
    port = free_port()
    url = f"http://{HOST}:{port}"
    serve = ["serve", model, *(f"--server={server.url}" for server in servers)]
    serve += as_flags(host=HOST, http_port=port, grpc_port=0, served_model_name=NAME)
    peer = ["--policy", "cache_aware", *peer_flags(servers, port, free_port())]
    command = {
        "warmroute": [sys.executable, "-m", "warmroute", *serve],
        "pricing all alike": [sys.executable, "-c", _ALIKE, *serve],
        "vllm-router": ["vllm-router", *peer],
        "smg": ["smg", "launch", "--disable-tokenizer-autoload", *peer],
    }[router]
    async with AsyncExitStack() as stack:
        for commands, urls in (
            ([server.command(model, **speeds) for server in servers], [server.url for server in servers]),
            ([command], [url]),
        ):
            await asyncio.to_thread(stack.enter_context, running(commands, urls))
        timeout = aiohttp.ClientTimeout(PATIENCE_SECONDS)
        http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout)
        yield Scene(await stack.enter_async_context(http), servers, url)


class Outcome(NamedTuple):
    calls: int
    errors: int
    sick_share: float
    recovered_share: float


async def sicken(model: str, router: str, ailment: str, rate: float, all_ready: asyncio.Barrier) -> Outcome:
    async with stage(model, router) as scene:
        await all_ready.wait()
        await scene.load(WARM_SECONDS, rate)
        await scene.ail(AILMENTS[ailment])
        await scene.load(GRACE_SECONDS, rate)
        sick_share = await scene.load(SICK_SECONDS - GRACE_SECONDS, rate)
        await scene.ail({})
        await scene.load(RECOVERY_SECONDS - SHARE_SECONDS, rate)
        recovered_share = await scene.load(SHARE_SECONDS, rate, repeats=False)
        return Outcome(await scene.finish(), scene.errors, sick_share, recovered_share)


async def compare_on(model: str, ailment: str, rate: float) -> bool:
    """The routers run side by side, each with servers of its own. Nothing here is a timing."""
    all_ready = asyncio.Barrier(len(ROUTERS))
    outcomes = await asyncio.gather(*(sicken(model, router, ailment, rate, all_ready) for router in ROUTERS))
    for router, each in zip(ROUTERS, outcomes, strict=True):
        shares = f"{each.sick_share:.1%} of attempts while sick, {each.recovered_share:.0%} once recovered"
        print(f"{ailment}, {router}: {each.errors} of {each.calls} calls failed; {shares}", flush=True)
    ours = outcomes[0]
    return all(
        [
            verdict("Failed calls", [ours.errors], 0, "", digits=0),
            verdict("Attempts while sick", [100 * ours.sick_share], 2, "%"),
            verdict("New prompts once recovered", [100 * ours.recovered_share], 25, "%", at_least=True),
        ]
    )


async def slow_down(model: str, router: str) -> tuple[float, float]:
    """The mean wait and the slow server's share. Prompts have 1,000 tokens, and the fleet is about half busy."""
    async with stage(model, router, step_seconds=0.02, prefill_token_seconds=2e-4) as scene:
        await scene.ail({"slowdown": 2})
        await scene.load(10, 5, repeats=False, words=200)
        scene.waits.clear()
        share = await scene.load(50, 5, repeats=False, words=200)
        await scene.finish()
    wait = statistics.fmean(scene.waits)
    print(f"{router}: first token in {wait * 1000:.0f} ms; the server at half speed got {share:.0%}", flush=True)
    return wait, share


async def compare_prices(model: str) -> bool:
    wait, share = await slow_down(model, "warmroute")
    plain_wait, plain_share = await slow_down(model, "pricing all alike")
    is_faster = verdict("Mean time to first token, against pricing all alike", [wait / plain_wait], 1)
    return verdict("The slow server's share, against the same", [share / plain_share], 0.75) and is_faster


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice([*AILMENTS, "half-speed"]))
@click.option("--rate", default=10.0, show_default=True, help="Chats a second, while a server is sick.")
def main(cases: tuple[str, ...], rate: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model, _ = write_chat_model(Path(folder))
        results = [
            asyncio.run(compare_on(model, case, rate) if case in AILMENTS else compare_prices(model))
            for case in cases or (*AILMENTS, "half-speed")
        ]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
