"""The torch engine beside transformers, vLLM and llama.cpp, at equal dtype on the same CPU cores.

Contenders take turns in short rounds, because this kind of timing drifts. Each figure is the median of the rounds'
ratios, with their range. Without a part named, all run. A target that cannot be measured counts as missed.
"""

import math
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import click
import psutil

from benchmarks.engines.llama_cpp import LlamaCpp
from benchmarks.engines.local import OWNER, BandwidthLimit, Clock, Contender, Ours, Prompts, Transformers
from benchmarks.engines.vllm_peer import Vllm
from benchmarks.rig import verdict
from warmroute_host.checkpoint import Checkpoint
from warmroute_proto.link.jobs import Sampling, Submit
from warmroute_proto.token_ids import pack_ids
from warmroute_workers.config import EngineConfig
from warmroute_workers.loading import load_engine

OURS, PLAIN, VLLM, LLAMA_CPP, LIMIT = "warmroute", "transformers", "vLLM", "llama.cpp", "bandwidth limit"
CONTEXT_TOKENS, DECODE_STEPS = 128, 8
DECODE_TARGETS = {
    ("bfloat16", 1): {PLAIN: 1.5, VLLM: 1.0},
    ("bfloat16", 8): {PLAIN: 1.8, VLLM: 1.0},
    ("float32", 1): {PLAIN: 1.3},
    ("float32", 8): {PLAIN: 1.6},
}
PREFILL_TOKENS, PREFILL_TARGET, WARM_TARGET = 1024, 0.95, 0.1
SHARERS, SHARED_TOKENS, OWN_TOKENS, SHARED_TARGET = 32, 2048, 4, 8.0
MEMORY_STEPS, MEMORY_TARGET = 2000, 1.02

Rounds = dict[str, list[float]]
"""Each contender's seconds."""


@dataclass
class Field:
    """The contenders at one dtype. Each starts when a part first asks for it."""

    model: str
    dtype: str
    threads: int
    rounds: int
    clock: Clock
    vllm_program: Path | None
    llama_cpp_program: Path | None
    stack: ExitStack

    def __post_init__(self) -> None:
        settings = {"device": "cpu", "dtype": self.dtype, "threads": self.threads}
        config = EngineConfig(self.model, cache_tokens=4096 + SHARERS * 32 * self.rounds, **settings)
        self.ours, self.rng = Ours(load_engine(config).core, self.clock), random.Random(0)

    @cached_property
    def plain(self) -> Transformers:
        return Transformers(self.model, "cpu", self.dtype, self.clock)

    @cached_property
    def engines(self) -> dict[str, Contender]:
        engines: dict[str, Contender] = {OURS: self.ours, PLAIN: self.plain}
        if self.vllm_program:
            vllm = Vllm(self.vllm_program, Checkpoint.open(self.model).folder, self.dtype, self.threads, self.clock)
            engines[VLLM] = self.stack.enter_context(closing(vllm))
            vllm.prefill([[0]])  # It must be up before anything is timed.
        return engines

    def cold_prompts(self, count: int, tokens: int) -> Prompts:
        return [self.rng.choices(range(self.ours.core.runner.vocab_size), k=tokens) for _ in range(count)]

    def take_turns(self, turn: Callable[[], dict[str, float]]) -> Rounds:
        rounds = [turn() for _ in range(self.rounds + 1)][1:]  # The first is a warm-up.
        return {name: [seconds[name] for seconds in rounds] for name in rounds[0]}

    def decode(self, contenders: dict[str, Contender], prompts: Prompts, steps: int, shared_tokens: int = 0) -> Rounds:
        for contender in contenders.values():
            contender.prefill(prompts, shared_tokens)
        return self.take_turns(lambda: {name: contender.decode(steps) for name, contender in contenders.items()})


def compare(title: str, tokens: int, rounds: Rounds, targets: dict[str, float]) -> Iterator[bool]:
    print(f"{title}: {tokens / statistics.median(rounds[OURS]):.0f} tokens/s")
    for name in [name for name in rounds if name != OURS]:
        label = f"  against {name}, at {tokens / statistics.median(rounds[name]):.0f} tokens/s"
        ratios = [theirs / ours for ours, theirs in zip(rounds[OURS], rounds[name], strict=True)]
        if name in targets:
            yield verdict(label, ratios, targets[name], at_least=True)
        else:
            print(f"{label}: {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")
    for name in targets.keys() - rounds.keys():
        print(f"  against {name}: not measured, since its program was not found: MISSED")
        yield False


def measure_decode(field: Field) -> Iterator[bool]:
    contenders = field.engines | {LIMIT: BandwidthLimit(field.plain.model, field.clock)}
    for count in (1, 8):
        rounds = field.decode(contenders, field.cold_prompts(count, CONTEXT_TOKENS), DECODE_STEPS)
        yield from compare(f"decode of {count}", count, rounds, DECODE_TARGETS[field.dtype, count])


