"""What the router costs, beside the real vllm-router. Live, in front of the same four stand-in vLLM servers.

Our CPU is that of the router process and Redis; the bridges' is printed beside it. Contenders take turns in short
rounds. Everything listens on loopback, and `vllm-router` must be on PATH.
"""

import asyncio
import json
import pydoc_data.topics
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import aiohttp
import click
import grpc
import msgspec
import uvloop
from huggingface_hub import snapshot_download
from rig import (
    HOST,
    NAME,
    as_flags,
    cpu_seconds,
    kv_aware_flags,
    peer_flags,
    plan_stand_ins,
    running,
    verdict,
)
from tokenizers import Tokenizer

from tests.support.ports import free_port
from tests.support.waiting import until
from warmroute.local.redis_server import find_redis_server, redis_arguments
from warmroute_proto.v1 import router_pb2 as pb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORKERS, BLOCK_TOKENS, STEP_SECONDS = 4, 16, 0.02
PROMPT_TOKENS, HUGE_TOKENS, CONTEXT_TOKENS = 8192, 131_072, 140_000
IN_FLIGHT, STREAMS = 8, 64
TEXT_TARGET, IDS_TARGET, CHUNK_TARGET, GAP_TARGET = 0.15, 1.0, 1.25, 2.0

Load = Callable[[], Awaitable[int]]
"""Sends one round, and says how many requests or chunks it was."""


@dataclass(frozen=True)
class Contender:
    url: str
    pids: list[int]
    bridge_pids: list[int]


