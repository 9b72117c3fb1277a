"""The engine on a GPU, in bfloat16, beside transformers' `generate` and the limit that memory bandwidth sets.

MODEL is a folder, a hub name, or a published model's shape, which is then generated with random weights. The targets
are for the default. Each figure is the median of some rounds, through the engine's whole step.
"""

import gc
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

import click
import torch

from benchmarks.engines.local import OWNER, Ours, Prompts, Transformers
from benchmarks.rig import verdict
from tests.support.engines import Driver
from tests.support.shapes import SHAPES, write_shape
from warmroute_host.checkpoint import Checkpoint
from warmroute_workers.config import EngineConfig
from warmroute_workers.engine.device import choose_device
from warmroute_workers.loading import load_engine

DEFAULT_SHAPE = "llama-3.1-8b"
BANDWIDTH_TARGET, GENERATE_TARGET = 60.0, 3.0
DECODE_STEPS, NEW_TOKENS = 32, 128

DECODES = ((1, 512), (8, 512), (64, 512), (256, 512), (1, 32_768), (16, 8192))
"""Sequences, and the tokens of each one's prompt."""

GENERATES = ((1, 512), (8, 512), (64, 512))
PREFILLS = (2048, 32_768)
TURN_TOKENS = 100
CHAT_SAMPLING = {"temperature": 0.7, "top_p": 0.9}

CHECKED_TOKENS, LOGPROB_TOLERANCE = 24, 0.25
"""Rounding to bfloat16 moves a logprob by less. A token from a wrong context is off by several."""

TOY_SIZES = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "vocab_size": 512}
TOY_DIVISOR = 64
"""Without a GPU, the model and the work are shrunk, to show only that this program runs."""


