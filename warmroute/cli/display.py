"""Replies as text for people."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple

import click

from warmroute_proto.replies import (
    DraftStatus,
    Explanation,
    Generation,
    GenerationChunk,
    ModelStatus,
    PastRequest,
    Status,
    TierStatus,
    Usage,
    WorkerStatus,
)


def show_stream(chunks: Iterable[GenerationChunk]) -> None:
    for chunk in chunks:
        for choice in chunk.choices:
            _write(choice.text)
        if chunk.usage:
            _write("\n")
            _show_usage(chunk.usage)


def show_generation(generation: Generation) -> None:
    samples = len(generation.choices) // len(generation.usage.prompts)
    for choice in generation.choices:
        sample = f", sample {choice.index % samples}" if samples > 1 else ""
        _write(f"--- prompt {choice.prompt_index}{sample}\n{choice.text}\n")
    _show_usage(generation.usage)


def show_status(status: Status) -> None:
    index = "" if status.index_reachable else ", index NOT reachable"
    cluster = f"Cluster {printable(status.cluster)}" if status.cluster else "Every model"
    click.echo(f"{cluster}, policy {status.policy}{index}\n")
    has_several = len(status.by_model) > 1
    if has_several:
        columns = ("model", "workers", "waiting", "backlog", "prompts", "cached")
        click.echo(format_table(columns, list(map(_model_row, status.by_model))) + "\n")
    rows: list[tuple[str | int, ...]] = [
        (
            worker.name,
            *([worker.served_as] if has_several else []),
            worker.engine if worker.vllm or worker.engine == "simulated" else f"{worker.engine} on {worker.device}",
            worker.state,
            worker.in_flight,
            worker.queued_prefill_tokens,
            worker.kv_used_tokens,
            worker.kv_cache_tokens,
            round(worker.prefill_tokens_per_second),
        )
        for worker in status.workers
    ]
    figures = ("in flight", "queued tokens", "KV used", "KV size", "prefill tokens/s")
    header = ("worker", *["model"] * has_several, "engine", "state", *figures)
    when_empty = "No worker is left." if status.lost_workers else "No worker has joined."
    click.echo(format_table(header, rows) if rows else when_empty)
    if lost := [
        f"{w.name} {'left' if w.was_drained else 'was lost'} at {w.time}: {w.reason}" for w in status.lost_workers
    ]:
        click.echo("\n" + "\n".join(map(printable, lost)))
    if tiers := [
        _tier_row(worker.name, tier) for worker in status.workers for tier in filter(_is_in_use, worker.tiers)
    ]:
        click.echo("\n" + format_table(("worker", "loads from", "KV used", "KV size", "loaded", "tokens/s"), tiers))
    if drafts := [_draft_row(worker.name, worker.draft) for worker in status.workers if worker.draft]:
        click.echo(
            "\n" + format_table(("worker", "drafts", "drafted", "accepted", "mean length", "by position"), drafts)
        )
    if status.waiting_prompts:
        click.echo(f"\nWaiting at this router: {status.waiting_prompts:,} prompts")
    if remarks := [f"{worker.name}: {remark}" for worker in status.workers for remark in _remarks(worker)]:
        click.echo("\n" + "\n".join(map(printable, remarks)))
    if hints := [*_hints(status.workers)]:
        click.echo("\n" + "\n".join(map(printable, hints)))
    if status.adapters:
        click.echo(f"\nAdapters: {printable(', '.join(status.adapters))}")
    if status.tenants:
        header = ("tenant", "requests", "limited", "prompt tokens", "cached", "output")
        click.echo("\n" + format_table(header, [astuple(tenant) for tenant in status.tenants]))
    totals = status.totals
    share = f" ({totals.cached_tokens / totals.prompt_tokens:.0%})" if totals.prompt_tokens else ""
    click.echo(
        f"\nThrough this router: {totals.prompts:,} prompts, {totals.cached_tokens:,} of {totals.prompt_tokens:,} "
        f"prompt tokens cached{share}, {totals.mispredictions:,} mispredicted"
        + (f", {totals.placed_by_messages:,} placed by their messages" if totals.placed_by_messages else "")
    )


def show_explanation(explanation: Explanation) -> None:
    header = ("worker", "matched", "predicted", "price", "= queue", "+ prefill", "+ decode", "+ eviction", "+ load")
    for number, prompt in enumerate(explanation.prompts):
        rows: list[tuple[str | int, ...]] = []
        for match in prompt.workers:
            seconds = [f"{part:.3f} s" for part in astuple(match.price)] if match.price else ["-"] * 6
            rows.append((match.worker, match.matched_tokens, match.predicted_cached_tokens, *seconds))
        prefill = f", after a prefill on {printable(prompt.prefill_worker)}" if prompt.prefill_worker else ""
        lines = [
            *([""] if number else []),
            f"Prompt {number} has {prompt.prompt_tokens:,} tokens. "
            f"Policy {explanation.policy} would send it to {printable(prompt.worker)}{prefill}.\n",
            format_table(header, rows) + "\n",
            *(printable(f"{match.worker}: {match.reason}") for match in prompt.workers),
        ]
        click.echo("\n".join(lines))


def show_past_request(request: PastRequest) -> None:
    whose = f" of {request.key_name}" if request.key_name else ""
    lines = [f"Request {request.id}{whose} ended at {request.time}: {request.outcome}."]
    for number, prompt in enumerate(request.prompts):
        cached = "an unknown number" if prompt.cached_tokens is None else f"{prompt.cached_tokens:,}"
        lines += [
            "",
            f"Prompt {number} ran on {prompt.worker}, with {cached} of its {prompt.prompt_tokens:,} tokens cached.",
            f"{prompt.miss_reason or 'hit'}: {prompt.reason}",
        ]
    if not request.prompts:
        lines.append("No worker had started on it.")
    click.echo("\n".join(map(printable, lines)))


def format_table(header: Sequence[str], rows: Sequence[Sequence[str | int]]) -> str:
    """Numbers go to the right and words to the left. No cell is ever cut or wrapped."""
    cells = [[f"{cell:,}" if isinstance(cell, int) else printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligners = [str.rjust if cell[:1].isdigit() or cell == "-" else str.ljust for cell in cells[1]]
    return "\n".join(
        "  ".join(align(cell, width) for cell, width, align in zip(row, widths, aligners, strict=True)).rstrip()
        for row in cells
    )


def _model_row(model: ModelStatus) -> tuple[str | int, ...]:
    totals = model.totals
    cached = f"{totals.cached_tokens / max(totals.prompt_tokens, 1):.0%}"
    return model.name, model.workers, model.waiting_prompts, f"{model.backlog_seconds:.1f} s", totals.prompts, cached


def _is_in_use(tier: TierStatus) -> bool:
    return tier.name != "peer" or tier.loaded_tokens > 0


def _tier_row(worker: str, tier: TierStatus) -> tuple[str | int, ...]:
    rate = tier.tokens_per_second and round(tier.tokens_per_second)
    figures = tier.used_tokens, tier.capacity_tokens, tier.loaded_tokens, rate
    return worker, tier.name, *("-" if figure is None else int(figure) for figure in figures)


def _draft_row(worker: str, draft: DraftStatus) -> tuple[str | int, ...]:
    method = draft.method if draft.cache_mode == "none" else f"{draft.method}, {draft.cache_mode}"
    by_position = " ".join(f"{share:.0%}" for share in draft.acceptance_per_position)
    rate, length = f"{draft.acceptance_rate:.0%}", f"{draft.mean_acceptance_length:.2f}"
    return worker, method, draft.drafted_tokens, rate, length, by_position


def _remarks(worker: WorkerStatus) -> Iterator[str]:
    if worker.state_reason:
        yield worker.state_reason
    server = worker.vllm
    if server is None:
        return
    yield from server.notes
    if server.malformed_events or server.ignored_events:
        yield f"skipped {server.malformed_events:,} malformed events, and {server.ignored_events:,} of other tiers"


def _hints(workers: list[WorkerStatus]) -> Iterator[str]:
    """Each once, since servers are mostly started alike."""
    names: dict[str, list[str]] = {}
    for worker in workers:
        for hint in worker.vllm.hints if worker.vllm else ():
            names.setdefault(hint, []).append(worker.name)
    for hint, whose in names.items():
        yield f"{'All servers' if len(whose) == len(workers) > 1 else ', '.join(whose)}: {hint}"


def _show_usage(usage: Usage) -> None:
    def cached(tokens: int | None) -> str:
        return "unknown" if tokens is None else f"{tokens:,}"

    lines = [
        f"prompt {number}: {prompt.prompt_tokens:,} tokens on {printable(prompt.worker)}, "
        f"cached {cached(prompt.cached_tokens)} (predicted {prompt.predicted_cached_tokens:,})"
        + (f", of which {prompt.loaded_tokens:,} were loaded" if prompt.loaded_tokens else "")
        for number, prompt in enumerate(usage.prompts)
    ]
    lines.append(
        f"total: {usage.prompt_tokens:,} prompt tokens, cached {cached(usage.cached_tokens)}, "
        f"generated {usage.completion_tokens:,}"
    )
    click.echo("\n".join(lines), err=True)


def _write(text: str) -> None:
    """A pipe gets a model's text as it is. A terminal must not take it for commands."""
    sys.stdout.write(printable(text, keep="\n\t") if sys.stdout.isatty() else text)
    sys.stdout.flush()


def printable(text: str, keep: str = "") -> str:
    return "".join(repr(c)[1:-1] if (c < " " or "\x7f" <= c <= "\x9f") and c not in keep else c for c in text)