@dataclass
class Rig:
    ours: Contender
    theirs: Contender
    grpc_address: str
    tokenizer: Tokenizer
    rounds: int
    http: aiohttp.ClientSession

    def prose(self, tokens: int, seed: object) -> str:
        """Sentences of Python's manual, shuffled."""
        sentences = " ".join(" ".join(pydoc_data.topics.topics.values()).split()).split(". ")
        text = ". ".join(random.Random(str(seed)).choices(sentences, k=tokens // 10))
        return text[: self.tokenizer.encode(text).offsets[tokens - 1][1]]

    async def post(self, url: str, body: bytes) -> dict:
        async with self.http.post(url, data=body) as reply:
            reply.raise_for_status()
            return msgspec.json.decode(await reply.read())

    async def stream(self, url: str, prompt: str, tokens: int) -> list[float]:
        """When each chunk came."""
        body, moments = encode(prompt=prompt, max_tokens=tokens, ignore_eos=True, stream=True), []
        async with self.http.post(f"{url}/v1/completions", data=body) as reply:
            reply.raise_for_status()
            async for piece in reply.content.iter_any():
                moments += [time.perf_counter()] * piece.count(b"data: {")
        return moments


def encode(**fields: object) -> bytes:
    return msgspec.json.encode({"model": NAME, "max_tokens": 1, **fields})


@contextmanager
def long_context_model() -> Iterator[str]:
    source = Path(snapshot_download(MODEL, allow_patterns=["*.json"], ignore_patterns=["*/*"]))
    with tempfile.TemporaryDirectory() as folder:
        for path in source.glob("*.json"):
            shutil.copyfile(path, Path(folder, path.name))
        config = json.loads((source / "config.json").read_text()) | {"max_position_embeddings": CONTEXT_TOKENS}
        Path(folder, "config.json").write_text(json.dumps(config))
        yield folder


@contextmanager
def start_routers(model: str) -> Iterator[tuple[Contender, Contender, str]]:
    servers = plan_stand_ins(WORKERS)
    free = dict.fromkeys(("prefill_token_seconds", "prefill_pair_seconds", "decode_context_seconds"), 0)
    commands = [server.command(model, block_size=BLOCK_TOKENS, step_seconds=STEP_SECONDS, **free) for server in servers]
    with ExitStack() as stack:
        stack.enter_context(running(commands, [server.url for server in servers]))
        redis_port, http_port, grpc_port, peer_port, metrics_port = (free_port() for _ in range(5))
        redis = [asyncio.run(find_redis_server()), *redis_arguments(redis_port)]
        (redis_pid,) = stack.enter_context(running([redis], []))
        program, shared = (
            [sys.executable, "-m", "warmroute"],
            as_flags(redis=f"redis://{HOST}:{redis_port}", cluster=NAME),
        )
        ports = as_flags(http_port=http_port, grpc_port=grpc_port, served_model_name=NAME)
        commands = [
            [*program, "router", model, *shared, *ports],
            ["vllm-router", *kv_aware_flags(servers, BLOCK_TOKENS), *peer_flags(servers, peer_port, metrics_port)],
            *([*program, "worker", model, *shared, "--vllm", server.url] for server in servers),
        ]
        urls = [f"http://{HOST}:{port}" for port in (http_port, peer_port)]
        router_pid, peer_pid, *bridge_pids = stack.enter_context(running(commands, urls))
        ours = Contender(urls[0], [router_pid, redis_pid], bridge_pids)
        yield ours, Contender(urls[1], [peer_pid], []), f"{HOST}:{grpc_port}"


async def costs(rounds: int, loads: dict[str, tuple[Contender, Load]]) -> dict[str, list[float]]:
    """CPU seconds for each request or chunk, by round. A first round warms the caches and does not count."""
    own, bridges = ({name: [] for name in loads} for _ in range(2))
    for _ in range(rounds + 1):
        for name, (contender, load) in loads.items():
            before = cpu_seconds(*contender.pids), cpu_seconds(*contender.bridge_pids)
            count = await load()
            own[name].append((cpu_seconds(*contender.pids) - before[0]) / count)
            bridges[name].append((cpu_seconds(*contender.bridge_pids) - before[1]) / count)
    for name, (contender, _) in loads.items():
        beside = f", and {statistics.median(bridges[name][1:]) * 1e6:.0f} us in the bridges" * bool(
            contender.bridge_pids
        )
        print(f"  {name}: {statistics.median(own[name][1:]) * 1e6:.0f} us{beside}")
    return {name: figures[1:] for name, figures in own.items()}


def ratios(ours: list[float], theirs: list[float]) -> list[float]:
    return [one / other for one, other in zip(ours, theirs, strict=True)]


def in_flight(send: Callable[[int], Awaitable[object]], each: int = 15) -> Load:
    async def keep_sending(caller: int) -> None:
        for _ in range(each):
            await send(caller)

    async def load() -> int:
        await asyncio.gather(*map(keep_sending, range(IN_FLIGHT)))
        return IN_FLIGHT * each

    return load


async def measure_text(rig: Rig) -> list[bool]:
    """Every request ends in words of its own, as a new turn does."""
    texts, rng = [rig.prose(PROMPT_TOKENS, caller) for caller in range(IN_FLIGHT)], random.Random(0)
    chats = [
        [
            {"role": ("user", "assistant")[at % 2], "content": text[start : start + len(text) // 20]}
            for at, start in enumerate(range(0, len(text), len(text) // 20))
        ]
        for text in texts
    ]

    def question() -> str:
        return f" What does line {rng.randrange(10**9)} say?"

    async def complete(caller: int) -> None:
        await rig.post(f"{rig.ours.url}/v1/completions", encode(prompt=texts[caller] + question()))

    async def chat(caller: int) -> None:
        messages = [*chats[caller], {"role": "user", "content": question()}]
        await rig.post(f"{rig.ours.url}/v1/chat/completions", encode(messages=messages))

    full_seconds = []

    async def tokenize() -> int:
        started = time.thread_time()
        count = len([rig.tokenizer.encode(text).ids for text in texts])
        full_seconds.append((time.thread_time() - started) / count)
        return count

    async def both(load: Load) -> int:
        await tokenize()
        return await load()

    loads = {"warm text prompt": in_flight(complete, 8), "warm chat turn": in_flight(chat, 8)}
    measured = await costs(rig.rounds, {name: (rig.ours, lambda load=load: both(load)) for name, load in loads.items()})
    print(f"  one full tokenization: {statistics.median(full_seconds) * 1e6:.0f} us")
    return [
        verdict(f"CPU per {name}, against a tokenization", ratios(figures, full_seconds[2 + at :: 2]), TEXT_TARGET)
        for at, (name, figures) in enumerate(measured.items())
    ]


async def compare_ids(rig: Rig, kind: str, next_prompt: Callable[[int], tuple[bytes, bytes]]) -> list[bool]:
    """`next_prompt` gives a caller's next HTTP body and gRPC message."""

    def over_http(contender: Contender) -> tuple[Contender, Load]:
        return contender, in_flight(lambda caller: rig.post(f"{contender.url}/v1/completions", next_prompt(caller)[0]))

    async with grpc.aio.insecure_channel(rig.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        generate = channel.unary_unary("/warmroute.v1.Router/Generate")
        over_grpc = rig.ours, in_flight(lambda caller: generate(next_prompt(caller)[1]))
        loads = {"HTTP": over_http(rig.ours), "gRPC": over_grpc, "vllm-router": over_http(rig.theirs)}
        measured = await costs(rig.rounds, loads)
    theirs = measured.pop("vllm-router")
    return [
        verdict(f"CPU per {kind} id prompt over {name}, against vllm-router", ratios(ours, theirs), IDS_TARGET)
        for name, ours in measured.items()
    ]


def id_requests(token_ids: list[int]) -> tuple[bytes, bytes]:
    message = pb.GenerateRequest(prompts=[{"token_ids": {"ids": token_ids}}], sampling={"max_tokens": 1})
    return encode(prompt=token_ids), message.SerializeToString()


async def measure_ids(rig: Rig) -> list[bool]:
    prompts = [rig.tokenizer.encode(rig.prose(PROMPT_TOKENS, f"ids {caller}")).ids for caller in range(IN_FLIGHT)]
    return await compare_ids(rig, "warm", list(map(id_requests, prompts)).__getitem__)


async def measure_cold_ids(rig: Rig) -> list[bool]:
    """No two prompts share a block, so both routers also take in the events of 512 new blocks for each."""
    token_ids, rng = rig.tokenizer.encode(rig.prose(PROMPT_TOKENS, "cold")).ids, random.Random(0)
    return await compare_ids(rig, "cold", lambda _: id_requests(rng.sample(token_ids, PROMPT_TOKENS)))


async def measure_chunks(rig: Rig) -> list[bool]:
    def streams(contender: Contender) -> tuple[Contender, Load]:
        async def load() -> int:
            calls = (rig.stream(contender.url, f"Stream {number}", 400) for number in range(STREAMS))
            return sum(map(len, await asyncio.gather(*calls)))

        return contender, load

    measured = await costs(rig.rounds, {"warmroute": streams(rig.ours), "vllm-router": streams(rig.theirs)})
    return [verdict("CPU per chunk, against vllm-router", ratios(*measured.values()), CHUNK_TARGET)]


async def measure_gaps(rig: Rig) -> list[bool]:
    """A gap counts as disturbed if it overlaps the time from the huge text's first byte to its reply."""
    usual, disturbed = [], []
    for number in range(rig.rounds):
        body = encode(prompt=rig.prose(HUGE_TOKENS, f"huge {number}"))
        streams = asyncio.gather(*(rig.stream(rig.ours.url, f"Stream {n}", 200) for n in range(STREAMS)))
        await asyncio.sleep(0.5)
        calm_from = time.perf_counter()
        await asyncio.sleep(1.5)
        sent_at = time.perf_counter()
        await rig.post(f"{rig.ours.url}/v1/completions", body)
        answered_at = time.perf_counter()
        gaps = [gap for moments in await streams for gap in pairwise(moments)]
        usual.append(p99([end - start for start, end in gaps if calm_from < start and end < sent_at]))
        disturbed.append(p99([end - start for start, end in gaps if end > sent_at and start < answered_at]))
    print(
        f"  p99 gap: {statistics.median(disturbed) * 1e3:.1f} ms, and usually {statistics.median(usual) * 1e3:.1f} ms"
    )
    return [verdict("p99 gap while a huge text arrives, against the usual", ratios(disturbed, usual), GAP_TARGET)]


def p99(values: list[float]) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[-1]


PARTS = {
    "text": measure_text,
    "ids": measure_ids,
    "chunks": measure_chunks,
    "gaps": measure_gaps,
    "cold-ids": measure_cold_ids,
}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--rounds", default=5, show_default=True, type=click.IntRange(min=1))
def main(parts: tuple[str, ...], rounds: int) -> None:
    if not shutil.which("vllm-router"):
        raise click.ClickException("vllm-router must be on PATH; `make bench BENCHMARKS=router` sees to that")

    async def measure(ours: Contender, theirs: Contender, grpc_address: str) -> list[bool]:
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector, headers={"Content-Type": "application/json"}) as http:

            async def has_all_workers() -> bool:
                return len((await (await http.get(f"{ours.url}/status")).json())["workers"]) == WORKERS

            await until(has_all_workers, seconds=60)
            rig = Rig(ours, theirs, grpc_address, Tokenizer.from_file(f"{model}/tokenizer.json"), rounds, http)
            return [is_met for part in parts or PARTS for is_met in await PARTS[part](rig)]

    with long_context_model() as model, start_routers(model) as routers:
        met = uvloop.run(measure(*routers))
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
