"""What a large fleet costs: 20 models on 200 stand-in servers, against one model on four.

Both get `warmroute serve --server ...` and the same requests. CPU time is that of the command and its Redis. What a
fleet takes while idle has its own target, and is taken off what its requests cost.
"""

import asyncio
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click
import msgspec
import uvloop
from costs.apis import AGENT_APIS
from costs.callers import Caller
from costs.conversations import STEP_TOKENS, Conversation, write_agent
from costs.model import model_folder
from costs.replies import Stream, check
from costs.rounds import Cost, Meter, ratios, take_turns
from costs.stage import Contender
from costs.texts import Texts
from rig import NAME, process_tree, verdict
from tokenizers import Tokenizer

from tests.support.commands import FREE_PORTS, Command

_CHAT = AGENT_APIS[0]
_START_SECONDS = 60
_CPU_RATIO = 1.2
_IDLE_CORES = 0.1
_SETTLING_SECONDS = 15
_TRAILING_SECONDS = 0.3
_LEAST_CACHED_SHARE = 0.7
_CHAT_ROUNDS = 5
"""For each of --rounds. A round of short chats is brief, and its ratio varies by more than the target allows."""

Script = Callable[[], list[bytes]]
"""Gives one conversation's next bodies. The first only opens it, and is not measured."""


class Pace(NamedTuple):
    at_once: int
    pause_seconds: float
    """Before each turn, on average."""


async def start_fleet(stack: AsyncExitStack, folders: list[str], each: int) -> tuple[Contender, float]:
    """With the seconds from the command's start until every server was in use."""
    program = (sys.executable, "-m", "costs.many_servers")
    servers = stack.enter_context(Command(each, *folders, program=program, cwd=Path(__file__).parent))
    urls = (await asyncio.to_thread(servers.wait_for, r"(http://.*)\n"))[1].split()
    began_at = time.monotonic()
    serve = stack.enter_context(Command("serve", *(f"--server={url}" for url in urls), *FREE_PORTS))
    url = (await asyncio.to_thread(serve.wait_for, r"OpenAI +(\S+)/v1\n"))[1]
    caller = Caller(url)
    stack.push_async_callback(caller.close)
    while len((await caller.get("/status"))["workers"]) < len(urls):
        check(time.monotonic() - began_at < 5 * _START_SECONDS, f"not all servers joined:\n{serve.stderr[-2000:]}")
        await asyncio.sleep(0.5)
    name = f"{len(folders)} x {each} servers"
    return Contender(name, url, serve.process.pid, serve.grpc_address()), time.monotonic() - began_at


def agent_script(texts: Texts) -> Script:
    conversation = Conversation(write_agent(texts), texts, STEP_TOKENS)
    return lambda: [_CHAT.take_turn(turn, 2) for turn in (conversation.opening(), *conversation.next_run())]


def chat_script(texts: Texts) -> Script:
    def write() -> list[bytes]:
        messages = [{"role": "system", "content": texts.prose(1000)}]
        bodies = []
        for _ in range(16):
            messages.append({"role": "user", "content": texts.prose(50)})
            fields = {"model": NAME, "messages": messages, "max_tokens": 8, "ignore_eos": True, "stream": True}
            bodies.append(msgspec.json.encode(fields | {"stream_options": {"include_usage": True}}))
            messages.append({"role": "assistant", "content": texts.prose(50)})
        return bodies

    return write


