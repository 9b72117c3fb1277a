"""The commands that measure: simulate and bench."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click
import msgspec

from warmroute.cli import display, flags
from warmroute.cli.flags import Number
from warmroute.cli.lifetime import progress, run_until_signalled
from warmroute.lab.results import Result, summarize
from warmroute.lab.simulation.cluster import Setup, Simulation
from warmroute.lab.simulation.peers import PEER_RULES, POLICY_NAMES
from warmroute.lab.trace import MOONCAKE_BLOCK_TOKENS, TraceError, TrafficTrace, read_trace
from warmroute.lab.workload import generate_trace
from warmroute_proto.replies import to_json
from warmroute_workers.core.simulated import SIMULATED_TOKEN_BYTES

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_LATE_SECONDS = 1.0


def _check_plot(_context: click.Context, _parameter: click.Parameter, path: Path | None) -> Path | None:
    if path and path.suffix.lower() not in _PLOT_SUFFIXES:
        raise click.BadParameter(f"{path} must end in one of {', '.join(_PLOT_SUFFIXES)}")
    if path and not path.parent.is_dir():
        raise click.BadParameter(f"there is no folder {path.parent}")
    return path


def _check_url(_context: click.Context, _parameter: click.Parameter, url: str) -> str:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise click.BadParameter(f"{url!r} is not a URL such as http://127.0.0.1:8000/v1")
    return url


_trace_flags = flags.together(
    click.option(
        "--trace",
        "trace_path",
        type=click.Path(path_type=Path),
        metavar="FILE",
        help="Mooncake JSON Lines, plain or gzipped.  [default: a generated workload]",
    ),
    click.option(
        "--trace-block-size",
        type=click.IntRange(min=1),
        help=f"The tokens that one of the trace's hash_ids stands for.  [default: {MOONCAKE_BLOCK_TOKENS}]",
    ),
    click.option("--speedup", type=Number(1e-3, 1e6), default=1.0, help="Requests come this many times as fast."),
    click.option("--seed", type=int, default=0, help="Decides all that is random."),
)


@click.command()
@_trace_flags
@click.option(
    "--policy", "policies", type=click.Choice(POLICY_NAMES), multiple=True, help="May be repeated.  [default: all]"
)
@click.option("--workers", type=click.IntRange(1, 1024), default=Setup.workers, help="Each is an 8B model on an H100.")
@click.option(
    "--kv-cache-tokens", "cache_tokens", type=click.IntRange(min=1), default=Setup.cache_tokens, help="For each worker."
)
@click.option(
    "--block-size", "block_tokens", type=click.IntRange(min=1), default=Setup.block_tokens, help="Tokens in a KV block."
)
@click.option(
    "--worker-speed",
    "worker_speeds",
    type=Number(1e-3, 1e3),
    multiple=True,
    default=Setup.worker_speeds,
    help="0.5 is half as fast. If repeated, workers take the speeds in turn.",
)
@click.option("--routers", type=click.IntRange(1, 64), default=1, help="Each request goes to one of them at random.")
@click.option("--index-lag-seconds", type=Number(0, 1e6), default=0.0, help="How late the index hears of changes.")
@click.option("--host-cache-gib", type=Number(0, 1e6), default=0.0, help="Host memory for KV, for each worker.")
@click.option("--link-gb-per-second", type=Number(0, 1e6), default=0.0, help="The speed of pulls. 0 means none.")
@click.option(
    "--conversations",
    type=click.IntRange(1, 100_000),
    help="Keep this many going: each turn waits for the last reply, and then for its pause.",
)
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    callback=_check_plot,
    help="Draw the results in this .png, .svg or .pdf file.",
)
@flags.json_flag
def simulate(
    trace_path: Path | None,
    trace_block_size: int | None,
    policies: tuple[str, ...],
    plot: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Compare placement policies on a trace, without a cluster.

    The real placement, scheduler and block manager run under a virtual clock. The policies that are named after
    other routers are our reading of their rules, not their code.
    """
    setup = Setup(**settings)
    if setup.cache_tokens < setup.block_tokens:
        raise click.UsageError(f"--kv-cache-tokens {setup.cache_tokens} is less than --block-size {setup.block_tokens}")
    if len(setup.worker_speeds) > setup.workers:
        raise click.UsageError(f"--worker-speed is given more often than there are --workers ({setup.workers})")
    if 0 < setup.host_cache_gib * 2**30 < setup.block_tokens * SIMULATED_TOKEN_BYTES:
        raise click.UsageError(f"--host-cache-gib {setup.host_cache_gib:g} is less than one block of --block-size")
    with _trace_errors():
        trace = _load(trace_path, trace_block_size, [MOONCAKE_BLOCK_TOKENS, setup.block_tokens], setup.seed)
        simulation = Simulation(trace, setup)
    if refused := simulation.refused_requests:
        progress(f"Leaving out {refused:,} requests whose prompts do not fit --kv-cache-tokens {setup.cache_tokens}")
    results = []
    for policy in dict.fromkeys(policies or POLICY_NAMES):
        with _progress_bar(f"Simulating {policy:13}", simulation.arrivals.requests) as advance:
            results.append(simulation.run(policy, advance))
    pooled = simulation.pooled_hit_rate()
    title = _describe_simulation(simulation, trace.name)
    if as_json:
        click.echo(to_json({"results": results, "pooled_hit_rate": pooled, "refused_requests": refused}))
    else:
        click.echo(f"{title}\n\n{format_results('policy', results)}\n\nOne pooled cache would hit {pooled:.1%}.")
        if peers := [result.policy for result in results if result.policy in PEER_RULES]:
            click.echo(f"{', '.join(peers)}: our reading of those routers' rules, not their code.")
    if plot:
        from warmroute.lab.plot import Setting, draw  # matplotlib is slow to load.

        try:
            draw(plot, [Setting(title, results, pooled)])
        except OSError as error:
            raise click.ClickException(f"cannot write {plot}: {error.strerror}") from None


