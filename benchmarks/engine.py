"""The torch engine against plain transformers, at equal dtype and threads.

The two take turns in short rounds, because this kind of timing drifts. Each figure is the median of the rounds'
ratios. The engine is timed through its whole step: scheduling, the model, sampling and detokenizing.
"""

import random
import statistics
import sys
import time
from collections.abc import Callable

import click
import torch
import transformers

from warmroute_proto.jobs import Sampling, Submit
from warmroute_proto.token_ids import pack_ids
from warmroute_workers.config import EngineConfig
from warmroute_workers.core import EngineCore
from warmroute_workers.loading import load_engine

PREFILL_TOKENS, PREFILL_TARGET = 1024, 0.95
DECODE_SEQUENCES, DECODE_STEPS, DECODE_TARGET = 8, 8, 1.5
OWNER = 0


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


class Ours:
    def __init__(self, core: EngineCore) -> None:
        self.core = core

    def prefill(self, prompts: list[list[int]]) -> None:
        """Run until every prompt has a first token."""
        self.core.cancel_all(OWNER)
        for job_id, prompt in enumerate(prompts):
            self.core.submit(OWNER, Submit(job_id, pack_ids(prompt), Sampling(max_tokens=10**6)))
        while self.core.take_progress().loads[OWNER].prefill_tokens:
            self.core.step()

    def decode(self) -> None:
        for _ in range(DECODE_STEPS):
            self.core.step()
            self.core.take_progress()


class Plain:
    """The least that transformers needs: forward calls with its own cache, without `generate`'s overhead."""

    def __init__(self, model: transformers.PreTrainedModel) -> None:
        self.model = model

    def prefill(self, prompts: list[list[int]]) -> None:
        self.cache = None
        self._forward(torch.tensor(prompts, device=self.model.device))

    def decode(self) -> None:
        for _ in range(DECODE_STEPS):
            self._forward(self.tokens)

    @torch.inference_mode()
    def _forward(self, token_ids: torch.Tensor) -> None:
        output = self.model(token_ids, cache=self.cache, use_cache=True, logits_to_keep=1)
        self.cache, self.tokens = output.cache, output.logits.argmax(dim=-1)
        self.tokens.tolist()


def report(label: str, tokens: int, rounds: list[tuple[float, float]], target: float) -> bool:
    ratios = sorted(plain / ours for ours, plain in rounds)
    ours, plain = (tokens / statistics.median(times) for times in zip(*rounds, strict=True))
    ratio = statistics.median(ratios)
    print(
        f"{label}: {ours:.0f} against {plain:.0f} tokens/s, {ratio:.2f}x "
        f"(rounds {ratios[0]:.2f} to {ratios[-1]:.2f}), target {target}x: {'met' if ratio >= target else 'MISSED'}"
    )
    return ratio >= target


@click.command(help=__doc__)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--device", default="cpu", show_default=True)
@click.option("--dtype", type=click.Choice(["float32", "bfloat16", "float16"]), default="float32", show_default=True)
@click.option("--threads", default=1, show_default=True)
@click.option("--context", default=128, show_default=True, help="Prompt tokens of each decoding sequence.")
@click.option("--rounds", default=9, show_default=True)
def main(model: str, device: str, dtype: str, threads: int, context: int, rounds: int) -> None:
    cache_tokens = 2 * PREFILL_TOKENS + DECODE_SEQUENCES * (context + (rounds + 4) * DECODE_STEPS)
    config = EngineConfig(model, device=device, dtype=dtype, threads=threads, cache_tokens=cache_tokens)
    ours = Ours(load_engine(config).core)
    plain = Plain(transformers.AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype)).to(device))
    rng = random.Random(0)

    def cold_prompts(count: int, tokens: int) -> list[list[int]]:
        return [rng.choices(range(ours.core.runner.vocab_size), k=tokens) for _ in range(count)]

    def prefill_round(prompts: list[list[int]]) -> tuple[float, float]:
        return timed(lambda: ours.prefill(prompts)), timed(lambda: plain.prefill(prompts))

    print(f"{model}, {device}, {dtype}, threads: {threads}")
    # The first round of each kind is a warm-up.
    prefills = [prefill_round(cold_prompts(1, PREFILL_TOKENS)) for _ in range(rounds + 1)][1:]
    prefill_round(cold_prompts(DECODE_SEQUENCES, context))
    decodes = [(timed(ours.decode), timed(plain.decode)) for _ in range(rounds + 1)][1:]
    met = [
        report(f"cold prefill of {PREFILL_TOKENS} tokens", PREFILL_TOKENS, prefills, PREFILL_TARGET),
        report(
            f"decode of {DECODE_SEQUENCES} sequences after {context} tokens",
            DECODE_SEQUENCES * DECODE_STEPS,
            decodes,
            DECODE_TARGET,
        ),
    ]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
