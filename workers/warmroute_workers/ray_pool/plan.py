"""How many workers a machine or a Ray cluster gets, and each one's part of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from warmroute_proto.errors import StartError
from warmroute_workers.config import PoolConfig, WorkerConfig

_DEFAULT_CPU_WORKERS = 2
"""The fewest that leave a router a choice. More would each hold another copy of the weights."""


@dataclass(frozen=True)
class PlannedWorker:
    config: WorkerConfig
    gpus: float
    """What to ask of Ray, which then shows the worker just that GPU."""
    cpus: int = 0


@dataclass(frozen=True)
class Node:
    """One machine of a Ray cluster, with the resources that it offers."""

    node_id: str
    address: str
    gpus: int
    cpus: int


def plan_pool(pool: PoolConfig, gpus: int, cores: int, free_gib: float) -> list[PlannedWorker]:
    """One worker per GPU, else workers that split the cores. More workers than GPUs share them evenly."""
    engine = pool.worker.engine
    if engine.simulated or engine.device == "cpu":
        gpus = 0
    elif engine.device == "cuda" and not gpus:
        raise StartError("--device cuda: torch sees no GPU on this machine")
    count = pool.workers or gpus or _DEFAULT_CPU_WORKERS
    if gpus and count > gpus and count % gpus:  # Ray fills one GPU after another, which would leave some idle.
        raise StartError(f"--workers {count} cannot share {gpus} GPUs evenly")
    if not engine.simulated and count * engine.host_cache_gib > free_gib:
        wanted = f"--host-cache-gib {engine.host_cache_gib:g} for each of {count} workers"
        raise StartError(f"{wanted} is more than the {free_gib:.1f} GiB that are free")
    per_device = math.ceil(count / gpus) if gpus else count
    engine = replace(
        engine, device="cuda" if gpus else "cpu", memory_share=1 / per_device, threads=max(1, cores // count)
    )
    # Ray counts in ten-thousandths, and shares that were rounded up would not fit.
    gpu_share = math.floor(10_000 / per_device) / 10_000 if gpus else 0
    return [
        PlannedWorker(replace(pool.worker, engine=engine, name=f"worker-{number}"), gpu_share)
        for number in range(count)
    ]


@dataclass(frozen=True)
class ClusterPlan:
    """On a Ray cluster that others may share, a worker takes one whole GPU, or else one CPU."""

    pattern: WorkerConfig
    resource: str
    nodes: tuple[Node, ...]
    """Those that have the resource. A lost worker may come back on any of them."""

    def count(self, wanted: int | None, running: int, free: int) -> int:
        """The pool's size, given how much of the resource is free. Raises StartError."""
        on_gpus = self.resource == "GPU"
        count = wanted or (max(free, 1) if on_gpus else _DEFAULT_CPU_WORKERS)
        if count > running + free:
            nodes = ", ".join(f"{node.address} has {node.gpus if on_gpus else node.cpus}" for node in self.nodes)
            raise StartError(
                f"too few {self.resource}s: {count - running} more needed, one for each worker, "
                f"but the Ray cluster has {free} free ({nodes or 'no node has any'})"
            )
        return count

    def worker(self, number: int, count: int) -> PlannedWorker:
        on_gpus = self.resource == "GPU"
        per_node = math.ceil(count / len(self.nodes))
        engine = replace(
            self.pattern.engine,
            device="cuda" if on_gpus else "cpu",
            memory_share=1 if on_gpus else 1 / per_node,
            threads=max(1, min(node.cpus for node in self.nodes) // per_node),
        )
        return PlannedWorker(replace(self.pattern, engine=engine, name=f"worker-{number}"), int(on_gpus), 1 - on_gpus)


def plan_cluster(pattern: WorkerConfig, nodes: Sequence[Node]) -> ClusterPlan:
    """Simulated workers take GPUs too, so that they rehearse the real placement."""
    device = pattern.engine.device
    if device == "cuda" or (device == "auto" and any(node.gpus for node in nodes)):
        return ClusterPlan(pattern, "GPU", tuple(node for node in nodes if node.gpus))
    return ClusterPlan(pattern, "CPU", tuple(node for node in nodes if node.cpus))
