"""Learns an engine's speeds from the times of its steps, so that routers can price unequal workers."""

from collections.abc import Iterable
from typing import NamedTuple

from warmroute_proto.link.jobs import SPEED_FADE_SECONDS, Speeds
from warmroute_workers.cache.sequence import Chunk

TIMED_PREFILL_TOKENS = 64
"""The time of a shorter prefill is lost in that of its step."""

_EVIDENCE_SECONDS = 1.0
"""The first steps are too noisy to compare workers by."""

_MEMORY_SECONDS = 20.0
"""How much later work it takes to forget a timing."""

_FREEZE_RATIO = 4
"""A lone step that takes this many times as long as expected, and over a second, says nothing of the next."""

_RATE_DECAY = 0.8
_PULL = 1e-4
_USUAL = Speeds()


class StepWork(NamedTuple):
    """The counts that `Speeds` gives times for."""

    steps: int
    prefill_tokens: int
    prefill_pairs: float
    context_tokens: int

    def seconds(self, speeds: Speeds) -> float:
        return (
            self.steps * speeds.step_seconds
            + self.prefill_tokens * speeds.prefill_token_seconds
            + self.prefill_pairs * speeds.prefill_pair_seconds
            + self.context_tokens * speeds.decode_context_seconds
        )


def count_work(chunks: Iterable[Chunk]) -> StepWork:
    prefill_tokens, prefill_pairs, context_tokens = 0, 0.0, 0
    for chunk in chunks:
        tokens = chunk.end - chunk.start
        if tokens == 1 and chunk.start >= chunk.sequence.prompt_tokens:
            context_tokens += chunk.end
        else:
            prefill_tokens += tokens
            prefill_pairs += tokens * (chunk.start + chunk.end - 1) / 2
    return StepWork(1, prefill_tokens, prefill_pairs, context_tokens)


class _Fit:
    """Least squares for `seconds = a * x + b * y`, where x and y are two parts of the usual time.

    A slight pull towards a = b settles what the timings leave open, such as the cost of contexts when all are short.
    """

    def __init__(self) -> None:
        self.timed_seconds = 0.0
        self._sums = [0.0] * 5

    def add(self, x: float, y: float, seconds: float) -> None:
        self.timed_seconds += seconds
        kept = _MEMORY_SECONDS / (_MEMORY_SECONDS + seconds)
        terms = x * x, x * y, y * y, x * seconds, y * seconds
        # Longer work is noisier. With this weight, a timing counts in proportion to its length.
        self._sums = [kept * total + term / (x + y) for total, term in zip(self._sums, terms, strict=True)]

    def solve(self) -> tuple[float, float]:
        xx, xy, yy, xs, ys = self._sums
        pull = _PULL * (xx + yy)
        determinant = (xx + pull) * (yy + pull) - (xy - pull) ** 2
        a = (xs * (yy + pull) - ys * (xy - pull)) / determinant
        b = (ys * (xx + pull) - xs * (xy - pull)) / determinant
        if a > 0 and b >= 0:
            return a, b
        both = (xs + ys) / (xx + 2 * xy + yy)
        return both, both


class SpeedMeter:
    def __init__(self) -> None:
        self._decode, self._prefill = _Fit(), _Fit()
        self._rated_tokens = self._rated_seconds = 0.0
        self._was_frozen = False

    @property
    def prefill_tokens_per_second(self) -> float:
        """A rough figure that exists from the first step on."""
        return self._rated_tokens / self._rated_seconds if self._rated_seconds else 0.0

    @property
    def speeds(self) -> Speeds | None:
        if self._prefill.timed_seconds < _EVIDENCE_SECONDS:
            return None
        token, pair = self._prefill.solve()
        step, context = self._decode.solve() if self._decode.timed_seconds else (token, token)
        return Speeds(
            step * _USUAL.step_seconds,
            token * _USUAL.prefill_token_seconds,
            pair * _USUAL.prefill_pair_seconds,
            context * _USUAL.decode_context_seconds,
        )

    def record_rate(self, prefill_tokens: int, seconds: float) -> None:
        """For the rough figure alone."""
        self._rated_tokens = self._rated_tokens * _RATE_DECAY + prefill_tokens
        self._rated_seconds = self._rated_seconds * _RATE_DECAY + seconds

    def record(self, work: StepWork, seconds: float) -> None:
        if self._is_lone_freeze(work, seconds):
            return
        is_long = work.prefill_tokens >= TIMED_PREFILL_TOKENS
        if is_long or not self._rated_seconds:
            self.record_rate(work.prefill_tokens, seconds)
        fixed, reading = work.steps * _USUAL.step_seconds, work.context_tokens * _USUAL.decode_context_seconds
        if not work.prefill_tokens:
            self._decode.add(fixed, reading, seconds)
        elif is_long:
            step, context = self._decode.solve() if self._decode.timed_seconds else (0.0, 0.0)
            if (prefill_seconds := seconds - step * fixed - context * reading) > 0:
                linear = work.prefill_tokens * _USUAL.prefill_token_seconds
                self._prefill.add(linear, work.prefill_pairs * _USUAL.prefill_pair_seconds, prefill_seconds)

    def note_pause(self, seconds: float) -> None:
        """What made the engine slow before a long pause may be over."""
        if seconds > SPEED_FADE_SECONDS:
            self._decode = _Fit()
            self._prefill = _Fit()

    def _is_lone_freeze(self, work: StepWork, seconds: float) -> bool:
        rate = self.prefill_tokens_per_second
        is_frozen = False
        if rate and seconds > _EVIDENCE_SECONDS:
            is_frozen = seconds > _FREEZE_RATIO * work.seconds(self.speeds or Speeds.at_prefill_rate(rate))
        is_lone = is_frozen and not self._was_frozen
        self._was_frozen = is_frozen
        return is_lone
