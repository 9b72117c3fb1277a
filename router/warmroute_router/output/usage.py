"""Counts what a request used.

A prompt's count of cached tokens is pending, unknown or a number. Only a worker's first report settles it, for
good. A request's total is the sum over its prompts, each once whatever `n` is, and is left out if any is unknown.
"""

from collections.abc import Iterable
from dataclasses import astuple, dataclass

from warmroute_proto.link.jobs import Count
from warmroute_proto.replies import PromptUsage, Totals, Usage


class PromptTally:
    def __init__(self, prompt_tokens: int) -> None:
        self.completion_tokens = 0
        self._prompt_tokens = prompt_tokens
        self._worker = ""
        self._predicted_tokens = 0
        self._settled: PromptUsage | None = None

    @property
    def usage(self) -> PromptUsage:
        return self._settled or self._usage_with(None)

    def begin_attempt(self, worker: str, predicted_tokens: int) -> None:
        """The worker and the prediction that usage shows are those of the attempt that settles the count."""
        if self._settled is None and self.completion_tokens:
            self.report(Count(None))  # A resumed attempt's hit says nothing about the prefill that was paid for.
        if self._settled is None:
            self._worker, self._predicted_tokens = worker, predicted_tokens

    def report(self, count: Count) -> bool:
        """Returns whether this report settled the count."""
        if self._settled is not None:
            return False
        self._settled = self._usage_with(count.cached_tokens)
        return True

    def _usage_with(self, cached_tokens: int | None) -> PromptUsage:
        return PromptUsage(self._prompt_tokens, cached_tokens, self._predicted_tokens, self._worker)


def sum_usage(tallies: Iterable[PromptTally]) -> Usage:
    prompts, prompt_tokens, completion_tokens = [], 0, 0
    cached_tokens: int | None = 0
    for tally in tallies:
        prompts.append(prompt := tally.usage)
        prompt_tokens += prompt.prompt_tokens
        completion_tokens += tally.completion_tokens
        if cached_tokens is not None:
            cached_tokens = None if prompt.cached_tokens is None else cached_tokens + prompt.cached_tokens
    return Usage(prompt_tokens, completion_tokens, prompt_tokens + completion_tokens, cached_tokens, prompts)


@dataclass
class RunningTotals:
    """The fields of `Totals`, as they grow."""

    prompts: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    predicted_cached_tokens: int = 0
    mispredictions: int = 0
    placed_by_messages: int = 0

    def add(self, prompt: PromptUsage, *, by_messages: bool = False) -> None:
        """The prediction for a request placed `by_messages` is only an estimate, so it cannot be a misprediction."""
        self.prompts += 1
        self.prompt_tokens += prompt.prompt_tokens
        self.cached_tokens += prompt.cached_tokens or 0
        self.predicted_cached_tokens += prompt.predicted_cached_tokens
        self.mispredictions += not by_messages and prompt.cached_tokens not in (None, prompt.predicted_cached_tokens)
        self.placed_by_messages += by_messages


def sum_totals(parts: Iterable[RunningTotals]) -> Totals:
    return Totals(*map(sum, zip(*map(astuple, parts), strict=True)))
