"""Workers as Ray actors. Ray places and restarts them; requests never pass through it."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError

from warmroute_index.members import Member
from warmroute_proto.errors import StartError, one_line
from warmroute_workers.ray_pool.actor import WorkerActor
from warmroute_workers.ray_pool.plan import PlannedWorker

_LEAVE_SECONDS = 3.0
_PLACE_SECONDS = 120.0
_ANSWER_SECONDS = 2.0


class WorkerPool:
    """Needs a Ray instance. The actors end with this process."""

    def __init__(self, log_format: str, *, names_nodes: bool) -> None:
        self._log_format = log_format
        self._names_nodes = names_nodes
        self._actors: dict[str, Any] = {}

    def __len__(self) -> int:
        return len(self._actors)

    def unused_numbers(self) -> Iterator[int]:
        return (number for number in itertools.count() if f"worker-{number}" not in self._actors)

    def add(self, workers: Iterable[PlannedWorker]) -> Iterator[Member]:
        """Yields each worker as it joins. Raises StartError, and then keeps none of those that had not."""
        starting = {worker.config.name or "": self._launch(worker) for worker in workers}
        try:
            hosts = self._wait_for_places(starting)
            outcomes = {actor.outcome.remote(): name for name, actor in starting.items()}
            while outcomes:
                reference = ray.wait(list(outcomes))[0][0]
                name = outcomes.pop(reference)
                outcome: Member | str = _get_while_starting(name, reference)
                if isinstance(outcome, str):
                    raise StartError(f"{name} on node {hosts[name]}: {outcome}" if self._names_nodes else outcome)
                self._actors[name] = starting.pop(name)
                yield outcome
        finally:
            for actor in starting.values():
                ray.kill(actor)

    def remove(self, count: int, drain_seconds: float) -> None:
        """Workers that lost their node and found no other go first, then the newest."""
        outcomes = {name: actor.outcome.remote() for name, actor in reversed(self._actors.items())}
        ray.wait(list(outcomes.values()), num_returns=len(outcomes), timeout=_ANSWER_SECONDS)
        serving = {name for name, outcome in outcomes.items() if _has_value(outcome)}
        leaving = sorted(outcomes, key=serving.__contains__)[:count]
        self._dismiss([name for name in leaving if name in serving], drain_seconds)
        for name in leaving:
            ray.kill(self._actors.pop(name))

    def leave(self) -> None:
        """Give the workers a moment to take themselves out of the index."""
        self._dismiss(list(self._actors), 0)

    def _dismiss(self, names: Sequence[str], drain_seconds: float) -> None:
        if calls := [self._actors[name].leave.remote(drain_seconds) for name in names]:
            ray.wait(calls, num_returns=len(calls), timeout=drain_seconds + _LEAVE_SECONDS)

    def _launch(self, worker: PlannedWorker) -> Any:
        options = ray.remote(num_cpus=worker.cpus, num_gpus=worker.gpus, max_restarts=-1, scheduling_strategy="SPREAD")
        return options(WorkerActor).remote(worker.config, self._log_format)

    def _wait_for_places(self, actors: dict[str, Any]) -> dict[str, str]:
        """Ray would wait for ever for a GPU that another job has just taken."""
        deadline, hosts = time.monotonic() + _PLACE_SECONDS, {}
        for name, reference in [(name, actor.host.remote()) for name, actor in actors.items()]:
            if not ray.wait([reference], timeout=max(0, deadline - time.monotonic()))[0]:
                raise StartError(f"Ray found no node with room for {name} in {_PLACE_SECONDS:.0f} s")
            hosts[name] = _get_while_starting(name, reference)
        return hosts


def usable_local_gpus() -> int:
    """Ray counts the machine's GPUs, but a CPU build of torch can use none of them. Raises StartError."""
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if gpus:
        from warmroute_workers.engine.device import has_gpu

        return gpus if has_gpu() else 0
    return 0


def _get_while_starting(name: str, reference: Any) -> Any:
    try:
        return ray.get(reference)
    except RayError as error:
        raise StartError(f"{name} died while starting, perhaps for lack of memory: {one_line(error)}") from None


def _has_value(reference: Any) -> bool:
    with suppress(RayError):
        ray.get(reference, timeout=0)
        return True
    return False
