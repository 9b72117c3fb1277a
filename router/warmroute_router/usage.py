"""Counts what a request used.

A prompt's count of cached tokens is pending, unknown or a number. Only a worker's first report settles it, for
good. A request's total is the sum over its prompts, each once whatever `n` is, and is left out if any is unknown.
"""

from collections.abc import Iterable

from warmroute_proto.jobs import Count
from warmroute_proto.replies import PromptUsage, Totals, Usage


class PromptTally:
    def __init__(self, prompt_tokens: int) -> None:
        self.completion_tokens = 0
        self._prompt_tokens = prompt_tokens
        self._worker = ""
        self._predicted_tokens = 0
        self._count: Count | None = None

    @property
    def usage(self) -> PromptUsage:
        cached_tokens = self._count.cached_tokens if self._count else None
        return PromptUsage(self._prompt_tokens, cached_tokens, self._predicted_tokens, self._worker)

    def begin_attempt(self, worker: str, predicted_tokens: int) -> None:
        """The worker and the prediction that usage shows are those of the attempt that settles the count."""
        if self._count is None and self.completion_tokens:
            self._count = Count(None)  # A resumed attempt's hit says nothing about the prefill that was paid for.
        if self._count is None:
            self._worker, self._predicted_tokens = worker, predicted_tokens

    def report(self, count: Count) -> bool:
        """Returns whether this report settled the count."""
        if self._count is not None:
            return False
        self._count = count
        return True


def sum_usage(tallies: Iterable[PromptTally]) -> Usage:
    tallies = list(tallies)
    prompts = [tally.usage for tally in tallies]
    known = [prompt.cached_tokens for prompt in prompts if prompt.cached_tokens is not None]
    prompt_tokens = sum(prompt.prompt_tokens for prompt in prompts)
    completion_tokens = sum(tally.completion_tokens for tally in tallies)
    return Usage(
        prompt_tokens=prompt_tokens,
        completion_tokens=completion_tokens,
        total_tokens=prompt_tokens + completion_tokens,
        cached_tokens=sum(known) if len(known) == len(prompts) else None,
        prompts=prompts,
    )


def add_to_totals(totals: Totals, prompt: PromptUsage, *, by_messages: bool = False) -> Totals:
    """The prediction for a request placed `by_messages` is only an estimate, so it cannot be a misprediction."""
    is_wrong = not by_messages and prompt.cached_tokens not in (None, prompt.predicted_cached_tokens)
    return Totals(
        prompts=totals.prompts + 1,
        prompt_tokens=totals.prompt_tokens + prompt.prompt_tokens,
        cached_tokens=totals.cached_tokens + (prompt.cached_tokens or 0),
        predicted_cached_tokens=totals.predicted_cached_tokens + prompt.predicted_cached_tokens,
        mispredictions=totals.mispredictions + is_wrong,
        placed_by_messages=totals.placed_by_messages + by_messages,
    )
