"""What operators are told: the status, the metrics and the recent requests.

Each is read off this process. Where others share its ports, what they count apart is replaced by the figures of all.
What it knows of the workers stands, since that already includes every router's load.
"""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace

from prometheus_client import generate_latest
from prometheus_client.core import Metric, Sample

from warmroute_proto.errors import UnavailableError, UnknownRequestError, quote
from warmroute_proto.replies import PastRequest, Status, Totals
from warmroute_router.front.collector import StateCollector
from warmroute_router.observing.figures import EVERYONE, Figures, Key, Minute, Wanted
from warmroute_router.observing.observer import EXPLAINED_REQUESTS
from warmroute_router.observing.records import UsageRecord
from warmroute_router.observing.totals import EndedTotals, MissTotals
from warmroute_router.router import Router
from warmroute_router.tenants import Tenant

_WAITING_PROMPTS = "warmroute_waiting_prompts"
_BACKLOG = "warmroute_backlog_seconds"
_LEVELS = (_WAITING_PROMPTS, _BACKLOG, "warmroute_waiting_requests", "warmroute_worker_waiting_prompts")
"""The gauges that tell of one process alone."""
_PROCESSES = "processes"
_LINKS = "links"


@dataclass(frozen=True)
class RecentRequests:
    saved_prefill_seconds: float
    requests: list[UsageRecord]
    misses: list[MissTotals]
    last_hour: list[Minute]


class Overview:
    """All but `is_ready` may raise UnavailableError."""

    def __init__(self, router: Router) -> None:
        self._router = router

    async def status(self, tenant: Tenant) -> Status:
        if not self._router.ask_all:
            return _with_tenants(self._router.status(tenant), tenant, self._router.observer.counts)
        figures = await self._router.ask_all(None)
        totals = _totals_in(figures, _name_of_view(tenant))
        status = _with_tenants(self._router.status(tenant), tenant, figures.counts)
        workers = [
            worker for worker in status.workers if worker.state == "draining" or _all_use(worker.address, figures)
        ]
        by_model = [
            replace(
                model,
                workers=sum(worker.served_as == model.name and worker.state != "draining" for worker in workers),
                waiting_prompts=figures.levels[_WAITING_PROMPTS, model.name],
                backlog_seconds=float(figures.levels[_BACKLOG, model.name]),
                totals=_totals_in(figures, _name_of_view(tenant), model.name),
            )
            for model in status.by_model
        ]
        waiting_prompts = figures.levels[(_WAITING_PROMPTS,)]
        return replace(status, workers=workers, totals=totals, waiting_prompts=waiting_prompts, by_model=by_model)

    async def is_ready(self) -> bool:
        """A caller's next connection may reach any process, and each finds a new worker in its own time."""
        if self._router.ask_all and self._router.is_ready:
            with suppress(UnavailableError):  # Requests do not need the parent.
                figures = await self._router.ask_all(None)
                return any(_all_use(worker.member.address, figures) for worker in self._router.workers)
        return self._router.is_ready

    async def requests(self, tenant: Tenant) -> RecentRequests:
        name = _name_of_view(tenant)
        figures = await self._gather(Wanted(name))
        totals = EndedTotals(figures.counts)
        return RecentRequests(totals.saved_seconds(name), figures.requests, totals.of_misses(name), figures.last_hour)

    async def explain_request(self, tenant: Tenant, request_id: str) -> PastRequest:
        """An admin's own go before other tenants'. Raises UnknownRequestError."""
        for name in dict.fromkeys((tenant.name, _name_of_view(tenant))):
            if request_id and (found := (await self._gather(Wanted(name, request_id))).requests):
                return found[0].explain()
        raise UnknownRequestError(
            f"no recent request has the id {quote(request_id)}; a router knows the last {EXPLAINED_REQUESTS:,} that it "
            "has ended for this key's name, and the usage log has older ones"
        )

    async def metrics(self, tenant: Tenant) -> bytes:
        figures = await self._router.ask_all(None) if self._router.ask_all else None
        totals = EndedTotals(figures.counts if figures else self._router.observer.counts)
        models = [model.name for model in self._router.catalog.models.values()]
        ended = list(totals.collect(models, names_tenants=tenant.is_admin))
        return generate_latest(_Collector(self._router, figures, ended))

    async def _gather(self, wanted: Wanted) -> Figures:
        if self._router.ask_all:
            return await self._router.ask_all(wanted)
        observer = self._router.observer
        last_hour = observer.history.last_hour(wanted.tenant_name, time.time())
        return Figures(observer.counts, requests=observer.find_requests(wanted), last_hour=last_hour)


