"""The one rule for whether a prompt and its output fit a worker. Routers and workers both ask here."""

from enum import IntEnum


class Fit(IntEnum):
    """How much of the output that a job asks for has room. More is better."""

    NONE = 0
    """The job cannot run."""
    SHORT = 1
    """It runs, but the KV cache may end its output early."""
    TO_CONTEXT = 2
    """It may run until the context is full. A job that asks for that much has set no real limit."""
    WHOLE = 3


def fit_of(
    prompt_tokens: int, max_tokens: int, context_tokens: int, cache_tokens: int, delivered_tokens: int = 0
) -> Fit:
    """`delivered_tokens` came from an earlier attempt, and count towards `max_tokens`."""
    least_tokens = prompt_tokens + delivered_tokens + min(max_tokens, 1)
    if least_tokens > context_tokens or least_tokens > cache_tokens:
        return Fit.NONE
    wanted_tokens = prompt_tokens + max_tokens
    if min(wanted_tokens, context_tokens) > cache_tokens:
        return Fit.SHORT
    return Fit.WHOLE if wanted_tokens < context_tokens else Fit.TO_CONTEXT
