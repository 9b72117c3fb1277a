"""Readies a GPU's worker at start, so that no request waits for a kernel to compile."""

import torch

from warmroute_index.hashing import packed_encoding
from warmroute_proto.link.jobs import Sampling
from warmroute_workers.cache.manager import CacheManager
from warmroute_workers.cache.scheduler import StepLimits
from warmroute_workers.cache.sequence import Chunk, Sequence
from warmroute_workers.engine.gpu.forward import KernelForward
from warmroute_workers.engine.gpu.kernels.sampling import draw


@torch.inference_mode()
def rehearse(forward: KernelForward, cache: CacheManager, limits: StepLimits, vocab_size: int, longest: int) -> None:
    """Run made-up sequences of up to `longest` tokens, in a cache that holds nothing yet."""
    _prefill(forward, cache, 1)
    forward.views = list(forward.planner.kernel_views)
    forward.has_only_kernels = len(forward.views) == len(forward.planner.paths)
    pages = forward.planner.pages
    if pages.device.type != "cuda":  # Triton's interpreter compiles nothing.
        return
    _prefill(forward, cache, min(limits.tokens, longest))
    for dtype in (pages.geometry.dtype, torch.float32):  # Penalties widen the logits.
        logits = torch.zeros((1, vocab_size), dtype=dtype, device=pages.device)
        draw(logits, logits.new_zeros(1, dtype=torch.int64), logits.new_zeros((1, 3), dtype=torch.float32))


def _prefill(forward: KernelForward, cache: CacheManager, tokens: int) -> None:
    sequence = Sequence([0] * tokens, tokens, packed_encoding(), Sampling(max_tokens=0))
    cache.admit(sequence, 0, tokens, tokens)
    cache.grow(sequence, tokens)
    planned = forward.plan([Chunk(sequence, 0, tokens)], sequence.token_ids)
    forward.upload.send()
    planned.run()
    cache.release(sequence)
