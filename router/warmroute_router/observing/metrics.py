"""The metrics that requests move. They are plain numbers until a scrape, since some change with every token.

Every label's values are a fixed set.
"""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric

from warmroute_router.observing.records import REFUSALS, Outcome


class Timings:
    """A histogram of seconds, with three buckets for each power of ten."""

    def __init__(self, powers: range) -> None:
        self._bounds = [float(f"{step}e{power}") for power in powers for step in (1, 2.5, 5)]
        self._counts = [0] * (len(self._bounds) + 1)
        self._total_seconds = 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect_left(self._bounds, seconds)] += 1
        self._total_seconds += seconds

    def to_family(self, name: str, description: str) -> Metric:
        buckets = list(zip([*map(str, self._bounds), "+Inf"], accumulate(self._counts), strict=True))
        return HistogramMetricFamily(f"warmroute_{name}", description, buckets, self._total_seconds)


class Metrics:
    def __init__(self) -> None:
        self.first_token = Timings(range(-3, 3))
        self.between_tokens = Timings(range(-3, 2))
        self.lookups = Timings(range(-4, 0))
        self.failed_lookups = self.failovers = self.unwritten_records = self.completion_tokens = 0
        self.ejections = dict.fromkeys(("failing", "hung", "asleep", "slow"), 0)
        self.saved_seconds = 0.0
        # A series that first appeared with a count would hide that count from `rate`.
        self.requests = dict.fromkeys(Outcome, 0)
        self.refusals = dict.fromkeys(REFUSALS, 0)

    def collect(self) -> Iterator[Metric]:
        yield self.first_token.to_family("time_to_first_token_seconds", "From a request's arrival to its first output.")
        yield self.between_tokens.to_family("time_between_tokens_seconds", "Between two pieces of a prompt's output.")
        yield self.lookups.to_family("index_lookup_seconds", "One request's lookup in the index.")
        for name, description, value in (
            ("index_lookup_failures", "Requests that were placed without the index.", self.failed_lookups),
            ("failovers", "Prompts that left a lost, failing or draining worker.", self.failovers),
            ("usage_log_failures", "Records that the usage log could not take.", self.unwritten_records),
            ("completion_tokens", "Tokens generated for requests that have ended.", self.completion_tokens),
            ("saved_prefill_seconds", "Cached tokens, at their worker's prefill speed.", self.saved_seconds),
        ):
            yield CounterMetricFamily(f"warmroute_{name}", description, value)
        for name, description, label, counts in (
            ("requests", "Requests that have ended.", "outcome", self.requests),
            ("refusals", "Requests that failed before any worker started on them.", "reason", self.refusals),
        ):
            family = CounterMetricFamily(f"warmroute_{name}", description, labels=[label])
            for outcome, count in counts.items():
                family.add_metric([outcome.value], count)
            yield family
        ejections = CounterMetricFamily("warmroute_ejections", "Workers taken out of use.", labels=["reason"])
        for reason, count in self.ejections.items():
            ejections.add_metric([reason], count)
        yield ejections
