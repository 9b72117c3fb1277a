"""Turns the speeds that workers report, or fail to, into those that they are priced at."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from warmroute_proto.jobs import Gauges, Speeds

_NOISE_RATIO = 1.4
"""Timings of equal workers differ by up to this much. That must not decide between them."""

_SAMPLE_PROMPT_TOKENS, _SAMPLE_STEPS = 4096, 32


class FleetSpeeds(NamedTuple):
    each: list[Speeds]
    typical: Speeds


def settle_speeds(gauges: Sequence[Gauges]) -> FleetSpeeds:
    """Workers of nearly one speed get the very same. One that has none yet gets the typical, so that it is tried."""
    timed = sorted((_sample_seconds(gauge.speeds), at, gauge.speeds) for at, gauge in enumerate(gauges) if gauge.speeds)
    if not timed:
        rates = [gauge.prefill_tokens_per_second for gauge in gauges if gauge.prefill_tokens_per_second]
        guess = Speeds.at_prefill_rate(statistics.fmean(rates)) if rates else Speeds()
        return FleetSpeeds([guess] * len(gauges), guess)
    settled: dict[int, Speeds] = {}
    while timed:
        alike = [entry for entry in timed if entry[0] <= timed[0][0] * _NOISE_RATIO]
        settled |= dict.fromkeys((at for _, at, _ in alike), alike[len(alike) // 2][2])
        del timed[: len(alike)]
    typical = list(settled.values())[(len(settled) - 1) // 2]
    return FleetSpeeds([settled.get(at, typical) for at in range(len(gauges))], typical)


def _sample_seconds(speeds: Speeds) -> float:
    decode_seconds = _SAMPLE_STEPS * speeds.decode_seconds(1, _SAMPLE_PROMPT_TOKENS)
    return speeds.prefill_seconds(0, _SAMPLE_PROMPT_TOKENS) + decode_seconds