class FigureTeller:
    """Tells this process's part of the figures."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._told = Counter[Key]()

    def tell(self, wanted: Wanted | None) -> Figures:
        figures = self._read_numbers()
        new_counts = figures.counts - self._told
        self._told = figures.counts
        new_minutes = self._router.observer.history.hand_over()
        return replace(figures, counts=new_counts, requests=self._hand_over_requests(wanted), new_minutes=new_minutes)

    def _read_numbers(self) -> Figures:
        figures = Figures()
        for family in _Collector(self._router).collect():
            part = _part_for(family, figures)
            if part is not None:
                part.update({_key_of(sample): sample.value for sample in family.samples})
        figures.levels[(_PROCESSES,)] = 1
        figures.levels.update({(_LINKS, worker.member.address) for worker in self._router.workers})
        for model in self._router.catalog.models.values():
            figures.levels[_WAITING_PROMPTS, model.name] += model.waiting_prompts
        for model_name, by_tenant in self._router.catalog.totals.items():
            for name, totals in by_tenant.items():
                for owner in ((name,), (name, model_name), (EVERYONE,), (EVERYONE, model_name)):
                    figures.counts.update({(total, *owner): count for total, count in totals.items()})
        figures.counts.update(self._router.observer.counts)
        return figures

    def _hand_over_requests(self, wanted: Wanted | None) -> list[UsageRecord]:
        if wanted is None:
            return []
        observer = self._router.observer
        if wanted.request_id:
            return observer.find_requests(wanted)
        records = []
        for activity in wanted.pick(observer.activity):
            records += [trace.to_record() for trace in activity.traces]
            activity.traces.clear()
        return records


@dataclass(frozen=True)
class _Collector:
    router: Router
    figures: Figures | None = None
    """Of all processes, to stand in for this one's."""
    pooled: Sequence[Metric] = ()
    """Further ones, which are those of all already."""

    def collect(self) -> Iterator[Metric]:
        for family in (*StateCollector(self.router).collect(), *self.router.observer.metrics.collect()):
            part = _part_for(family, self.figures) if self.figures else None
            if part is not None:
                family.samples = [sample._replace(value=part[_key_of(sample)]) for sample in family.samples]
            yield family
        yield from self.pooled


def _name_of_view(tenant: Tenant) -> str:
    return EVERYONE if tenant.is_admin else tenant.name


def _with_tenants(status: Status, tenant: Tenant, counts: Counter[Key]) -> Status:
    return replace(status, tenants=EndedTotals(counts).of_tenants()) if tenant.is_admin else status


def _part_for(family: Metric, figures: Figures) -> Counter[Key] | None:
    """Where a metric is pooled. None for a gauge on which all processes agree."""
    if family.type == "gauge":
        return figures.levels if family.name in _LEVELS else None
    return figures.worker_counts if family.name.startswith("warmroute_worker_") else figures.counts


def _totals_in(figures: Figures, *owner: str) -> Totals:
    """Of a tenant, or of a tenant and a model."""
    return Totals(**{total.name: figures.counts[total.name, *owner] for total in fields(Totals)})


def _all_use(worker_address: str, figures: Figures) -> bool:
    return figures.levels[_LINKS, worker_address] == figures.levels[(_PROCESSES,)]


def _key_of(sample: Sample) -> Key:
    return (sample.name, *sample.labels.values())
