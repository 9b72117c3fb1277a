"""What `status` says of a router, its models and their workers."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from warmroute_host.logs import timestamp
from warmroute_index.layout import DraftMode
from warmroute_index.members import Capability
from warmroute_proto.link.jobs import TierGauges
from warmroute_proto.replies import (
    DraftStatus,
    LostWorker,
    ModelStatus,
    Status,
    TierStatus,
    Totals,
    VllmStatus,
    WorkerStatus,
)
from warmroute_router.intake.prompts import adapter_names
from warmroute_router.models.catalog import Catalog
from warmroute_router.models.served_model import ServedModel
from warmroute_router.placement.health import Health
from warmroute_router.placement.loads import Source
from warmroute_router.placement.worker_state import WorkerState
from warmroute_router.tenants import Tenant


def describe_router(catalog: Catalog, tenant: Tenant | None) -> Status:
    """The totals are a tenant's own, or else everyone's."""
    models = sorted(catalog.models.values(), key=lambda model: (model.cluster != catalog.config.cluster, model.name))
    return Status(
        cluster=catalog.config.cluster,
        models=list(dict.fromkeys(name for model in models for name in model.base_names)),
        policy=catalog.config.policy,
        index_reachable=catalog.index_reachable,
        workers=[worker for model in models for worker in _describe_workers(model)],
        totals=_add_up(catalog.totals.values(), tenant),
        adapters=adapter_names([member for model in models for member in model.fleet.members]),
        waiting_prompts=sum(model.waiting_prompts for model in models),
        by_model=[_describe_model(model, catalog, tenant) for model in models],
        lost_workers=[worker for model in models for worker in _describe_lost_workers(model)],
    )


def _describe_workers(model: ServedModel) -> Iterator[WorkerStatus]:
    for worker in model.workers:
        yield describe_worker(worker, model.name)
    for worker in model.fleet.departures.draining.values():
        yield replace(describe_worker(worker, model.name), state="draining", state_reason="")


def _describe_lost_workers(model: ServedModel) -> Iterator[LostWorker]:
    successors = {worker.member.name for worker in model.workers}
    for departure in model.fleet.departures.recent():
        if departure.member.name in successors:
            continue
        yield LostWorker(
            name=departure.member.name,
            served_as=model.name,
            address=departure.member.address,
            time=timestamp(departure.time),
            seconds_ago=round(time.time() - departure.time, 3),
            reason=departure.cause.reason,
            was_drained=departure.cause.is_planned,
        )


def _describe_model(model: ServedModel, catalog: Catalog, tenant: Tenant | None) -> ModelStatus:
    entries = catalog.config.settings.models
    return ModelStatus(
        name=model.name,
        aliases=[alias for name in model.base_names if name in entries for alias in entries[name].aliases],
        workers=len(model.workers),
        waiting_prompts=model.waiting_prompts,
        backlog_seconds=model.backlog_seconds,
        totals=_add_up([model.totals], tenant),
    )


def _add_up(tables: Iterable[Mapping[str, Counter[str]]], tenant: Tenant | None) -> Totals:
    total = Counter[str]()
    for table in tables:
        for name, counts in table.items():
            if tenant is None or name == tenant.name:
                total.update(counts)
    return Totals(**total)


def describe_worker(worker: WorkerState, model_name: str) -> WorkerStatus:
    member, gauges, load = worker.member, worker.report.gauges, worker.load
    return WorkerStatus(
        name=member.name,
        model=member.model,
        address=member.address,
        engine=member.engine,
        device=member.device,
        in_flight=load.sequences,
        queued_prefill_tokens=load.prefill_tokens,
        block_size=member.layout.scheduler_block_tokens,
        context_tokens=member.context_tokens,
        prefix_caching=member.prefix_caching,
        kv_cache_tokens=member.cache_tokens,
        kv_used_tokens=gauges.used_tokens,
        kv_pinned_tokens=gauges.pinned_tokens,
        prefill_tokens_per_second=gauges.prefill_tokens_per_second,
        preemptions=gauges.preemptions,
        adapters=adapter_names([member]),
        cache_groups=[group.kind.value for group in member.layout.groups],
        hit_step_tokens=member.layout.alignment_tokens,
        draft=_describe_drafting(worker),
        vllm=_describe_server(worker) if member.forwards else None,
        served_as=model_name,
        state=_describe_state(worker.health),
        state_reason=worker.health.reason if worker.health.is_ailing else "",
        tiers=describe_tiers(worker),
    )


def describe_tiers(worker: WorkerState) -> list[TierStatus]:
    member = worker.member
    capacities = {Source(space.tier): space.tokens for space in member.tiers}
    if Capability.PULL in member.capabilities:
        capacities[Source.PEER] = 0
    reported = {gauges.source: gauges for gauges in worker.report.gauges.tiers}
    now = time.monotonic()
    worker.loader.follow(worker.report.gauges.tiers, now)
    tiers = []
    for source, capacity in capacities.items():
        gauges = reported.get(source) or TierGauges(source)
        seconds = worker.loader.meters[source].token_seconds(now)
        rate = 1 / seconds if seconds else None
        gb_rate = rate * member.kv_token_bytes / 1e9 if rate and member.kv_token_bytes else None
        tiers.append(
            TierStatus(source.value, capacity or None, gauges.used_tokens, gauges.loaded_tokens, rate, gb_rate)
        )
    return tiers


def _describe_server(worker: WorkerState) -> VllmStatus:
    member, gauges = worker.member, worker.report.gauges
    return VllmStatus(
        cache_known_from="events" if member.follows_events else "requests",
        placed_by_messages=sorted(worker.estimated_paths),
        malformed_events=gauges.malformed_events,
        ignored_events=gauges.ignored_events,
        notes=[*["it only prefills"] * member.only_prefills, *member.notes, *sorted(worker.notes)],
        hints=list(member.hints),
    )


def _describe_state(health: Health) -> str:
    if health.is_asleep:
        return "asleep"
    return "ailing" if health.is_ailing else "serving"


def _describe_drafting(worker: WorkerState) -> DraftStatus | None:
    mode, gauges = worker.member.layout.draft_mode, worker.report.gauges
    if not gauges.drafted_tokens:
        return None
    steps, drafted, accepted = gauges.drafted_tokens[0], sum(gauges.drafted_tokens), sum(gauges.accepted_tokens)
    return DraftStatus(
        method="ngram" if mode is DraftMode.NONE else "eagle",
        cache_mode=mode.value,
        drafted_tokens=drafted,
        accepted_tokens=accepted,
        acceptance_rate=accepted / drafted if steps else 0.0,
        mean_acceptance_length=1 + accepted / steps if steps else 0.0,
        acceptance_per_position=[count / steps if steps else 0.0 for count in gauges.accepted_tokens],
    )
