"""Policy `warm` against round robin, live, on a real model with two workers.

The two caches together just hold the shared prefixes, plus the request in progress. After a warm-up that sends
each prefix once, requests come one at a time in seeded random order. The policies take turns, each round on a
fresh cluster. The ideal hit rate is that of every request finding its whole prefix.
"""

import asyncio
import random
import statistics
import sys
import time
from dataclasses import dataclass

import click

from warmroute import AsyncClient
from warmroute.local.cluster import run_local_cluster
from warmroute_router.config import RouterConfig
from warmroute_workers.config import EngineConfig

WORKERS, BLOCK_TOKENS = 2, 16
PREFIXES, PREFIX_TOKENS, QUESTION_TOKENS, ANSWER_TOKENS = 8, 512, 12, 4
# A question and its answer take one block, and never fill it.
CACHE_TOKENS = PREFIXES * PREFIX_TOKENS // WORKERS + BLOCK_TOKENS
HIT_RATE_TARGET, FIRST_TOKEN_TARGET = 0.95, 0.5


@dataclass(frozen=True)
class Measured:
    first_token_seconds: float
    cached_tokens: int


def make_workload(seed: int, requests: int) -> tuple[list[list[int]], list[list[int]]]:
    rng = random.Random(seed)

    def tokens(count: int) -> list[int]:
        return rng.choices(range(100, 30_000), k=count)

    prefixes = [tokens(PREFIX_TOKENS) for _ in range(PREFIXES)]
    warm_up, measured = (
        [prefix + tokens(QUESTION_TOKENS) for prefix in chosen]
        for chosen in (prefixes, rng.choices(prefixes, k=requests))
    )
    return warm_up, measured


async def send(client: AsyncClient, prompt: list[int]) -> Measured:
    started = time.perf_counter()
    stream = client.stream(prompt, max_tokens=ANSWER_TOKENS, temperature=0, ignore_eos=True)
    arrivals = [(time.perf_counter() - started, chunk.usage) async for chunk in stream]
    usage = arrivals[-1][1]
    assert usage is not None
    assert usage.cached_tokens is not None
    return Measured(arrivals[0][0], usage.cached_tokens)


async def measure(model: str, policy: str, seed: int, requests: int) -> list[Measured]:
    router = RouterConfig(model, (model,), redis_url="", cluster="bench", policy=policy, grpc_port=0, http_port=0)
    engine = EngineConfig(model, block_tokens=BLOCK_TOKENS, cache_tokens=CACHE_TOKENS)
    warm_up, measured = make_workload(seed, requests)
    async with (
        run_local_cluster(router, engine, WORKERS) as cluster,
        AsyncClient(cluster.router.grpc_address) as client,
    ):
        return [await send(client, prompt) for prompt in warm_up + measured][len(warm_up) :]


def summarize(results: list[Measured]) -> tuple[float, float]:
    """The share of the ideal hit rate, and the mean time to first token."""
    return (
        statistics.fmean(result.cached_tokens for result in results) / PREFIX_TOKENS,
        statistics.fmean(result.first_token_seconds for result in results),
    )


@click.command(help=__doc__)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--requests", default=48, show_default=True, help="Measured requests in each round.")
@click.option("--rounds", default=3, show_default=True, help="Each has its own seed.")
def main(model: str, requests: int, rounds: int) -> None:
    print(f"{model}: {PREFIXES} prefixes of {PREFIX_TOKENS} tokens, {WORKERS} caches of {CACHE_TOKENS}")
    results: dict[str, list[Measured]] = {"warm": [], "round-robin": []}
    for seed in range(rounds):
        for policy, so_far in results.items():
            so_far += asyncio.run(measure(model, policy, seed, requests))
            share, seconds = summarize(so_far[-requests:])
            print(f"seed {seed}  {policy:11}  {share:6.1%} of the ideal hit rate  first token {seconds * 1000:5.0f} ms")

    (share, warm), (their_share, theirs) = map(summarize, results.values())
    met = [share >= HIT_RATE_TARGET, warm / theirs <= FIRST_TOKEN_TARGET]
    verdicts = ["met" if is_met else "MISSED" for is_met in met]
    print(f"hit rate: {share:.1%} of the ideal against {their_share:.1%}, target {HIT_RATE_TARGET:.0%}: {verdicts[0]}")
    print(
        f"mean time to first token: {warm * 1000:.0f} against {theirs * 1000:.0f} ms, {warm / theirs:.2f}x, "
        f"target {FIRST_TOKEN_TARGET}x: {verdicts[1]}"
    )
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
