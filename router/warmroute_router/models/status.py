"""What `status` says of a worker."""

from warmroute_index.layout import DraftMode
from warmroute_proto.replies import DraftStatus, VllmStatus, WorkerStatus
from warmroute_router.intake.prompts import adapter_names
from warmroute_router.placement.health import Health
from warmroute_router.placement.worker_state import WorkerState


def describe_worker(worker: WorkerState) -> WorkerStatus:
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
        vllm=_describe_server(worker) if member.engine == "vllm" else None,
        state=_describe_state(worker.health),
        state_reason=worker.health.reason if worker.health.is_ailing else "",
    )


def _describe_server(worker: WorkerState) -> VllmStatus:
    member, gauges = worker.member, worker.report.gauges
    return VllmStatus(
        cache_known_from="events" if member.follows_events else "requests",
        placed_by_messages=sorted(worker.estimated_paths),
        malformed_events=gauges.malformed_events,
        ignored_events=gauges.ignored_events,
        notes=[*member.notes, *sorted(worker.notes)],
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