class Bench:
    def __init__(self, model: str, device: torch.device, rounds: int, has_targets: bool) -> None:
        self.model = model
        self.device = device
        self.rounds = rounds
        self.has_targets = has_targets
        self.rng = random.Random(0)
        self.bytes_per_second = measure_bandwidth(device)
        print(f"bandwidth of a large copy: {self.bytes_per_second / 1e12:.2f} TB/s")

        # The rest is left for transformers, where that is measured.
        share = 0.6 if has_targets else 1.0
        started = time.perf_counter()
        core = load_engine(EngineConfig(model, device=device.type, dtype="bfloat16", memory_share=share)).core
        print(f"start: {time.perf_counter() - started:.0f} s, with a cache of {core.cache_tokens:,} tokens")
        self.ours = Ours(core, time.perf_counter)

    @cached_property
    def plain(self) -> Transformers:
        return Transformers(self.model, self.device.type, "bfloat16", time.perf_counter)

    def scaled(self, count: int) -> int:
        return count if self.device.type == "cuda" else max(1, count // TOY_DIVISOR)

    def prompts(self, count: int, tokens: int) -> Prompts:
        vocab = range(self.ours.core.runner.vocab_size)
        return [self.rng.choices(vocab, k=self.scaled(tokens)) for _ in range(self.scaled(count))]

    def fits(self, count: int, tokens: int) -> bool:
        """The first sequences decode while the others prefill."""
        core = self.ours.core
        tokens = self.scaled(tokens) + count * tokens // 4096 + (self.rounds + 1) * DECODE_STEPS
        return tokens <= core.runner.context_tokens and self.scaled(count) * tokens <= core.cache_tokens

    def repeat(self, turn: Callable[[], float]) -> list[float]:
        return [turn() for _ in range(self.rounds)]

    def judge(self, label: str, figures: list[float], target: float, unit: str) -> bool:
        if self.has_targets:
            return verdict(label, figures, target, unit, at_least=True)
        print(f"{label}: {statistics.median(figures):.2f}{unit}")
        return True


def measure_bandwidth(device: torch.device) -> float:
    """Counting the bytes read and those written."""
    source = torch.rand(2**28 if device.type == "cuda" else 2**20, device=device)
    target = torch.empty_like(source)
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        for _ in range(20):
            target.copy_(source)
        target[0].item()
        seconds.append(time.perf_counter() - started)
    return 20 * 2 * source.nbytes / min(seconds)


def least_bytes(model: str) -> tuple[int, int] | None:
    """What a decode step must read: the weights, and the KV of each token. Known for dense, full-attention models."""
    checkpoint = Checkpoint.open(model, weights=True)
    config = checkpoint.text_config
    if config["model_type"] not in ("llama", "qwen2", "qwen3"):
        return None
    weight_bytes = sum(path.stat().st_size for path in checkpoint.weight_files)
    if not config.get("tie_word_embeddings"):  # Only a few of the embeddings are read.
        weight_bytes -= checkpoint.vocab_size * checkpoint.hidden_size * 2
    head_dimensions = config.get("head_dim") or checkpoint.hidden_size // config["num_attention_heads"]
    return weight_bytes, 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * head_dimensions * 2


def check_fast_paths(bench: Bench) -> Iterator[bool]:
    if bench.device.type == "cuda":
        uses_kernels = getattr(bench.ours.core.runner.forward, "has_only_kernels", False)
        print(f"Triton's kernels: {'in use' if uses_kernels else 'NOT in use; the log above says why'}")
        unused_bytes = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        print(f"memory that torch holds beside the weights and the cache: {unused_bytes / 2**30:.1f} GiB")
        yield uses_kernels


def measure_decode(bench: Bench) -> Iterator[bool]:
    """With sampling, as chats ask for. No two sequences share a prefix."""
    ours, sizes = bench.ours, least_bytes(bench.model)
    for count, tokens in DECODES:
        if not bench.fits(count, tokens):
            print(f"decode of {count} after {tokens}: does not fit")
            yield not bench.has_targets
            continue
        ours.prefill(bench.prompts(count, tokens), **CHAT_SAMPLING)
        ours.decode(4)  # Until it runs ahead.
        context_tokens = sum(len(sequence.token_ids) for sequence in ours.core.scheduler._running)
        seconds = bench.repeat(lambda: ours.decode(DECODE_STEPS))
        step = statistics.median(seconds)
        label = f"decode of {count} after {tokens}: {step * 1e3:.2f} ms a step, {ours.sequences / step:.0f} tokens/s"
        if sizes is None:
            print(label)
            continue
        contexts = [context_tokens + (turn + 0.5) * DECODE_STEPS * ours.sequences for turn in range(bench.rounds)]
        limits = [(sizes[0] + context * sizes[1]) / bench.bytes_per_second for context in contexts]
        shares = [100 * limit / taken for limit, taken in zip(limits, seconds, strict=True)]
        yield bench.judge(f"{label}; of the bandwidth limit", shares, BANDWIDTH_TARGET, "%")


def measure_prefill(bench: Bench) -> Iterator[bool]:
    """A cold prompt, and then a turn that adds a little to it."""
    for tokens in PREFILLS:
        if not bench.fits(1, tokens):
            continue
        cold, warm = [], []
        for _ in range(bench.rounds):
            (prompt,), (turn,) = bench.prompts(1, tokens), bench.prompts(1, TURN_TOKENS)
            cold.append(bench.ours.prefill([prompt]))
            warm.append(bench.ours.prefill([prompt + turn]))
        first, next_turn = statistics.median(cold), statistics.median(warm)
        print(
            f"first token after {tokens}: {first * 1e3:.0f} ms cold ({tokens / first:.0f} tokens/s), "
            f"and {next_turn * 1e3:.1f} ms with {TURN_TOKENS} more once those are cached"
        )
    yield True


def check_answers(bench: Bench) -> Iterator[bool]:
    """Speed means nothing unless a full batch, with a context that is cut into parts, gives the model's own tokens."""
    bench.ours.core.cancel_all(OWNER)
    driver, prompts = Driver(bench.ours.core), bench.prompts(1, 8192) + bench.prompts(63, 512)
    results = [driver.submit(prompt, CHECKED_TOKENS, logprobs=0) for prompt in prompts]
    driver.finish()
    errors = []
    for prompt, result in zip(prompts, results, strict=True):
        theirs = bench.plain.score(prompt, result.token_ids)
        errors.append(
            statistics.mean(abs(own.logprob - other) for own, other in zip(result.scores[0], theirs, strict=True))
        )
    print(f"logprobs differ from those of transformers by {statistics.mean(errors):.3f} on average")
    yield verdict("  in the worst sequence", [max(errors)], LOGPROB_TOLERANCE, unit="", digits=3)


def measure_generate(bench: Bench) -> Iterator[bool]:
    """Greedy, from cold prompts to the last token. The two take turns."""
    bench.ours.core.cancel_all(OWNER)
    plain = bench.plain
    new_tokens = bench.scaled(NEW_TOKENS)
    for count, tokens in GENERATES:
        plain.generate(bench.prompts(count, tokens), 2)
        rounds = []
        for _ in range(bench.rounds):
            prompts = bench.prompts(count, tokens)
            rounds.append((bench.ours.generate(prompts, new_tokens), plain.generate(prompts, new_tokens)))
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        label = f"{NEW_TOKENS} tokens for {count} prompts of {tokens}: {ours:.2f} s, and `generate` {theirs:.2f} s"
        yield bench.judge(label, [theirs / ours for ours, theirs in rounds], GENERATE_TARGET, "x")


@click.command(help=f"{__doc__}\nShapes: {', '.join(SHAPES)}.", context_settings={"show_default": True})
@click.argument("model", default=DEFAULT_SHAPE)
@click.option("--device", "device_name", type=click.Choice(["cuda", "cpu"]), default="cuda", help="cpu only rehearses.")
@click.option("--rounds", default=3, type=click.IntRange(1, 8))
def main(model: str, device_name: str, rounds: int) -> None:
    device, is_default = choose_device(device_name), model == DEFAULT_SHAPE
    print(f"{model} on {torch.cuda.get_device_name() if device.type == 'cuda' else 'a CPU, shrunk: no real figures'}")
    with tempfile.TemporaryDirectory() as folder:
        if model in SHAPES:
            model = write_shape(Path(folder), model, device, **({} if device.type == "cuda" else TOY_SIZES))
            gc.collect()
            torch.cuda.empty_cache()
        bench = Bench(model, device, rounds, has_targets=is_default and device.type == "cuda")
        parts = [
            check_fast_paths,
            measure_decode,
            measure_prefill,
            *([check_answers, measure_generate] if is_default else []),
        ]
        met = [is_met for measure in parts for is_met in measure(bench)]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
