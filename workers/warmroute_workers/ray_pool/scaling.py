"""A pool on a Ray cluster, and how `scale` reaches it.

The process that made the pool owns its actors and does all resizing, one order at a time. It takes orders from a
desk: a small actor that is named after the warmroute cluster. So an order is carried out even if `scale` is stopped.
"""

import asyncio
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError

from warmroute_index.members import Member
from warmroute_proto.errors import StartError, one_line
from warmroute_workers.config import WorkerConfig
from warmroute_workers.ray_pool.nodes import check_nodes, count_free, live_nodes, on_node
from warmroute_workers.ray_pool.plan import PlannedWorker, plan_cluster
from warmroute_workers.ray_pool.pool import WorkerPool

_NAMESPACE = "warmroute"


@dataclass(frozen=True)
class Resized:
    cluster: str
    workers_before: int
    workers: int


class ScaleDesk:
    def __init__(self) -> None:
        self._orders: asyncio.Queue[tuple[int, float]] = asyncio.Queue()
        self._answers: asyncio.Queue[asyncio.Future[Resized | str]] = asyncio.Queue()

    async def order(self, workers: int, drain_seconds: float) -> Resized | str:
        """The outcome, or why the pool cannot have that size."""
        answer: asyncio.Future[Resized | str] = asyncio.Future()
        self._orders.put_nowait((workers, drain_seconds))
        self._answers.put_nowait(answer)
        return await answer

    async def next_order(self) -> tuple[int, float]:
        return await self._orders.get()

    async def answer(self, outcome: Resized | str) -> None:
        if not self._answers.empty():  # It is empty if Ray has restarted the desk.
            self._answers.get_nowait().set_result(outcome)


class ScalablePool:
    def __init__(self, pool: WorkerPool, pattern: WorkerConfig) -> None:
        """Raises StartError."""
        self._pool = pool
        self._pattern = pattern
        here = on_node(ray.get_runtime_context().get_node_id())
        desk: Any = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(ScaleDesk)
        try:
            self._desk = desk.options(name=pattern.cluster, namespace=_NAMESPACE, scheduling_strategy=here).remote()
        except ValueError:
            raise StartError(
                f"this Ray cluster already has a pool for {pattern.cluster!r}: "
                "resize it with `warmroute scale`, or give another --cluster"
            ) from None

    def plan_growth(self, workers: int | None) -> list[PlannedWorker]:
        """Raises StartError."""
        plan, running = plan_cluster(self._pattern, live_nodes()), len(self._pool)
        count = plan.count(workers, running, count_free(plan.resource, (workers or 1) - running))
        check_nodes(plan.nodes, self._pattern.engine)
        return [plan.worker(number, count) for number in itertools.islice(self._pool.unused_numbers(), count - running)]

    def take_orders(self, on_joined: Callable[[Member], None]) -> None:
        """Runs for as long as the process does."""
        while True:
            workers, drain_seconds = ray.get(self._desk.next_order.remote())
            outcome: Resized | str = Resized(self._pattern.cluster, len(self._pool), workers)
            try:
                for member in self._resize(workers, drain_seconds):
                    on_joined(member)
            except StartError as error:
                outcome = f"{error}; the pool's size is {len(self._pool)}"
            self._desk.answer.remote(outcome)

    def _resize(self, workers: int, drain_seconds: float) -> Iterator[Member]:
        if workers > len(self._pool):
            yield from self._pool.add(self.plan_growth(workers))
        elif workers < len(self._pool):
            self._pool.remove(len(self._pool) - workers, drain_seconds)


def order_size(cluster: str | None, workers: int, drain_seconds: float) -> Resized:
    """Returns once the new workers serve, or the old ones have drained. Raises StartError."""
    actors: list[Any] = ray.util.list_named_actors(all_namespaces=True)
    clusters = sorted(actor["name"] for actor in actors if actor["namespace"] == _NAMESPACE)
    if not clusters:
        raise StartError("this Ray cluster has no pool: start one with `warmroute serve MODEL --ray ADDRESS`")
    if cluster not in clusters and (cluster is not None or len(clusters) > 1):
        raise StartError(f"give --cluster as one of the pools on this Ray cluster: {', '.join(map(repr, clusters))}")
    try:
        desk: Any = ray.get_actor(cluster or clusters[0], _NAMESPACE)
        outcome: Resized | str = ray.get(desk.order.remote(workers, drain_seconds))
    except (RayError, ValueError) as error:
        raise StartError(f"the pool ended before it had that size: {one_line(error)}") from None
    if isinstance(outcome, str):
        raise StartError(outcome)
    return outcome
