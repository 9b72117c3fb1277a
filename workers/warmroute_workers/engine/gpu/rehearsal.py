"""Readies a GPU's worker at start: compiles its kernels, captures its CUDA graphs, and checks each of those."""

import logging
import random

import torch
from torch import Tensor

from warmroute_index.hashing import packed_encoding
from warmroute_proto.errors import one_line
from warmroute_proto.link.jobs import Sampling
from warmroute_workers.cache.manager import CacheManager
from warmroute_workers.cache.scheduler import StepLimits
from warmroute_workers.cache.sequence import Chunk, Sequence
from warmroute_workers.engine.gpu.batch import Padding
from warmroute_workers.engine.gpu.forward import KernelForward
from warmroute_workers.engine.gpu.graphs import Recorder, Replay
from warmroute_workers.engine.gpu.kernels.sampling import draw

logger = logging.getLogger(__name__)

_GRAPH_DEVICES: tuple[str, ...] = ("cuda",)
_DECODE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 224, 256)
_MIXED_SIZES = (16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512)
"""For drafts, and for the short prefill of a warm prompt. A longer step hides its launches behind its own work."""

_CONTEXT_TOKENS = 5
_TOLERANCE = 0.05
"""Of the results' norm. A replay has the plain step's kernels, and one that reads stale inputs is off by about 1."""


@torch.inference_mode()
def rehearse(forward: KernelForward, cache: CacheManager, limits: StepLimits, vocab_size: int, longest: int) -> None:
    """Run made-up sequences of up to `longest` tokens, in a cache that holds nothing yet."""
    rehearsal = _Rehearsal(forward, cache, vocab_size, longest)
    rehearsal.prefill(1)
    forward.views = list(forward.planner.kernel_views)
    device = forward.planner.pages.device
    if device.type not in _GRAPH_DEVICES:
        return
    rehearsal.prefill(limits.tokens)  # For the kernels that only a long step uses.
    for dtype in (forward.planner.pages.geometry.dtype, torch.float32):  # Penalties widen the logits.
        logits = torch.zeros((1, vocab_size), dtype=dtype, device=device)
        draw(logits, logits.new_zeros(1, dtype=torch.int64), logits.new_zeros((1, 3), dtype=torch.float32))
    if len(forward.views) == len(forward.planner.paths):  # The portable path's launches depend on the contexts.
        rehearsal.capture_graphs(limits)


class _Rehearsal:
    def __init__(self, forward: KernelForward, cache: CacheManager, vocab_size: int, longest_tokens: int) -> None:
        self._forward = forward
        self._cache = cache
        self._vocab = range(vocab_size)
        self._longest_tokens = longest_tokens
        self._rng = random.Random(0)

    def prefill(self, tokens: int) -> None:
        self._run(self._draw(tokens), 0, None, None)

    def capture_graphs(self, limits: StepLimits) -> None:
        """If one fails, this warns and keeps none."""
        sizes = [Padding(tokens, is_decode=True) for tokens in _DECODE_SIZES if tokens <= limits.sequences]
        sizes += [Padding(tokens, is_decode=False) for tokens in _MIXED_SIZES if tokens <= limits.tokens]
        recorder = Recorder()
        try:
            # The largest first, so that the others fit into its memory.
            graphs = {size: self._capture(recorder, size) for size in sorted(sizes, reverse=True)}
        except Exception as error:
            logger.warning("CUDA graphs are not used (%s), so short steps are slower", one_line(error))
        else:
            self._forward.graphs = dict(reversed(graphs.items()))

    def _capture(self, recorder: Recorder, size: Padding) -> Replay:
        """It is captured on padding alone, so it passes the check only if it reads its inputs anew."""
        empty = self._forward.plan_padded([], [], size, None)
        self._forward.upload.send()
        graph = recorder.record(empty.run)
        new_tokens = 1 if size.is_decode else size.tokens - 1
        token_ids = self._draw(_CONTEXT_TOKENS + new_tokens)
        start = max(0, len(token_ids) - new_tokens)
        replayed = self._run(token_ids, start, size, graph)
        plain = self._run(token_ids, start, size, None)
        difference = ((replayed - plain).norm() / plain.norm()).item()
        if not difference <= _TOLERANCE:
            raise RuntimeError(f"the one for {size.tokens} tokens differs from the plain step by {difference:.2g}")
        return graph

    def _draw(self, tokens: int) -> list[int]:
        return self._rng.choices(self._vocab, k=min(tokens, self._longest_tokens))

    def _run(self, token_ids: list[int], start: int, size: Padding | None, graph: Replay | None) -> Tensor:
        """The hidden states from `start` on, which are computed in a step of their own."""
        tokens = len(token_ids)
        sequence = Sequence(token_ids, tokens, packed_encoding(), Sampling(max_tokens=0))
        self._cache.admit(sequence, 0, tokens, tokens)
        self._cache.grow(sequence, tokens)
        try:
            if start:
                self._step(Chunk(sequence, 0, start), None, None)
            return self._step(Chunk(sequence, start, tokens), size, graph)
        finally:
            self._cache.release(sequence)

    def _step(self, chunk: Chunk, size: Padding | None, graph: Replay | None) -> Tensor:
        planned = self._forward.plan_padded([chunk], chunk.sequence.token_ids[chunk.start : chunk.end], size, graph)
        self._forward.upload.send()
        return planned.run().last[: chunk.tokens].to(torch.float32, copy=True)
