"""What ended requests add up to, by model, tenant and reason for a miss. Processes pool these counts by adding them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, Metric

from warmroute_proto.replies import TenantTotals
from warmroute_router.observing.figures import EVERYONE, Key
from warmroute_router.observing.misses import ADVICE, MissReason
from warmroute_router.observing.records import Outcome
from warmroute_router.observing.trace import Trace

_ENDED = "ended"
"""Starts every key here. The name of the total follows, then a model's name or a reason, and then a tenant's name."""

_USAGE = {
    "requests": "Requests that have ended",
    "limited_requests": "Requests that a tenant's limit refused",
    "prompt_tokens": "Prompt tokens of ended requests",
    "cached_tokens": "Cached tokens of ended requests",
    "completion_tokens": "Output tokens of ended requests",
}
_MISSES = {
    "missed_prompts": "Prompts that missed the cache.",
    "lost_prefill_seconds": "Prefill of tokens that their tenant had sent before.",
}


@dataclass(frozen=True)
class MissTotals:
    reason: MissReason
    prompts: int
    lost_prefill_seconds: float
    advice: str


def count_request(counts: Counter[Key], trace: Trace, tenant_name: str) -> None:
    model = trace.served_as
    usage = trace.usage
    counts[_ENDED, "requests", model, tenant_name] += 1
    if trace.outcome is Outcome.LIMITED:
        counts[_ENDED, "limited_requests", model, tenant_name] += 1
    counts[_ENDED, "prompt_tokens", model, tenant_name] += usage.prompt_tokens
    counts[_ENDED, "cached_tokens", model, tenant_name] += usage.cached_tokens or 0
    counts[_ENDED, "completion_tokens", model, tenant_name] += usage.completion_tokens
    counts[_ENDED, "saved_seconds", model, tenant_name] += trace.saved_seconds  # type: ignore[assignment]
    for miss in filter(None, trace.misses):
        counts[_ENDED, "missed_prompts", miss.reason, tenant_name] += 1
        counts[_ENDED, "lost_prefill_seconds", miss.reason, tenant_name] += miss.lost_seconds  # type: ignore[assignment]


class EndedTotals:
    """Reads one process's counts, or those of all. A tenant's name may be EVERYONE."""

    def __init__(self, counts: Counter[Key]) -> None:
        self._rows: defaultdict[str, list[tuple[str, str, int]]] = defaultdict(list)
        for key, count in counts.items():
            if key[0] == _ENDED:
                _, total, subject, tenant_name = key
                self._rows[total].append((subject, tenant_name, count))

    def saved_seconds(self, tenant_name: str) -> float:
        return float(self._by_subject("saved_seconds", tenant_name).total())

    def of_tenants(self) -> list[TenantTotals]:
        totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for total in _USAGE:
            for _, tenant_name, count in self._rows[total]:
                totals[tenant_name][total] += count
        return [TenantTotals(name, **totals[name]) for name in sorted(totals)]

    def of_misses(self, tenant_name: str) -> list[MissTotals]:
        """The costliest first."""
        prompts = self._by_subject("missed_prompts", tenant_name)
        seconds = self._by_subject("lost_prefill_seconds", tenant_name)
        misses = [
            MissTotals(each, prompts[each], float(seconds[each]), ADVICE[each]) for each in map(MissReason, prompts)
        ]
        return sorted(misses, key=lambda miss: (-miss.lost_prefill_seconds, -miss.prompts))

    def collect(self, models: Iterable[str], *, names_tenants: bool) -> Iterator[Metric]:
        """Each of `models` has its series before its first request, or `rate` would miss that."""
        zeros = dict.fromkeys(models, 0)
        for total, description in _USAGE.items():
            family = CounterMetricFamily(f"warmroute_model_{total}", f"{description}, by model.", labels=["model"])
            for model, count in (zeros | self._by_subject(total, EVERYONE)).items():
                if model:
                    family.add_metric([model], count)
            yield family
            if names_tenants:
                yield self._by_tenant(total, description)
        for total, description in _MISSES.items():
            family = CounterMetricFamily(f"warmroute_{total}", description, labels=["reason"])
            counts = self._by_subject(total, EVERYONE)
            for reason in MissReason:
                family.add_metric([reason.value], counts[reason])
            yield family

    def _by_tenant(self, total: str, description: str) -> Metric:
        labels = ["tenant", "model"]
        family = CounterMetricFamily(f"warmroute_tenant_{total}", f"{description}, by tenant.", labels=labels)
        counts = {(tenant_name, model): 0 for model, tenant_name, _ in self._rows["requests"]}
        counts |= {(tenant_name, model): count for model, tenant_name, count in self._rows[total]}
        for series, count in counts.items():
            family.add_metric(series, count)
        return family

    def _by_subject(self, total: str, tenant_name: str) -> Counter[str]:
        counts = Counter[str]()
        for subject, owner, count in self._rows[total]:
            if tenant_name in (owner, EVERYONE):
                counts[subject] += count
        return counts
