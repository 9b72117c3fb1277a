"""What the live benchmarks share: real programs on loopback, stand-in vLLM servers, and verdicts."""

import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import click
import psutil

from tests.support.ports import free_port

HOST, NAME = "127.0.0.1", "stand-in"
KEY = "bench"
"""Every caller sends it, for the routers that ask for one."""
_START_SECONDS = 90
_PROCESS_CLOCK = 2
"""The low bits of the clock ids that C's `clock_getcpuclockid` gives."""


class StandIn(NamedTuple):
    port: int
    events_port: int
    replay_port: int

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def command(self, model: str, **settings: object) -> list[str]:
        flags = as_flags(host=HOST, served_model_name=NAME, **self._asdict(), **settings)
        return [sys.executable, "-m", "warmroute.lab.stand_in", model, *flags]


def plan_stand_ins(count: int) -> list[StandIn]:
    return [StandIn(free_port(), free_port(), free_port()) for _ in range(count)]


def as_flags(**values: object) -> list[str]:
    return [word for name, value in values.items() for word in (f"--{name.replace('_', '-')}", str(value))]


def peer_flags(servers: Sequence[StandIn], port: int, metrics_port: int) -> list[str]:
    """Those that vllm-router and smg have in common."""
    return [
        *as_flags(host=HOST, port=port, prometheus_host=HOST, prometheus_port=metrics_port),
        *as_flags(worker_startup_check_interval=1, log_level="error"),
        *("--worker-urls", *(server.url for server in servers)),
    ]


def kv_aware_flags(servers: Sequence[StandIn], block_tokens: int) -> list[str]:
    """vllm-router's exact mode."""
    flags = as_flags(policy="kv_aware", kv_event_model=NAME, kv_event_block_size=block_tokens)
    for server in servers:
        flags += ["--kv-event-source", f"{server.url}=tcp://{HOST}:{server.events_port}"]
        flags += ["--kv-event-replay-source", f"{server.url}=tcp://{HOST}:{server.replay_port}"]
    return flags


@contextmanager
def running(commands: Sequence[list[str]], urls: Sequence[str]) -> Iterator[list[int]]:
    """Start each command, wait until each URL completes a prompt, and give the process ids."""
    with ExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryFile("w+"))
        processes = [subprocess.Popen(command, stdout=log, stderr=log) for command in commands]
        stack.callback(_stop, processes)
        deadline = time.monotonic() + _START_SECONDS
        while not all(map(_completes, urls)):
            if time.monotonic() > deadline or any(process.poll() is not None for process in processes):
                log.seek(0)
                raise click.ClickException(f"{', '.join(urls)} did not start:\n{log.read()[-2000:]}")
            time.sleep(0.3)
        yield [process.pid for process in processes]


def cpu_seconds(*pids: int) -> float:
    """Of all their threads, also those that have ended. Linux has such a clock for each process."""
    return sum(time.clock_gettime(~pid << 3 | _PROCESS_CLOCK) for pid in pids)


def process_tree(pid: int) -> list[psutil.Process]:
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def verdict(
    label: str, figures: Sequence[float], target: float, unit: str = "x", *, at_least: bool = False, digits: int = 2
) -> bool:
    """Print the median of some rounds, with their spread, against an upper bound or, with `at_least`, a lower one."""
    figure = statistics.median(figures)
    spread = f" ({min(figures):.{digits}f} to {max(figures):.{digits}f})" if len(figures) > 1 else ""
    bound, is_met = ("at least", figure >= target) if at_least else ("at most", figure <= target)
    outcome = "met" if is_met else "MISSED"
    print(f"{label}: {figure:.{digits}f}{unit}{spread}, target {bound} {target:g}{unit}: {outcome}", flush=True)
    return is_met


def _stop(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        process.terminate()
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        process.kill()
        process.wait()


def _completes(url: str) -> bool:
    body = f'{{"model": "{NAME}", "prompt": "Hello", "max_tokens": 1}}'.encode()
    request = urllib.request.Request(
        f"{url}/v1/completions", body, {"Content-Type": "application/json", "x-api-key": KEY}
    )
    with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=5):
        return True
    return False
