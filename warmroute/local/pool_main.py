"""The process that drives Ray, which keeps Ray's imports, threads and signal handlers out of the router's.

It reads a PoolConfig from standard input, so that no secret shows in its arguments, and runs until that closes.
"""

import os
import select
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

import msgspec
import psutil

from warmroute.local.pool_events import Failed, Joined, Launched, PoolEvent
from warmroute_proto.errors import StartError, one_line
from warmroute_workers.config import PoolConfig
from warmroute_workers.local_ray import local_ray

_POLL_SECONDS = 0.1


def main() -> None:
    events = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Ray prints what its actors print.

    def emit(event: PoolEvent) -> None:
        with suppress(BrokenPipeError):  # The parent is gone, which standard input shows too.
            os.write(events, msgspec.json.encode(event) + b"\n")

    if line := sys.stdin.buffer.readline():
        try:
            _run(msgspec.json.decode(line, type=PoolConfig), emit)
        except StartError as error:
            emit(Failed(str(error)))
        except Exception as error:
            emit(Failed(f"Ray failed: {one_line(error)}"))


def _run(config: PoolConfig, emit: Callable[[PoolEvent], None]) -> None:
    cores = _count_cores()
    with local_ray(folder=sys.argv[1]):
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # Ray's own handler prints a stack dump.
        from warmroute_workers.pool import WorkerPool

        pool = WorkerPool(config, cores)
        emit(Launched(pool.starting))
        try:
            while pool.starting and not select.select([sys.stdin], [], [], 0)[0]:
                if member := pool.next_started(_POLL_SECONDS):
                    emit(Joined(member))
            sys.stdin.buffer.read()
        finally:
            pool.leave()


def _count_cores() -> int:
    """Physical cores, since matrix products gain nothing from hyperthreads, within any container limit."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as limit:
        quota, period = map(int, limit.read().split())
        cores = min(cores, max(1, quota // period))
    return cores


if __name__ == "__main__":
    main()
