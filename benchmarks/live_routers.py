"""warmroute against the real vllm-router and smg programs, live, in front of the same stand-in vLLM servers.

The stand-ins sleep by the time model of `simulate`. Prompts, outputs, caches and time are all scaled down together,
so a worker is as busy and as full as a real one would be. The routers take turns, each with other text and so with
cold caches. Everything listens on loopback; `vllm-router` and `smg` must be on PATH, and their tracing stays off.
"""

import asyncio
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

import click
import psutil
from rig import HOST, NAME, StandIn, as_flags, kv_aware_flags, peer_flags, plan_stand_ins, running, verdict

from tests.support.ports import free_port
from warmroute.cli.lab import format_results
from warmroute.lab.replay import Endpoint, PromptWriter, replay
from warmroute.lab.results import Result, summarize
from warmroute.lab.trace import MOONCAKE_BLOCK_TOKENS, TraceError, TrafficTrace, read_trace
from warmroute.lab.workload import generate_trace
from warmroute_proto.link.jobs import Speeds
from warmroute_workers.core.simulated import SIMULATED_CACHE_TOKENS

WORKERS, SHRINK = 4, 32
BLOCK_TOKENS = MOONCAKE_BLOCK_TOKENS // SHRINK


def stand_in_command(model: str, server: StandIn, speedup: float) -> list[str]:
    """One of these tokens, or steps, stands for `SHRINK` real ones."""
    times = {name: seconds * SHRINK / speedup for name, seconds in asdict(Speeds()).items()}
    times["prefill_pair_seconds"] *= SHRINK
    times["decode_context_seconds"] *= SHRINK
    return server.command(model, block_size=BLOCK_TOKENS, kv_cache_tokens=SIMULATED_CACHE_TOKENS // SHRINK, **times)


def router_commands(model: str, servers: list[StandIn], port: int, metrics_port: int) -> dict[str, list[str]]:
    ours = [sys.executable, "-m", "warmroute", "serve", model, *(f"--vllm={server.url}" for server in servers)]
    theirs = peer_flags(servers, port, metrics_port)
    return {
        "warmroute warm": [*ours, *as_flags(host=HOST, http_port=port, grpc_port=0, served_model_name=NAME)],
        "vllm-router cache_aware": ["vllm-router", "--policy", "cache_aware", *theirs],
        "vllm-router kv_aware": ["vllm-router", *kv_aware_flags(servers, BLOCK_TOKENS), *theirs],
        "smg cache_aware": ["smg", "launch", "--policy", "cache_aware", "--disable-tokenizer-autoload", *theirs],
    }


def measure(name: str, url: str, trace: TrafficTrace, requests: int, speedup: float, seed: int) -> Result:
    schedule, writer = trace.schedule(speedup, 0)[:requests], PromptWriter(trace.block_tokens, SHRINK, seed)
    psutil.cpu_percent()
    done = asyncio.run(replay(Endpoint(url, NAME), schedule, writer, lambda: None))
    if done.failures:
        raise click.ClickException(f"{name}: {len(done.failures)} requests failed. The first: {done.failures[0]}")
    result = summarize(name, done.outcomes)
    click.echo(f"{name}: {result.ttft_mean_seconds:.3f} s (CPUs {psutil.cpu_percent():.0f}% busy)", err=True)
    return result


@click.command(help=__doc__)
@click.option("--trace", "path", type=Path, help="In Mooncake's format.  [default: a generated workload]")
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True, help="For its tokenizer.")
@click.option("--requests", default=700, show_default=True, help="The first so many of the trace are sent.")
@click.option("--speedup", default=14.0, show_default=True, help="Of the trace, and of the servers alike.")
def main(path: Path | None, model: str, requests: int, speedup: float) -> None:
    if missing := [program for program in ("vllm-router", "smg") if not shutil.which(program)]:
        raise click.ClickException(f"{' and '.join(missing)} must be on PATH; pip can install them")
    try:
        trace = read_trace(path) if path else generate_trace(0)
    except TraceError as error:
        raise click.ClickException(str(error)) from None
    servers, results = plan_stand_ins(WORKERS), []
    with running([stand_in_command(model, server, speedup) for server in servers], [server.url for server in servers]):
        port, metrics_port = free_port(), free_port()
        url = f"http://{HOST}:{port}"
        for seed, (name, command) in enumerate(router_commands(model, servers, port, metrics_port).items()):
            with running([command], [url]):
                results.append(measure(name, url, trace, requests, speedup, seed))
    print(format_results("router", results))
    ours, *theirs = results
    best = min(theirs, key=lambda result: result.ttft_mean_seconds)
    ratio = ours.ttft_mean_seconds / best.ttft_mean_seconds
    sys.exit(0 if verdict(f"Mean time to first token, against {best.policy}", [ratio], 1) else 1)


if __name__ == "__main__":
    main()
