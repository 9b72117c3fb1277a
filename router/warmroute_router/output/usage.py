"""Adds up what prompts used.

A request's cached tokens are the sum over its prompts, each once whatever `n` is, and are left out if any is unknown.
"""

from collections import Counter

from warmroute_proto.replies import PromptUsage, Usage


def sum_usage(prompts: list[PromptUsage], completion_tokens: int) -> Usage:
    prompt_tokens = 0
    cached_tokens: int | None = 0
    for prompt in prompts:
        prompt_tokens += prompt.prompt_tokens
        if cached_tokens is not None:
            cached_tokens = None if prompt.cached_tokens is None else cached_tokens + prompt.cached_tokens
    return Usage(prompt_tokens, completion_tokens, prompt_tokens + completion_tokens, cached_tokens, prompts)


def add_to_totals(
    totals: Counter[str], prompt: PromptUsage, *, by_messages: bool = False, has_cached: bool = True
) -> None:
    """The prediction for a request placed `by_messages` is only an estimate, so it cannot be a misprediction.

    Without `has_cached`, the cached tokens are left for the caller to add.
    """
    totals["prompts"] += 1
    totals["prompt_tokens"] += prompt.prompt_tokens
    if has_cached:
        totals["cached_tokens"] += prompt.cached_tokens or 0
    totals["predicted_cached_tokens"] += prompt.predicted_cached_tokens
    if prompt.cached_tokens is None:
        totals["untold_prompt_tokens"] += prompt.prompt_tokens
    if by_messages:
        totals["placed_by_messages"] += 1
    elif prompt.cached_tokens is None:
        totals["unchecked_prompts"] += 1
    elif prompt.cached_tokens != prompt.predicted_cached_tokens:
        totals["mispredictions"] += 1
