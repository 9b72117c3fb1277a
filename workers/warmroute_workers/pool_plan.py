"""How many workers a machine gets, and each one's part of it."""

import math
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


def plan_pool(pool: PoolConfig, gpus: int, cores: int) -> list[PlannedWorker]:
    """One worker per GPU, else workers that split the cores. More workers than GPUs share them evenly."""
    engine = pool.worker.engine
    if engine.simulated or engine.device == "cpu":
        gpus = 0
    elif engine.device == "cuda" and not gpus:
        raise StartError("--device cuda: torch sees no GPU on this machine")
    count = pool.workers or gpus or _DEFAULT_CPU_WORKERS
    if gpus and count > gpus and count % gpus:  # Ray fills one GPU after another, which would leave some idle.
        raise StartError(f"--workers {count} cannot share {gpus} GPUs evenly")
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
