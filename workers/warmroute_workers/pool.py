"""Workers as Ray actors. Ray places and restarts them; requests never pass through it."""

import asyncio
import logging
import os
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import ray
import uvloop
from ray.exceptions import RayError

from warmroute_index.members import Member
from warmroute_proto.errors import StartError, one_line
from warmroute_workers.config import PoolConfig, WorkerConfig
from warmroute_workers.pool_plan import plan_pool
from warmroute_workers.worker import run_worker

logger = logging.getLogger(__name__)

_LEAVE_SECONDS = 3.0


class WorkerActor:
    """Starts serving when it is made, so an actor that Ray restarts joins again by itself."""

    def __init__(self, config: WorkerConfig) -> None:
        self._outcome: Future[Member | str] = Future()
        self._stop: Future[None] = Future()
        self._thread = threading.Thread(target=lambda: uvloop.run(self._serve(config)), daemon=True)
        self._thread.start()

    def outcome(self) -> Member | str:
        """Wait for the worker's record, or for the reason why it cannot start."""
        return self._outcome.result()

    def leave(self) -> None:
        self._stop.set_result(None)
        self._thread.join()

    async def _serve(self, config: WorkerConfig) -> None:
        try:
            async with run_worker(config) as worker:
                self._outcome.set_result(worker.member)
                await next(asyncio.as_completed([worker.watch(), asyncio.wrap_future(self._stop)]))
        except StartError as error:
            if not ray.get_runtime_context().was_current_actor_reconstructed:
                self._outcome.set_result(str(error))
                return
            logger.error("%s cannot start again: %s", config.name, error)
            await asyncio.sleep(_LEAVE_SECONDS)
            os._exit(1)
        except Exception:
            logger.exception("%s crashed", config.name)
            os._exit(1)


class WorkerPool:
    """Needs a Ray instance."""

    def __init__(self, config: PoolConfig, cores: int) -> None:
        """Raises StartError."""
        uses_torch = not config.worker.engine.simulated and config.worker.engine.device != "cpu"
        self._starting: dict[ray.ObjectRef[Member | str], tuple[str | None, Any]] = {}
        self._serving: list[Any] = []
        for planned in plan_pool(config, _usable_gpus() if uses_torch else 0, cores):
            options = ray.remote(num_cpus=0, num_gpus=planned.gpus, max_restarts=-1)
            actor: Any = options(WorkerActor).remote(planned.config)
            self._starting[actor.outcome.remote()] = planned.config.name, actor

    @property
    def starting(self) -> int:
        return len(self._starting)

    def next_started(self, wait_seconds: float) -> Member | None:
        """The next worker to have joined the cluster, if one does in time. Raises StartError."""
        for reference in ray.wait(list(self._starting), timeout=wait_seconds)[0]:
            name, actor = self._starting.pop(reference)
            try:
                outcome: Member | str = ray.get(reference)
            except RayError as error:
                raise StartError(f"{name} died while starting, perhaps for lack of memory: {one_line(error)}") from None
            if isinstance(outcome, str):
                raise StartError(outcome)
            self._serving.append(actor)
            return outcome
        return None

    def leave(self) -> None:
        """Give the workers a moment to take themselves out of the index."""
        with suppress(RayError):
            ray.get([actor.leave.remote() for actor in self._serving], timeout=_LEAVE_SECONDS)


def _usable_gpus() -> int:
    """Ray counts the machine's GPUs, but a CPU build of torch can use none of them."""
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if gpus:
        import torch

        return gpus if torch.cuda.is_available() else 0
    return 0