def measure_llama_cpp(field: Field) -> Iterator[bool]:
    """The same decode. It is a part of its own because llama.cpp starts and prefills anew in each round."""
    if not field.llama_cpp_program or field.clock is not time.perf_counter:
        print("llama.cpp: not measured, which takes its program and wall time")
        return
    with tempfile.TemporaryDirectory() as folder:
        peer = LlamaCpp(field.llama_cpp_program, field.plain.model, Path(folder), field.threads)
        for count in (1, 8):
            rounds = field.decode({OURS: field.ours, LLAMA_CPP: peer}, field.cold_prompts(count, CONTEXT_TOKENS), 2)
            yield from compare(f"decode of {count}", count, rounds, {})


def measure_prefill(field: Field) -> Iterator[bool]:
    def turn() -> dict[str, float]:
        prompts = field.cold_prompts(1, PREFILL_TOKENS)
        cold = {name: engine.prefill(prompts) for name, engine in field.engines.items()}
        return cold | {"warm": field.ours.prefill(prompts)}

    rounds = field.take_turns(turn)
    shares = [warm / cold for warm, cold in zip(rounds.pop("warm"), rounds[OURS], strict=True)]
    targets = dict.fromkeys((PLAIN, VLLM), PREFILL_TARGET)
    yield from compare(f"cold prefill of {PREFILL_TOKENS}", PREFILL_TOKENS, rounds, targets)
    yield verdict("first token when warm, against cold", shares, WARM_TARGET, digits=3)


def measure_shared(field: Field) -> Iterator[bool]:
    (prefix,) = field.cold_prompts(1, SHARED_TOKENS)
    prompts = [prefix + own for own in field.cold_prompts(SHARERS, OWN_TOKENS)]
    rounds = field.decode(field.engines, prompts, steps=1, shared_tokens=SHARED_TOKENS)
    yield from compare(f"decode of {SHARERS} that share {SHARED_TOKENS}", SHARERS, rounds, {PLAIN: SHARED_TARGET})


def measure_memory(field: Field) -> Iterator[bool]:
    """Requests come and go, so batches vary, and steps of a size not seen before keep coming until the end."""
    core, rng, resident_bytes = field.ours.core, field.rng, []
    core.cancel_all(OWNER)
    for step in range(MEMORY_STEPS):
        if core.is_idle or rng.random() < 0.06:
            (prompt,) = field.cold_prompts(1, round(math.exp(rng.uniform(0, math.log(core.scheduler.limits.tokens)))))
            core.submit(OWNER, Submit(step, pack_ids(prompt), Sampling(max_tokens=rng.randint(1, 40))))
        core.step()
        assert not any(outgoing.update.error for outgoing in core.take_progress().outgoing)
        resident_bytes.append(psutil.Process().memory_info().rss)
    quarter = MEMORY_STEPS // 4
    peaks = [max(resident_bytes[start : start + quarter]) for start in range(0, MEMORY_STEPS, quarter)]
    sizes = ", ".join(f"{peak / 2**20:.0f}" for peak in peaks)
    print(f"peak memory in each {quarter} of {MEMORY_STEPS} steps: {sizes} MiB")
    yield verdict("  the last against the first half", [peaks[-1] / max(peaks[:2])], MEMORY_TARGET, digits=3)


# Memory comes first, while the process holds nothing but our engine.
PARTS = {
    "memory": measure_memory,
    "decode": measure_decode,
    "prefill": measure_prefill,
    "shared": measure_shared,
    "llama.cpp": measure_llama_cpp,
}
PROGRAM = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--dtype", "dtypes", multiple=True, type=click.Choice(["bfloat16", "float32"]), help="[default: each]")
@click.option("--threads", default=1, help="And as many cores.")
@click.option("--rounds", default=9)
@click.option("--cpu-time", is_flag=True, help="Count CPU time, for a busy machine.")
@click.option("--vllm", envvar="VLLM", type=PROGRAM, default=shutil.which("vllm"), help="bin/vllm of a CPU build.")
@click.option(
    "--llama-cpp",
    envvar="LLAMA_CPP",
    type=PROGRAM,
    default=shutil.which("llama-batched-bench"),
    help="llama-batched-bench.",
)
def main(
    parts: tuple[str, ...],
    model: str,
    dtypes: tuple[str, ...],
    threads: int,
    rounds: int,
    cpu_time: bool,
    vllm: Path | None,
    llama_cpp: Path | None,
) -> None:
    measures = [measure for name, measure in PARTS.items() if name in (parts or PARTS)]
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-threads:])
    clock, met = time.process_time if cpu_time else time.perf_counter, []
    for dtype in dtypes or ("bfloat16", "float32"):
        print(f"{model}, {dtype}, threads: {threads}")
        with ExitStack() as stack:
            field = Field(model, dtype, threads, rounds, clock, vllm, llama_cpp, stack)
            met += [is_met for measure in measures for is_met in measure(field)]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
