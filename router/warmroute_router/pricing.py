"""What a prompt would cost on a worker, in seconds.

Each term is first counted in prefill tokens, which makes the weights ratios that hold on any hardware.
"""

from dataclasses import dataclass

from warmroute_proto.jobs import Load
from warmroute_proto.replies import Price

_PREFILL_SURCHARGE = 7
"""Waiting in a queue delays one prompt. A prefill also delays all that runs beside it or queues behind it, and
takes cache from others, so it is charged this many times more on top of its own time."""

_CONTEXT_TOKENS_PER_PREFILL_TOKEN = 512
"""Reading this much context in a decode step takes about as long as one token of prefill. The ratio is near
this both for a 135M model on a CPU core and in the time model of an 8B model on a GPU."""

_MAX_EXPECTED_STEPS = 128
"""`max_tokens` is only a bound. Expect half of it, and no more than this."""

_EVICTION_WEIGHT = 2
"""An evicted token costs a repeated prefill if it is wanted again; expect that of one in four."""


@dataclass(frozen=True)
class Work:
    """What a prompt would need from one worker."""

    uncached_tokens: int
    max_tokens: int
    copied_tokens: int
    """The part of `uncached_tokens` that another worker holds."""
    readers: int
    """How many prompts in flight read that part."""
    seeded_tokens: int = 0
    """The part of `uncached_tokens` that later prompts will hit only if this one runs here. It has no surcharge."""


def price(work: Work, load: Load, room_tokens: int, tokens_per_second: float) -> Price:
    """`room_tokens` is the part of the worker's cache that holds nothing."""
    # A copy of a prefix that many prompts are reading will serve as many again, and they share its surcharge.
    surcharged_tokens = work.uncached_tokens - work.copied_tokens * (1 - 1 / max(1, work.readers)) - work.seeded_tokens
    step_tokens = load.sequences + load.context_tokens / _CONTEXT_TOKENS_PER_PREFILL_TOKEN
    evicted_tokens = min(work.uncached_tokens, max(0, load.prefill_tokens + work.uncached_tokens - room_tokens))
    queue, prefill, decode, eviction = (
        tokens / tokens_per_second
        for tokens in (
            load.prefill_tokens,
            work.uncached_tokens + _PREFILL_SURCHARGE * surcharged_tokens,
            min(work.max_tokens / 2, _MAX_EXPECTED_STEPS) * step_tokens,
            _EVICTION_WEIGHT * evicted_tokens,
        )
    )
    return Price(queue + prefill + decode + eviction, queue, prefill, decode, eviction)
