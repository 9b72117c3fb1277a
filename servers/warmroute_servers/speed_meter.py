"""Learns how fast one rank of a server is, from what its totals gain between readings.

A timing is divided by what `Speeds()` expects of the same work, so servers with unlike traffic can be compared. Other
work only ever lengthens a timing, so a low one of the last few stands.
"""

import math
from collections import deque

from warmroute_proto.link.jobs import SPEED_FADE_SECONDS, Speeds, TierGauges
from warmroute_servers.backend import Reading, Totals

_USUAL = Speeds()
_KEPT_TIMINGS = 12
_LEAST_TIMINGS = 3
_TIMED_PROMPT_TOKENS = 512
"""A shorter prefill takes mostly the time of any step."""
_RATED_TOKENS = 1024
"""Before so many, the time is mostly that of warming up."""
_RATE_DECAY = 0.9


class _Timings:
    def __init__(self) -> None:
        self._ratios: deque[float] = deque(maxlen=_KEPT_TIMINGS)
        self._last_at = -math.inf

    def add(self, ratio: float, now: float) -> None:
        self.fade(now)
        self._ratios.append(ratio)
        self._last_at = now

    def fade(self, now: float) -> None:
        if now - self._last_at > SPEED_FADE_SECONDS:
            self._ratios.clear()

    @property
    def slowness(self) -> float:
        count = len(self._ratios)
        return sorted(self._ratios)[count // 4] if count >= _LEAST_TIMINGS else 0.0


class _Loads:
    """A server times a load as it ends, but counts its tokens only later. So seconds wait for their tokens."""

    def __init__(self) -> None:
        self._tokens = dict.fromkeys(("host", "disk", "peer"), 0.0)
        self._seconds = dict.fromkeys(self._tokens, 0.0)
        self._load_seconds = 0.0
        self._disk_seconds = 0.0

    @property
    def gauges(self) -> tuple[TierGauges, ...]:
        """Of the sources that have been used."""
        used = {source: round(tokens) for source, tokens in self._tokens.items() if tokens}
        return tuple(TierGauges(source, None, tokens, self._seconds[source]) for source, tokens in used.items())

    def take(self, gained: Totals) -> None:
        """A pull's own time is not told, so its last leg is left out too."""
        self._load_seconds += gained.load_seconds
        self._disk_seconds += gained.disk_seconds
        self._tokens["host"] += gained.host_tokens
        self._tokens["disk"] += gained.disk_tokens
        self._tokens["peer"] += gained.peer_tokens
        if tokens := gained.host_tokens + gained.disk_tokens + gained.peer_tokens:
            self._seconds["host"] += self._load_seconds * gained.host_tokens / tokens
            self._seconds["disk"] += self._load_seconds * gained.disk_tokens / tokens
            self._load_seconds = 0.0
        if gained.disk_tokens:
            self._seconds["disk"] += self._disk_seconds
            self._disk_seconds = 0.0


class SpeedMeter:
    def __init__(self) -> None:
        self.loads = _Loads()
        self.prefill = _Timings()
        self.decode = _Timings()
        self._last: Reading | None = None
        self._rated_tokens = 0.0
        self._rated_seconds = 0.0

    @property
    def prefill_tokens_per_second(self) -> float:
        """A rough figure, of prompts of any length. 0 until there have been enough."""
        is_timed = self._last and self._last.totals.computed_tokens >= _RATED_TOKENS and self._rated_seconds
        return self._rated_tokens / self._rated_seconds if is_timed else 0.0

    def forget(self) -> None:
        self.prefill = _Timings()
        self.decode = _Timings()

    def take(self, reading: Reading, cache_tokens: int, prefill_tokens: int, now: float) -> None:
        """`prefill_tokens` are those that the server may have been computing since the last reading."""
        last = self._last
        self._last = reading
        gained = reading.totals.since(last.totals) if last else None
        if last is None or gained is None:  # The server is new, or has restarted.
            self._rated_tokens = reading.totals.computed_tokens
            self._rated_seconds = reading.totals.prefill_seconds
            return
        self.loads.take(gained)
        self.prefill.fade(now)
        self.decode.fade(now)
        if gained.prefill_seconds:
            self._rated_tokens = self._rated_tokens * _RATE_DECAY + gained.computed_tokens
            self._rated_seconds = self._rated_seconds * _RATE_DECAY + gained.prefill_seconds
        sequences = max(1, (last.running + reading.running) // 2)
        context_tokens = round((last.pinned_share + reading.pinned_share) / 2 * cache_tokens)
        step_seconds = _USUAL.decode_seconds(sequences, context_tokens)
        self._time_prefills(gained, step_seconds, now)
        decode_seconds = gained.token_gaps / sequences * step_seconds
        if gained.token_gap_seconds and 2 * prefill_tokens * _USUAL.prefill_token_seconds < decode_seconds:
            self.decode.add(gained.token_gap_seconds / gained.token_gaps / step_seconds, now)

    def _time_prefills(self, gained: Totals, step_seconds: float, now: float) -> None:
        prompts = gained.prompts
        if prompts and gained.prefill_seconds and gained.computed_tokens >= prompts * _TIMED_PROMPT_TOKENS:
            end = max(gained.prompt_tokens, gained.computed_tokens) / prompts
            usual_seconds = step_seconds + _USUAL.prefill_seconds(end - gained.computed_tokens / prompts, end)
            self.prefill.add(gained.prefill_seconds / prompts / usual_seconds, now)
