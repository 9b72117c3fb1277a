"""Hit rate, throughput and acceptance with drafting off and on. Live, through the engine's whole step, on one thread.

`heads`: generated checkpoints of each kind get requests of 1,000 tokens in and 200 out, four at a time, with a
shared prefix of 500. The models are random but easy to predict, and each head is trained on other, short prompts.
Its acceptance shows that drafts work, and says nothing about a real model's head.

`ngram`: a real model renames a variable in code that it was given, which is mostly copying.

The contenders take turns, batch by batch.
"""

import random
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import click
import torch
import transformers

from scripts.train_draft_head import train_head
from tests.support.engines import Driver
from tests.support.models import HYBRIDS, TOY_VOCAB_SIZE, write_checkpoint, write_hybrid
from tests.support.smol import SMOL
from warmroute.cli.display import format_table
from warmroute_host.checkpoint import Checkpoint
from warmroute_workers.config import NGRAM, EngineConfig
from warmroute_workers.loading import load_engine

PROMPT_TOKENS, SHARED_TOKENS, ANSWER_TOKENS = 1000, 500, 200
REQUESTS, BATCH_REQUESTS = 12, 4
HIT_RATE_GAP_TARGET, NGRAM_TARGET = 0.01, 1.5
MODELS = {
    "full attention": ("llama", {"num_hidden_layers": 8}),
    "sliding window": ("gemma3_text", {"num_hidden_layers": 9, "sliding_window": 128}),
    "recurrent": ("qwen3_next", {"num_hidden_layers": 8, "layer_types": None, "mlp_only_layers": list(range(8))}),
}
CODE = '''def summarize(orders, minimum_price):
    """Count the orders of each customer, and add up what they spent."""
    result = {}
    for order in orders:
        if order["price"] < minimum_price or order["status"] == "cancelled":
            continue
        entry = result.setdefault(order["customer"], {"count": 0, "spent": 0.0})
        entry["count"] += 1
        entry["spent"] += order["price"] * order["quantity"]
    return sorted(result.items(), key=lambda item: item[1]["spent"], reverse=True)
'''
EDIT = f"```python\n{CODE}```\n\nThe same function, with `result` renamed to `totals`:\n\n```python\n"
EDIT_TOKENS, EDIT_ROUNDS = 120, 5


@dataclass
class Contender:
    driver: Driver
    answers: list[list[int]] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    cached_tokens: int = 0

    def run(self, prompts: list[list[int]], max_tokens: int) -> None:
        started = time.perf_counter()
        results = [self.driver.submit(prompt, max_tokens) for prompt in prompts]
        self.driver.finish()
        self.seconds.append(time.perf_counter() - started)
        assert all(len(result.token_ids) == max_tokens for result in results)
        self.answers += [result.token_ids for result in results]
        self.cached_tokens += sum(result.cached_tokens for result in results)

    @property
    def acceptance_length(self) -> str:
        gauges = self.driver.core.take_progress().gauges
        return f"{1 + sum(gauges.accepted_tokens) / gauges.drafted_tokens[0]:.2f}" if gauges.drafted_tokens else "-"


def contender(config: EngineConfig, **changes: str) -> Contender:
    return Contender(Driver(load_engine(replace(config, **changes)).core))


def compare_heads(folder: Path) -> bool:
    rng = random.Random(0)
    shared = rng.choices(range(2, TOY_VOCAB_SIZE), k=SHARED_TOKENS)
    prompts = [shared + rng.choices(range(2, TOY_VOCAB_SIZE), k=PROMPT_TOKENS - SHARED_TOKENS) for _ in range(REQUESTS)]
    rows, gaps = [], []
    for name, (kind, settings) in MODELS.items():
        click.echo(f"Training a head for {name}", err=True)
        model = (write_hybrid if kind in HYBRIDS else write_checkpoint)(
            folder / kind, kind, embedding_scale=100, **settings
        )
        head = train_head(model, folder / f"{kind}-head")
        config = EngineConfig(model, threads=1, cache_tokens=16_384)
        contenders = {"off": contender(config)}
        contenders |= {mode: contender(config, draft=head, draft_cache=mode) for mode in ("lookahead", "drop")}
        for first in range(0, REQUESTS, BATCH_REQUESTS):
            for each in contenders.values():
                each.run(prompts[first : first + BATCH_REQUESTS], ANSWER_TOKENS)
        off = contenders["off"]
        for mode, each in contenders.items():
            hit_rate = each.cached_tokens / (REQUESTS * PROMPT_TOKENS)
            speed, ratio = REQUESTS * ANSWER_TOKENS / sum(each.seconds), sum(off.seconds) / sum(each.seconds)
            rows.append((name, mode, f"{hit_rate:.1%}", f"{speed:.0f}", f"{ratio:.2f}x", each.acceptance_length))
        gaps.append(abs(off.cached_tokens - contenders["lookahead"].cached_tokens) / (REQUESTS * PROMPT_TOKENS))
    print(format_table(("model", "drafting", "hit rate", "tokens/s", "against off", "acceptance length"), rows))
    is_met = max(gaps) <= HIT_RATE_GAP_TARGET
    print(f"lookahead against off: hit rates differ by {max(gaps):.1%}, target 1%: {'met' if is_met else 'MISSED'}")
    return is_met


def compare_ngram() -> bool:
    config = EngineConfig(SMOL, dtype="float32", threads=1, cache_tokens=2048)
    off, on = contender(config), contender(config, draft=NGRAM)
    prompt = Checkpoint.open(SMOL).load_tokenizer().encode(EDIT).ids
    for _ in range(EDIT_ROUNDS + 1):  # After the first round the prompt is cached, so the time is that of decoding.
        for each in (off, on):
            each.run([prompt], EDIT_TOKENS)
    assert on.answers == off.answers
    ratios = sorted(slow / fast for slow, fast in zip(off.seconds[1:], on.seconds[1:], strict=True))
    ratio = statistics.median(ratios)
    verdict = "met" if ratio >= NGRAM_TARGET else "MISSED"
    speeds = [f"{EDIT_TOKENS / statistics.median(each.seconds[1:]):.0f}" for each in (on, off)]
    print(
        f"ngram on {SMOL}: {' against '.join(speeds)} tokens/s, acceptance length {on.acceptance_length}, {ratio:.2f}x "
        f"(rounds {ratios[0]:.2f} to {ratios[-1]:.2f}), target {NGRAM_TARGET}x: {verdict}"
    )
    return ratio >= NGRAM_TARGET


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(["heads", "ngram"]))
def main(parts: tuple[str, ...]) -> None:
    torch.set_num_threads(1)  # For training too, so that the heads are the same on any number of cores.
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        comparisons = {"heads": lambda: compare_heads(Path(folder)), "ngram": compare_ngram}
        met = [comparisons[part]() for part in parts or comparisons]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
