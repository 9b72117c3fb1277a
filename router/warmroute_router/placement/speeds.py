"""Turns what the workers have timed of themselves into the speeds at which they are priced."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from warmroute_proto.link.jobs import SPEED_FADE_SECONDS, Gauges, Speeds

_NOISE_RATIO = 1.4
"""Timings of equal workers differ by up to this much. That must not decide between them."""
_NOISE_SECONDS = 0.05
"""Of the sample request. Where steps are very short, their timings are mostly noise."""

_SAMPLE_PROMPT_TOKENS = 4096
_SAMPLE_STEPS = 32


class FleetSpeeds(NamedTuple):
    each: list[Speeds]
    typical: Speeds

    def times_slower(self, speeds: Speeds) -> float:
        """Than the typical worker, at prefill and at decoding alike."""
        pairs = zip(_sample_seconds(speeds), _sample_seconds(self.typical), strict=True)
        return min(own / typical if typical else 1.0 for own, typical in pairs)


class TimingAge:
    """An engine times itself only while it works, so one that is shunned could never mend its figures."""

    def __init__(self) -> None:
        self._speeds: Speeds | None = None
        self._changed_at = -math.inf

    def is_old(self, speeds: Speeds | None, now: float) -> bool:
        if speeds != self._speeds:
            self._speeds = speeds
            self._changed_at = now
        return speeds is not None and now - self._changed_at > SPEED_FADE_SECONDS


def settle_speeds(gauges: Sequence[Gauges], are_old: Sequence[bool]) -> FleetSpeeds:
    """Workers of nearly one speed get the very same. One without a recent timing gets the typical, so it is tried."""
    own = _own_speeds(gauges)
    if any(speeds and not is_old for speeds, is_old in zip(own, are_old, strict=True)):
        own = [None if is_old else speeds for speeds, is_old in zip(own, are_old, strict=True)]
    timed = sorted((sum(_sample_seconds(speeds)), at, speeds) for at, speeds in enumerate(own) if speeds)
    if not timed:
        rates = [gauge.prefill_tokens_per_second for gauge in gauges if gauge.prefill_tokens_per_second]
        guess = Speeds.at_prefill_rate(statistics.fmean(rates)) if rates else Speeds()
        return FleetSpeeds([guess] * len(gauges), guess)
    settled: dict[int, Speeds] = {}
    while timed:
        least_seconds = timed[0][0]
        most_seconds = max(least_seconds * _NOISE_RATIO, least_seconds + _NOISE_SECONDS)
        alike = [entry for entry in timed if entry[0] <= most_seconds]
        settled |= dict.fromkeys((at for _, at, _ in alike), alike[len(alike) // 2][2])
        del timed[: len(alike)]
    typical = list(settled.values())[(len(settled) - 1) // 2]
    return FleetSpeeds([settled.get(at, typical) for at in range(len(gauges))], typical)


def _own_speeds(gauges: Sequence[Gauges]) -> list[Speeds | None]:
    """A server that has timed only its prefills, or only its steps, gets the other in the fleet's proportion."""
    prefills = [gauge.prefill_slowness for gauge in gauges if gauge.prefill_slowness]
    decodes = [gauge.decode_slowness for gauge in gauges if gauge.decode_slowness]
    pairs = [each.prefill_slowness / each.decode_slowness for each in gauges if each.decode_slowness]
    ratio = 1.0
    if any(pairs):
        ratio = statistics.median(filter(None, pairs))
    elif prefills and decodes:
        ratio = statistics.median(prefills) / statistics.median(decodes)
    own = []
    for gauge in gauges:
        prefill = gauge.prefill_slowness or gauge.decode_slowness * ratio
        decode = gauge.decode_slowness or gauge.prefill_slowness / ratio
        own.append(Speeds.at_slowness(prefill, decode) if prefill else gauge.speeds)
    return own


def _sample_seconds(speeds: Speeds) -> tuple[float, float]:
    decode_seconds = _SAMPLE_STEPS * speeds.decode_seconds(1, _SAMPLE_PROMPT_TOKENS)
    return speeds.prefill_seconds(0, _SAMPLE_PROMPT_TOKENS), decode_seconds
