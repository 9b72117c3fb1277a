"""The timings that vLLM adds up for /metrics. As there, a prompt's own count only once its request has ended."""

from collections.abc import Container
from dataclasses import dataclass

from warmroute_workers.cache.sequence import Chunk, Sequence

_PROMPTS = "request_prefill_time_seconds_count"
_PREFILL_SECONDS = "request_prefill_time_seconds_sum"
_PROMPT_TOKENS = "request_prompt_tokens_sum"
_COMPUTED_TOKENS = "request_prefill_kv_computed_tokens_sum"
_GAPS = "inter_token_latency_seconds_count"
_GAP_SECONDS = "inter_token_latency_seconds_sum"


@dataclass
class _Timing:
    computed_tokens: int
    began_at: float
    prefill_seconds: float = 0.0
    last_token_at: float | None = None


class Tally:
    def __init__(self) -> None:
        names = _PROMPTS, _PREFILL_SECONDS, _PROMPT_TOKENS, _COMPUTED_TOKENS, _GAPS, _GAP_SECONDS
        self.totals = dict.fromkeys(names, 0.0)
        self.running = 0
        self._timings: dict[Sequence, _Timing] = {}

    def note_step(self, chunks: list[Chunk], began_at: float, ended_at: float) -> None:
        for chunk in chunks:
            sequence = chunk.sequence
            if sequence not in self._timings:
                self._timings[sequence] = _Timing(max(0, sequence.prompt_tokens - chunk.start), began_at)
            if chunk.draws_token:
                self._note_token(self._timings[sequence], ended_at)

    def keep_only(self, running: Container[Sequence]) -> None:
        for sequence in [sequence for sequence in self._timings if sequence not in running]:
            timing = self._timings.pop(sequence)
            if timing.last_token_at is not None:
                self.totals[_PROMPTS] += 1
                self.totals[_PREFILL_SECONDS] += timing.prefill_seconds
                self.totals[_PROMPT_TOKENS] += sequence.prompt_tokens
                self.totals[_COMPUTED_TOKENS] += timing.computed_tokens
        self.running = len(self._timings)

    def _note_token(self, timing: _Timing, now: float) -> None:
        if timing.last_token_at is None:
            timing.prefill_seconds = now - timing.began_at
        else:
            self.totals[_GAPS] += 1
            self.totals[_GAP_SECONDS] += now - timing.last_token_at
        timing.last_token_at = now
