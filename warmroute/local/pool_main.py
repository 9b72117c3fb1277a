"""The process that drives Ray, which keeps Ray's imports, threads and signal handlers out of the router's.

Its arguments are `start FOLDER` or `join ADDRESS`. Its one order comes on standard input, so that no secret shows in
its arguments, and it runs until that closes.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict
from functools import partial

import msgspec
import psutil

from warmroute.local.pool_messages import Connected, Failed, Joined, Launched, Order, PoolEvent, Scale, Scaled
from warmroute_host.memory import free_memory_bytes
from warmroute_proto.errors import StartError, one_line
from warmroute_workers.config import PoolConfig
from warmroute_workers.ray_pool.connect import local_ray, remote_ray
from warmroute_workers.ray_pool.plan import plan_pool

_Emit = Callable[[PoolEvent], None]


def main() -> None:
    events = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Ray prints what its actors print.

    def emit(event: PoolEvent) -> None:
        with suppress(BrokenPipeError):  # The parent is gone, which standard input shows too.
            os.write(events, msgspec.json.encode(event) + b"\n")

    _report_failure(partial(_run, emit, *sys.argv[1:]), emit)


def _run(emit: _Emit, mode: str, place: str) -> None:
    is_private = mode == "start"
    # Joining can block inside Ray, where nothing would notice that the parent has given up.
    inbox = _Inbox(exits_if_empty=not is_private)
    with local_ray(place) if is_private else remote_ray(place) as host:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # Ray's own handler prints a stack dump.
        if host:
            emit(Connected(host))
        order = inbox.order.result()
        if isinstance(order, Scale):
            _in_background(partial(_scale, order, emit), emit)
            inbox.closed.wait()
        elif order:
            _serve(order.config, emit, inbox.closed, is_private=is_private)


def _serve(config: PoolConfig, emit: _Emit, closed: threading.Event, *, is_private: bool) -> None:
    from warmroute_workers.ray_pool.pool import WorkerPool, usable_local_gpus
    from warmroute_workers.ray_pool.scaling import ScalablePool

    pool = WorkerPool(config.log_format, names_nodes=not is_private)

    def work() -> None:
        if scalable := None if is_private else ScalablePool(pool, config.worker):
            planned = scalable.plan_growth(config.workers)
        else:
            uses_torch = not config.worker.engine.simulated and config.worker.engine.device != "cpu"
            gpus = usable_local_gpus() if uses_torch else 0
            planned = plan_pool(config, gpus, _count_cores(), free_memory_bytes() / 2**30)
        emit(Launched(len(planned)))
        for member in pool.add(planned):
            emit(Joined(member))
        if scalable:
            scalable.take_orders(lambda member: emit(Joined(member)))

    _in_background(work, emit)
    try:
        closed.wait()
    finally:
        pool.leave()


def _scale(order: Scale, emit: _Emit) -> None:
    from warmroute_workers.ray_pool.scaling import order_size

    emit(Scaled(**asdict(order_size(order.cluster, order.workers, order.drain_seconds))))


class _Inbox:
    """Reads standard input on a thread of its own."""

    def __init__(self, *, exits_if_empty: bool) -> None:
        self.order: Future[Order | None] = Future()
        self.closed = threading.Event()
        threading.Thread(target=self._read, args=(exits_if_empty,), daemon=True).start()

    def _read(self, exits_if_empty: bool) -> None:
        with open(sys.stdin.fileno(), "rb", closefd=False) as pipe:  # Python locks `sys.stdin` when it exits.
            line = pipe.readline()
            if not line and exits_if_empty:
                os._exit(0)
            self.order.set_result(msgspec.json.decode(line, type=Order) if line else None)
            pipe.read()
        self.closed.set()


def _in_background(work: Callable[[], None], emit: _Emit) -> None:
    """Loading and draining take minutes, and the main thread must be free to stop."""
    threading.Thread(target=_report_failure, args=(work, emit), daemon=True).start()


def _report_failure(work: Callable[[], None], emit: _Emit) -> None:
    try:
        work()
    except StartError as error:
        emit(Failed(str(error)))
    except Exception as error:
        emit(Failed(f"Ray failed: {one_line(error)}"))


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
