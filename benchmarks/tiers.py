"""The built-in engine's tiers, live: a router, workers and Redis as real processes.

A prompt of 1,024 tokens comes back from host memory, from the disk after a restart, and from a peer. Each of its
first tokens is set against that of a new prompt, just before and on the same worker. The disk's files are first
dropped from the system's own cache.

Decoding is timed on a worker whose cache is full, so that each new block is written to the disk and evicts another
to host memory, against a worker without tiers.
"""

import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import click
import transformers
from rig import as_flags, verdict

from scripts.train_draft_head import train_head
from tests.support.commands import FREE_PORTS, Command
from tests.support.models import TOY_VOCAB_SIZE, write_hybrid
from tests.support.redis_process import RedisProcess
from tests.support.smol import SMOL
from tests.support.waiting import block_until
from warmroute import Client
from warmroute_proto.replies import PromptUsage

FIRST_TOKEN_TARGET, DECODE_TARGET = 0.15, 0.95
PROMPT_TOKENS, ANSWER_TOKENS = 1024, 4
SMALL_CACHE_TOKENS = PROMPT_TOKENS + 16
PULLED_ANSWER_TOKENS = 24
"""Too many for the small cache, so the router must choose the other worker."""

DECODE_SEQUENCES, DECODE_TOKENS = 16, 48
DECODE_PAIRS = 4
SIZES = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 24, "head_dim": 64}
SIZES |= {"num_attention_heads": 9, "num_key_value_heads": 3}
STATES = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 64}
STATES |= {"linear_value_head_dim": 64, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
CASES = ("plain", "eagle", "windows", "states", "decode")


class Answer(NamedTuple):
    first_token_seconds: float
    token_ids: list[int]
    usage: PromptUsage


class Rig:
    """A router, and a way to add workers to it."""

    def __init__(self, stack: ExitStack, model: str, *engine_flags: str) -> None:
        redis = stack.enter_context(RedisProcess())
        self._common = (model, "--redis", redis.url)
        self._engine_flags = ("--device", "cpu", *engine_flags)
        router = stack.enter_context(Command("router", *self._common, *FREE_PORTS))
        self.client = stack.enter_context(Client(router.grpc_address()))

    @contextmanager
    def worker(self, name: str, **settings: object) -> Iterator[None]:
        with Command("worker", *self._common, *self._engine_flags, *as_flags(name=name, **settings)) as worker:
            worker.wait_for("Serving")
            block_until(lambda: name in [worker.name for worker in self.client.status().workers])
            yield

    def ask(self, prompt: list[int], max_tokens: int = ANSWER_TOKENS) -> Answer:
        started = time.perf_counter()
        stream = self.client.stream(prompt, max_tokens=max_tokens, temperature=0, ignore_eos=True)
        chunks = [(time.perf_counter() - started, chunk) for chunk in stream]
        token_ids = [token for _, chunk in chunks for choice in chunk.choices for token in choice.token_ids]
        return Answer(chunks[0][0], token_ids[:ANSWER_TOKENS], chunks[-1][1].usage.prompts[0])


def new_prompt(rng: random.Random, tokens: int = PROMPT_TOKENS) -> list[int]:
    return rng.choices(range(2, TOY_VOCAB_SIZE), k=tokens)


def prepare(case: str, folder: Path) -> tuple[str, ...]:
    """The model, and any flags for it. The hybrids are generated, about as large as SmolLM2."""
    if case == "windows":
        return (write_hybrid(folder, "gemma3_text", **SIZES, sliding_window=512),)
    if case == "states":
        layers = ["linear_attention"] * 3 + ["full_attention"]
        return (write_hybrid(folder, "qwen3_next", **SIZES, **STATES, layer_types=layers * 6),)
    if case == "eagle":
        return SMOL, "--draft", train_head(SMOL, folder, prompts=[[5] * 8], answer_tokens=8, steps=2)
    return (SMOL,)


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.glob("*/*.kv"):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_first_tokens(case: str, folder: Path, rounds: int) -> bool:
    rng = random.Random(0)
    prompts = [new_prompt(rng) for _ in range(rounds)]
    tiers = {"kv_cache_tokens": SMALL_CACHE_TOKENS, "host_cache_gib": 2, "disk_cache": folder / "kv"}
    outcomes = []

    def compare(source: str, max_tokens: int = ANSWER_TOKENS) -> None:
        colds, warms = [], []
        for prompt, first in zip(prompts, firsts, strict=True):
            colds.append(rig.ask(new_prompt(rng), max_tokens).first_token_seconds)
            warm = rig.ask(prompt, max_tokens)
            usage = warm.usage
            counts = {usage.cached_tokens, usage.predicted_cached_tokens, usage.loaded_tokens}
            if warm.token_ids != first.token_ids or counts != {PROMPT_TOKENS - 16}:
                raise click.ClickException(f"{case}, from {source}: {warm} is not a loaded repeat of {first}")
            warms.append(warm.first_token_seconds)
        times = f"{statistics.median(warms) * 1000:.0f} ms against {statistics.median(colds) * 1000:.0f} ms"
        ratios = [warm / cold for warm, cold in zip(warms, colds, strict=True)]
        outcomes.append(verdict(f"{case}: first token from {source}, {times}", ratios, FIRST_TOKEN_TARGET))

    with ExitStack() as stack:
        rig = Rig(stack, *prepare(case, folder / "model"))
        with rig.worker("first", **tiers):
            firsts = [rig.ask(prompt) for prompt in prompts]
            for _ in range(3 if case == "states" else 1):  # A hybrid's cache holds several prompts.
                rig.ask(new_prompt(rng))
            compare("host memory")
        drop_from_page_cache(folder / "kv")
        with rig.worker("restarted", **tiers):
            compare("the disk")
            with rig.worker("puller", kv_cache_tokens=4 * PROMPT_TOKENS):
                compare("a peer", PULLED_ANSWER_TOKENS)
    return all(outcomes)


def time_decoding(folder: Path, rounds: int) -> bool:
    """Two equal workers differ by a few percent for as long as they run. So several pairs start, in either order."""
    ratios = []
    for pair in range(DECODE_PAIRS):
        ratios += compare_decoding(folder / str(pair), rounds, tiered_first=bool(pair % 2))
    return verdict("decode speed with tiers that are never hit", ratios, DECODE_TARGET, at_least=True)


def compare_decoding(folder: Path, rounds: int, *, tiered_first: bool) -> list[float]:
    rng = random.Random(0)

    def seconds_on(rig: Rig) -> float:
        """From the last sequence's first token to the end."""
        prompts = [new_prompt(rng, 8 + number) for number in range(DECODE_SEQUENCES)]
        first_tokens_at: dict[int, float] = {}
        for chunk in rig.client.stream(prompts, max_tokens=DECODE_TOKENS, temperature=0, ignore_eos=True):
            for choice in chunk.choices:
                first_tokens_at.setdefault(choice.index, time.perf_counter())
        return time.perf_counter() - max(first_tokens_at.values())

    with ExitStack() as stack:
        rigs = [Rig(stack, SMOL), Rig(stack, SMOL)]
        cache = {"kv_cache_tokens": DECODE_SEQUENCES * (DECODE_TOKENS + 32)}
        tiers = {"host_cache_gib": 1, "disk_cache": folder}
        workers = [rigs[0].worker("plain", **cache), rigs[1].worker("tiered", **cache, **tiers)]
        for worker in reversed(workers) if tiered_first else workers:
            stack.enter_context(worker)
        for rig in rigs:
            rig.ask(new_prompt(rng))
            seconds_on(rig)
        ratios = []
        for number in range(rounds):
            seconds = {rig: seconds_on(rig) for rig in rigs[:: -1 if number % 2 else 1]}
            ratios.append(seconds[rigs[0]] / seconds[rigs[1]])
    order = "first" if tiered_first else "second"
    print(f"  the worker with tiers started {order}: {statistics.median(ratios):.2f}x", flush=True)
    return ratios


@click.command(help=__doc__)
@click.option("--case", "cases", type=click.Choice(CASES), multiple=True, help="May be repeated.  [default: all]")
@click.option("--rounds", default=5, show_default=True, help="Decoding takes twice as many for each pair.")
def main(cases: tuple[str, ...], rounds: int) -> None:
    transformers.logging.disable_progress_bar()
    outcomes = []
    for case in cases or CASES:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            is_met = time_decoding(folder, 2 * rounds) if case == "decode" else time_first_tokens(case, folder, rounds)
            outcomes.append(is_met)
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
