"""The host's time to prepare a GPU's decode step, beside that of the first release. It needs no GPU.

Preparing is all from the scheduler's chunks to the arrays that attention reads: token ids, positions, block tables
and the kernel's work. The tensors lie in host memory, so a copy to the device is a plain copy for both. Each contender
runs in a process of its own, since they are two versions of one package. It takes the release from git, and Triton
from where `make test-kernel` puts it.
"""

import io
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from warmroute_index.hashing import packed_encoding
from warmroute_index.layout import Layout

# `Sampling` and `CachePlan` have moved since the release. These two modules import them in both versions.
from warmroute_workers.cache.sequence import Chunk, Sampling, Sequence
from warmroute_workers.engine.pages import CachePlan, Geometry, LayerSizes, Pages
from warmroute_workers.engine.spans import Span, View

RELEASE = "297cb2a"
ROOT = Path(__file__).resolve().parent.parent
SEQUENCES, BLOCK_TOKENS, STEPS, ROUNDS = 256, 16, 64, 5
CONTEXT_TOKENS, LONG_TOKENS = 8192, 65_536
TIME_TARGET, GROWTH_TARGET = 0.1, 1.1
VIEW = View(0, (2, 8, 128), heads_per_kv_head=4, window=None, has_sinks=False, shift=0)

Prepare = Callable[[list[Chunk], list[int]], object]


def prepare_as_released(pages: Pages) -> Prepare:
    from warmroute_workers.engine.kernel_plan import KernelPlan

    def prepare(chunks: list[Chunk], token_ids: list[int]) -> object:
        spans = [Span(chunk.sequence.block_tables, chunk.start, chunk.start + chunk.tokens) for chunk in chunks]
        positions = [position for span in spans for position in range(span.start, span.end)]
        return torch.tensor([token_ids, positions]), KernelPlan(pages, spans, VIEW)

    return prepare


def prepare_as_now(pages: Pages) -> Prepare:
    from types import SimpleNamespace

    from warmroute_workers.engine.gpu import support
    from warmroute_workers.engine.gpu.forward import KernelForward
    from warmroute_workers.engine.lora import Lora

    support._INTERPRETER = support.Chip(processors=132, takes_large_tiles=True)
    model = SimpleNamespace(lora=Lora({}), decoder=lambda *_: None)
    forward = KernelForward(model, pages, SEQUENCES, 2 * LONG_TOKENS)
    forward.views, forward.has_only_kernels = [VIEW], True

    def prepare(chunks: list[Chunk], token_ids: list[int]) -> object:
        planned = forward.plan(chunks, token_ids)
        forward.upload.send()
        return planned.run()

    return prepare


def time_steps(version: str, tokens: int) -> Iterator[float]:
    """The seconds of each step. The sequences' lengths differ, so some begin a block in every step."""
    plan = CachePlan(Layout.full_attention(BLOCK_TOKENS), layer_groups=(0,))
    pages = Pages(Geometry(plan, LayerSizes(VIEW.kv_shape, 0, ()), torch.bfloat16), 1, torch.device("cpu"), 2**20)
    prepare = (prepare_as_released if version == RELEASE else prepare_as_now)(pages)
    sequences = [
        Sequence([1] * (tokens + number % BLOCK_TOKENS), tokens, packed_encoding(), Sampling(1), block_tables=[[]])
        for number in range(SEQUENCES)
    ]
    for _ in range(STEPS):
        for sequence in sequences:
            sequence.token_ids.append(1)
            (table,) = sequence.block_tables
            table += [(page,) for page in range(len(table), -(-len(sequence.token_ids) // BLOCK_TOKENS))]
        chunks = [Chunk(sequence, len(sequence.token_ids) - 1, len(sequence.token_ids)) for sequence in sequences]
        started = time.perf_counter()
        prepare(chunks, [token for c in chunks for token in (*c.sequence.token_ids[c.start : c.end], *c.drafts)])
        yield time.perf_counter() - started


def time_contexts(version: str, *contexts: str) -> None:
    """Print the median step for each length of context. They take turns step by step."""
    torch.set_num_threads(1)
    steps = zip(*(time_steps(version, int(tokens)) for tokens in contexts), strict=True)
    print(*map(statistics.median, zip(*steps, strict=True)))


def run_child(version: str, root: Path, *contexts: int) -> list[float]:
    paths = [*(root / package for package in ("host", "index", "proto", "workers")), ROOT / ".tools" / "triton"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    output = subprocess.check_output([sys.executable, __file__, version, *map(str, contexts)], env=environment)
    return list(map(float, output.split()))


def main() -> None:
    from benchmarks.rig import verdict

    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE, "index", "proto", "workers"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        rounds = [
            run_child(RELEASE, Path(folder), CONTEXT_TOKENS) + run_child("now", ROOT, CONTEXT_TOKENS, LONG_TOKENS)
            for _ in range(ROUNDS)
        ]
    released, now, long = (statistics.median(seconds) * 1e3 for seconds in zip(*rounds, strict=True))
    print(f"{SEQUENCES} sequences of {CONTEXT_TOKENS} tokens: {now:.2f} ms, and {released:.2f} ms in {RELEASE}")
    print(f"{SEQUENCES} sequences of {LONG_TOKENS} tokens: {long:.2f} ms")
    met = [
        verdict(f"against {RELEASE}", [now / released for released, now, _ in rounds], TIME_TARGET, digits=3),
        verdict("the long contexts against the short", [long / now for _, now, long in rounds], GROWTH_TARGET),
    ]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    if sys.argv[1:]:
        time_contexts(*sys.argv[1:])
    else:
        main()