@click.command()
@_trace_flags
@click.option(
    "--url",
    default="http://127.0.0.1:8000/v1",
    callback=_check_url,
    help="An OpenAI endpoint. End it with /chat/completions to send chats.",
)
@click.option("--model", help="[default: the first that the endpoint lists]")
@flags.caller_key_flag
@click.option("--requests", "limit", type=click.IntRange(min=1), help="Send only the first so many.")
@click.option("--shrink", type=click.IntRange(min=1), default=1, help="Divide prompt and output lengths by this.")
@click.option("--timeout", type=Number(0, 1e6, min_open=True), default=600.0, help="Seconds of silence that fail.")
@flags.json_flag
def bench(trace_path: Path | None, trace_block_size: int | None, as_json: bool, **given: Any) -> None:
    """Replay a trace against a running OpenAI endpoint.

    Prompts are made-up text that shares prefixes as the trace says. Another --seed gives other text, and so a
    cold cache.
    """
    from warmroute.lab.replay import Endpoint, PromptWriter, ReplayError, replay

    with _trace_errors():
        trace = _load(trace_path, trace_block_size, [MOONCAKE_BLOCK_TOKENS], given["seed"])
    requests = trace.schedule(given["speedup"], given["seed"])[: given["limit"]]
    key = given["api_keys"].keys[0].secret if given["api_keys"].keys else ""
    endpoint = Endpoint(given["url"], given["model"], key, given["timeout"])
    writer = PromptWriter(trace.block_tokens, given["shrink"], given["seed"])

    async def run() -> None:
        label = f"Sending {len(requests):,} requests over {requests[-1].arrival_seconds:,.0f} s"
        try:
            with _progress_bar(label, len(requests)) as advance:
                done = await replay(endpoint, requests, writer, advance)
        except ReplayError as error:
            raise click.ClickException(str(error)) from None
        results = [summarize(endpoint.url, done.outcomes)] if done.outcomes else []
        if as_json:
            fields = msgspec.to_builtins(results[0]) if results else {"requests": 0}
            fields.pop("policy", None)
            fields.pop("turns_per_second", None)
            click.echo(to_json({**fields, "failed_requests": len(done.failures), "late_seconds": done.late_seconds}))
        elif results:
            title = f"Live: {len(done.outcomes):,} requests of {trace.name} at {given['speedup']:g}x"
            click.echo(f"{title}\n\n{format_results('endpoint', results)}")
        if done.late_seconds > _LATE_SECONDS:
            progress(f"This client fell {done.late_seconds:.1f} s behind the trace; lower --speedup")
        if done.failures:
            raise click.ClickException(
                f"{len(done.failures):,} of {len(requests):,} requests failed. The first: {done.failures[0]}"
            )

    run_until_signalled(run(), signal_is_success=False)


def _describe_simulation(simulation: Simulation, trace_name: str) -> str:
    setup = simulation.setup
    going = f" in {setup.conversations:,} conversations at a time" if setup.conversations else ""
    host = f", and {simulation.host_tokens:,} in host memory" if simulation.host_tokens else ""
    link = f"; warm pulls at {setup.link_gb_per_second:g} GB/s" if setup.link_gb_per_second else ""
    return (
        f"Simulated: {simulation.arrivals.requests:,} requests of {trace_name} at {setup.speedup:g}x{going}, "
        f"on {setup.workers} workers with {setup.cache_tokens:,} tokens of cache each{host}{link}"
    )


def format_results(subject: str, results: Sequence[Result]) -> str:
    header = [subject, "first token: mean", "p50", "p99", "per output token", "hit rate"]
    has_turns = all(result.turns_per_second for result in results)
    rows = [
        (
            result.policy,
            *(f"{s:,.3f} s" for s in (result.ttft_mean_seconds, result.ttft_p50_seconds, result.ttft_p99_seconds)),
            "-" if result.tpot_mean_seconds is None else f"{1000 * result.tpot_mean_seconds:,.1f} ms",
            "unknown" if result.hit_rate is None else f"{result.hit_rate:.1%}",
            *([f"{result.turns_per_second:.2f}", f"{result.ttft_max_seconds:,.0f} s"] if has_turns else []),
        )
        for result in results
    ]
    return display.format_table(header + ["turns/s", "longest wait"] * has_turns, rows)


def _load(path: Path | None, block_size: int | None, likely_sizes: list[int], seed: int) -> TrafficTrace:
    if path:
        return read_trace(path, [block_size] if block_size else likely_sizes)
    if block_size:
        raise click.UsageError("--trace-block-size needs --trace")
    return generate_trace(seed)


@contextmanager
def _trace_errors() -> Iterator[None]:
    try:
        yield
    except TraceError as error:
        raise click.ClickException(str(error)) from None


@contextmanager
def _progress_bar(label: str, length: int) -> Iterator[Callable[[], None]]:
    with click.progressbar(length=length, label=label, file=sys.stderr, update_min_steps=1 + length // 200) as bar:
        yield lambda: bar.update(1)
        bar.finish()
        bar.render_progress()
