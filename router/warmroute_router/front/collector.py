"""The metrics that are read off the router's state when it is scraped. A worker's series go when it does."""

import collections
from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from warmroute_proto.replies import Status
from warmroute_router.models.status import describe_tiers
from warmroute_router.placement.worker_state import WorkerState
from warmroute_router.router import Router

_TOTALS = {
    "prompts": "Prompts that a worker admitted.",
    "prompt_tokens": "Tokens in those prompts.",
    "cached_tokens": "Prompt tokens that workers did not have to compute.",
    "predicted_cached_tokens": "Prompt tokens that the router expected to be cached.",
    "mispredictions": "Prompts whose count of cached tokens differed from the prediction.",
    "placed_by_messages": "Forwarded requests that were placed by their messages, for want of the server's token ids.",
}

_BACKLOG = "The prefill that this router's prompts still need, in one worker's seconds. Add it up over routers."

_OF_WORKERS: dict[str, tuple[str, Callable[[WorkerState], float]]] = {
    "serving": ("0 while it is ailing or asleep.", lambda w: not w.health.is_ailing),
    "in_flight_sequences": ("Sequences from all routers.", lambda w: w.load.sequences),
    "waiting_prompts": ("This router's prompts that are there and have no output yet.", lambda w: len(w.prefills)),
    "queued_prefill_tokens": ("Prompt tokens that have yet to be computed.", lambda w: w.load.prefill_tokens),
    "kv_cache_tokens": ("The size of the KV cache.", lambda w: w.member.cache_tokens),
    "kv_used_tokens": ("The part that holds something.", lambda w: w.report.gauges.used_tokens),
    "kv_pinned_tokens": ("The part that running sequences use.", lambda w: w.report.gauges.pinned_tokens),
    "evicted_blocks_total": ("Blocks that have left the cache.", lambda w: w.report.evicted_blocks),
    "preemptions_total": ("Sequences that had to give up their blocks.", lambda w: w.report.gauges.preemptions),
    "index_lag_seconds": ("The age of the oldest change that the index lacks.", lambda w: w.report.index_lag_seconds),
    "republishes_total": ("Times that the index had lost the worker's entries.", lambda w: w.report.republishes),
    "drafted_tokens_total": ("Draft tokens that were verified.", lambda w: sum(w.report.gauges.drafted_tokens)),
    "accepted_draft_tokens_total": ("Draft tokens that stood.", lambda w: sum(w.report.gauges.accepted_tokens)),
}

_OF_TIERS = {
    "capacity_tokens": "The size of a tier.",
    "used_tokens": "The part of a tier that holds something.",
    "loaded_tokens_total": "Tokens that came to the device from a tier, or from peers.",
    "tokens_per_second": "The speed of recent loads.",
}


class StateCollector:
    def __init__(self, router: Router) -> None:
        self._router = router

    def collect(self) -> Iterator[Metric]:
        status = self._router.status()
        for name, description in _TOTALS.items():
            yield CounterMetricFamily(f"warmroute_{name}", description, getattr(status.totals, name))
        for name, description, value in (
            ("workers", "Workers that can take prompts.", len(self._router.workers)),
            ("index_reachable", "1 while Redis answers.", status.index_reachable),
            ("waiting_requests", "Requests without output so far.", self._router.admission.waiting_requests),
            ("waiting_prompts", "Prompts that the router holds back until a worker has room.", status.waiting_prompts),
        ):
            yield GaugeMetricFamily(f"warmroute_{name}", description, value)
        backlog = GaugeMetricFamily("warmroute_backlog_seconds", _BACKLOG, labels=["model"])
        for name, seconds in _backlogs_of(status).items():
            backlog.add_metric([name], seconds)
        yield backlog
        workers = _by_label(self._router.workers)
        for name, (description, read) in _OF_WORKERS.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"warmroute_worker_{name}", description, labels=["worker"])
            for label, worker in workers.items():
                family.add_metric([label], read(worker))
            yield family
        yield from _collect_tiers(workers)


def _collect_tiers(workers: dict[str, WorkerState]) -> Iterator[Metric]:
    tiers = [(label, tier) for label, worker in workers.items() for tier in describe_tiers(worker)]
    for name, description in _OF_TIERS.items():
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"warmroute_worker_tier_{name}", description, labels=["worker", "tier"])
        for label, tier in tiers:
            value = getattr(tier, name.removesuffix("_total"))
            if value is not None:
                family.add_metric([label, tier.name], value)
        yield family


def _backlogs_of(status: Status) -> dict[str, float]:
    """Two clusters may have one name, but series must not."""
    backlogs: dict[str, float] = collections.defaultdict(float)
    for model in status.by_model:
        backlogs[model.name] += model.backlog_seconds
    return backlogs


def _by_label(workers: list[WorkerState]) -> dict[str, WorkerState]:
    """Names need not be unique, but series must be."""
    uses = collections.Counter(worker.member.name for worker in workers)
    return {w.member.name + f"@{w.member.address}" * (uses[w.member.name] > 1): w for w in workers}
