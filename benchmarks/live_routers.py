"""warmroute against the real vllm-router and smg programs, live, in front of the same stand-in vLLM servers.

The stand-ins sleep by the time model of `simulate`. Prompts, outputs, caches and time are all scaled down together,
so a worker is as busy and as full as a real one would be. The routers take turns, each with other text and so with
cold caches. Everything listens on loopback; `vllm-router` and `smg` must be on PATH, and their tracing stays off.
"""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import click
import psutil

from warmroute.cli.lab import format_results
from warmroute.lab.replay import Endpoint, PromptWriter, replay
from warmroute.lab.results import Result, summarize
from warmroute.lab.trace import MOONCAKE_BLOCK_TOKENS, Trace, TraceError, read_trace
from warmroute.lab.workload import generate_trace
from warmroute_proto.jobs import Speeds
from warmroute_workers.simulated import SIMULATED_CACHE_TOKENS

HOST, NAME = "127.0.0.1", "stand-in"
WORKERS, SHRINK = 4, 32
BLOCK_TOKENS = MOONCAKE_BLOCK_TOKENS // SHRINK
START_SECONDS = 90


class StandIn(NamedTuple):
    port: int
    events_port: int
    replay_port: int

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def as_flags(**values: object) -> list[str]:
    return [word for name, value in values.items() for word in (f"--{name.replace('_', '-')}", str(value))]


def stand_in_command(model: str, server: StandIn, speedup: float) -> list[str]:
    """One of these tokens, or steps, stands for `SHRINK` real ones."""
    times = {name: seconds * SHRINK / speedup for name, seconds in asdict(Speeds()).items()}
    times["prefill_pair_seconds"] *= SHRINK
    times["decode_context_seconds"] *= SHRINK
    cache = {"block_size": BLOCK_TOKENS, "kv_cache_tokens": SIMULATED_CACHE_TOKENS // SHRINK}
    flags = as_flags(host=HOST, served_model_name=NAME, **server._asdict(), **cache, **times)
    return [sys.executable, "-m", "warmroute.lab.stand_in", model, *flags]


def router_commands(model: str, servers: list[StandIn], port: int, metrics_port: int) -> dict[str, list[str]]:
    ours = [sys.executable, "-m", "warmroute", "serve", model, *(f"--vllm={server.url}" for server in servers)]
    theirs = [
        *as_flags(host=HOST, port=port, prometheus_host=HOST, prometheus_port=metrics_port),
        *as_flags(worker_startup_check_interval=1, log_level="error"),
        *("--worker-urls", *(server.url for server in servers)),
    ]
    events = as_flags(kv_event_model=NAME, kv_event_block_size=BLOCK_TOKENS)
    for server in servers:
        events += ["--kv-event-source", f"{server.url}=tcp://{HOST}:{server.events_port}"]
        events += ["--kv-event-replay-source", f"{server.url}=tcp://{HOST}:{server.replay_port}"]
    return {
        "warmroute warm": [*ours, *as_flags(host=HOST, http_port=port, grpc_port=0, served_model_name=NAME)],
        "vllm-router cache_aware": ["vllm-router", "--policy", "cache_aware", *theirs],
        "vllm-router kv_aware": ["vllm-router", "--policy", "kv_aware", *events, *theirs],
        "smg cache_aware": ["smg", "launch", "--policy", "cache_aware", "--disable-tokenizer-autoload", *theirs],
    }


@contextmanager
def running(commands: dict[str, list[str]]) -> Iterator[None]:
    """Start each command, and wait until its URL completes a prompt."""
    with ExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryFile("w+"))
        processes = [subprocess.Popen(command, stdout=log, stderr=log) for command in commands.values()]
        for process in processes:
            stack.callback(stop, process)
        deadline = time.monotonic() + START_SECONDS
        while not all(map(completes, commands)):
            if time.monotonic() > deadline or any(process.poll() is not None for process in processes):
                log.seek(0)
                raise click.ClickException(f"{', '.join(commands)} did not start:\n{log.read()[-2000:]}")
            time.sleep(0.3)
        yield


def stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(10)
    process.kill()
    process.wait()


def completes(url: str) -> bool:
    body = f'{{"model": "{NAME}", "prompt": "Hello", "max_tokens": 1}}'.encode()
    request = urllib.request.Request(f"{url}/v1/completions", body, {"Content-Type": "application/json"})
    with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=5):
        return True
    return False


def measure(name: str, url: str, trace: Trace, requests: int, speedup: float, seed: int) -> Result:
    schedule, writer = trace.schedule(speedup, 0)[:requests], PromptWriter(trace.block_tokens, SHRINK, seed)
    psutil.cpu_percent()
    done = asyncio.run(replay(Endpoint(url, NAME), schedule, writer, lambda: None))
    if done.failures:
        raise click.ClickException(f"{name}: {len(done.failures)} requests failed. The first: {done.failures[0]}")
    result = summarize(name, done.outcomes)
    load = f"CPUs {psutil.cpu_percent():.0f}% busy, load {os.getloadavg()[0]:.1f}"
    click.echo(f"{name}: {result.ttft_mean_seconds:.3f} s ({load})", err=True)
    return result


@click.command(help=__doc__)
@click.option("--trace", "path", type=Path, help="In Mooncake's format.  [default: a generated workload]")
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True, help="For its tokenizer.")
@click.option("--requests", default=900, show_default=True, help="The first so many of the trace are sent.")
@click.option("--speedup", default=14.0, show_default=True, help="Of the trace, and of the servers alike.")
def main(path: Path | None, model: str, requests: int, speedup: float) -> None:
    if missing := [program for program in ("vllm-router", "smg") if not shutil.which(program)]:
        raise click.ClickException(f"{' and '.join(missing)} must be on PATH; pip can install them")
    try:
        trace = read_trace(path) if path else generate_trace(0)
    except TraceError as error:
        raise click.ClickException(str(error)) from None
    ports = free_ports(3 * WORKERS)
    servers, results = [StandIn(*ports[number::WORKERS]) for number in range(WORKERS)], []
    with running({server.url: stand_in_command(model, server, speedup) for server in servers}):
        port, metrics_port = free_ports(2)
        url = f"http://{HOST}:{port}"
        for seed, (name, command) in enumerate(router_commands(model, servers, port, metrics_port).items()):
            with running({url: command}):
                results.append(measure(name, url, trace, requests, speedup, seed))
    print(format_results("router", results))
    ours, *theirs = results
    best = min(theirs, key=lambda result: result.ttft_mean_seconds)
    ratio = ours.ttft_mean_seconds / best.ttft_mean_seconds
    verdict = "met" if ratio < 1 else "MISSED"
    print(f"mean time to first token: {ratio:.2f}x that of {best.policy}, target under 1x: {verdict}")
    sys.exit(0 if ratio < 1 else 1)


if __name__ == "__main__":
    main()
