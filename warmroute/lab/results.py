"""What `simulate` and `bench` measure."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Outcome(NamedTuple):
    """Of one request."""

    first_token_seconds: float
    later_tokens_seconds: float
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None


@dataclass(frozen=True)
class Result:
    policy: str
    requests: int
    ttft_mean_seconds: float
    ttft_p50_seconds: float
    ttft_p99_seconds: float
    tpot_mean_seconds: float | None
    """The mean of each request's time per output token after its first. None if none had a second."""
    hit_rate: float | None
    """Cached tokens over prompt tokens. None if any count is unknown."""
    ttft_max_seconds: float = 0.0
    turns_per_second: float | None = None
    """Only where a fixed number of conversations is kept going."""


def summarize(policy: str, outcomes: Sequence[Outcome]) -> Result:
    waits = sorted(outcome.first_token_seconds for outcome in outcomes)
    paces = [o.later_tokens_seconds / (o.output_tokens - 1) for o in outcomes if o.output_tokens > 1]
    counts = [outcome.cached_tokens for outcome in outcomes if outcome.cached_tokens is not None]
    return Result(
        policy,
        requests=len(outcomes),
        ttft_mean_seconds=statistics.fmean(waits),
        ttft_p50_seconds=statistics.median(waits),
        ttft_p99_seconds=waits[math.ceil(0.99 * len(waits)) - 1],
        ttft_max_seconds=waits[-1],
        tpot_mean_seconds=statistics.fmean(paces) if paces else None,
        hit_rate=sum(counts) / sum(o.prompt_tokens for o in outcomes) if len(counts) == len(outcomes) else None,
    )