async def run_round(contender: Contender, idle: Cost, talks: list[tuple[Caller, str, Script]], pace: Pace) -> Cost:
    turns = asyncio.Semaphore(pace.at_once)
    rng = random.Random(0)

    async def ask(caller: Caller, body: bytes) -> Stream:
        if pace.pause_seconds:
            await asyncio.sleep(rng.uniform(0, 2 * pace.pause_seconds))
        async with turns:
            return await caller.stream(Stream(_CHAT), body)

    async def send(caller: Caller, bodies: list[bytes]) -> list[Stream]:
        return [await ask(caller, body) for body in bodies]

    runs = [
        (caller, [body.replace(f'"{NAME}"'.encode(), f'"{model}"'.encode(), 1) for body in script()])
        for caller, model, script in talks
    ]
    await asyncio.gather(*(send(caller, bodies[:1]) for caller, bodies in runs))
    await asyncio.sleep(_TRAILING_SECONDS)
    meter = Meter(contender)
    meter.start()
    began_at = time.monotonic()
    replies = await asyncio.gather(*(send(caller, bodies[1:]) for caller, bodies in runs))
    await asyncio.sleep(_TRAILING_SECONDS)
    meter.stop()
    seconds = time.monotonic() - began_at
    counts = [stream.counts for streams in replies for stream in streams]
    cached_share = sum(each.cached_tokens for each in counts) / sum(each.prompt_tokens for each in counts)
    check(cached_share > _LEAST_CACHED_SHARE, f"only {cached_share:.0%} was cached on {contender.name}")
    spent = meter.cost_of_each(1).by_process
    return Cost({name: (spent[name] - idle.by_process[name] * seconds) / len(counts) for name in spent})


async def measure_idle(contender: Contender, seconds: float) -> Cost:
    """Of one second."""
    await asyncio.sleep(_SETTLING_SECONDS)
    meter = Meter(contender)
    meter.start()
    await asyncio.sleep(seconds)
    meter.stop()
    cost = Cost({name: spent / seconds for name, spent in meter.cost_of_each(1).by_process.items()})
    memory = sum(process.memory_info().rss for process in process_tree(contender.pid))
    print(f"  {contender.name}, idle: {cost.seconds:.3f} cores and {memory / 2**20:,.0f} MiB", flush=True)
    return cost


async def measure(folders: list[str], each: int, rounds: int, idle_seconds: float, pace: Pace) -> list[bool]:
    texts = Texts(Tokenizer.from_file(f"{folders[0]}/tokenizer.json"))
    names = [Path(folder).name for folder in folders]
    async with AsyncExitStack() as stack:
        large, start_seconds = await start_fleet(stack, folders, each)
        small, _ = await start_fleet(stack, folders[:1], 4)
        large_idle, small_idle = await asyncio.gather(*(measure_idle(one, idle_seconds) for one in (large, small)))
        verdicts = [
            verdict(f"Start of {large.name}", [start_seconds], _START_SECONDS, " s", digits=0),
            verdict(f"Idle CPU of {large.name}", [large_idle.seconds], _IDLE_CORES, " cores", digits=3),
        ]
        kinds = ("short chat", chat_script, _CHAT_ROUNDS * rounds), ("agent turn", agent_script, rounds)
        for label, make_script, count in kinds:
            loads = {}
            for contender, idle, models in ((large, large_idle, names), (small, small_idle, names[:1] * len(names))):
                talks = [(Caller(contender.url), model, make_script(texts)) for model in models]
                for caller, _, _ in talks:
                    stack.push_async_callback(caller.close)
                loads[contender.name] = partial(run_round, contender, idle, talks, pace)
            costs = await take_turns(count, loads, label)
            verdicts.append(verdict(f"CPU per warm {label}, against {small.name}", ratios(*costs), _CPU_RATIO))
        return verdicts


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--models", default=20, type=click.IntRange(min=1))
@click.option("--servers-each", default=10, type=click.IntRange(min=1))
@click.option("--rounds", default=11, type=click.IntRange(min=1))
@click.option("--idle-seconds", default=50.0, type=click.FloatRange(min=1), help="Some chores come once in 25.")
@click.option("--at-once", type=click.IntRange(min=1), help="Requests in flight.  [default: one for each model]")
@click.option("--pause-seconds", default=0.0, type=click.FloatRange(min=0), help="Before each turn, on average.")
def main(
    models: int, servers_each: int, rounds: int, idle_seconds: float, at_once: int | None, pause_seconds: float
) -> None:
    pace = Pace(at_once or models, pause_seconds)
    with model_folder("qwen3_coder") as model, tempfile.TemporaryDirectory() as parent:
        folders = [shutil.copytree(model, f"{parent}/model-{number}") for number in range(models)]
        if not all(uvloop.run(measure(folders, servers_each, rounds, idle_seconds, pace))):
            sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
