"""What the nodes of a Ray cluster offer, and whether they can run a worker."""

import time
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from warmroute_proto.errors import StartError, one_line
from warmroute_workers.config import EngineConfig
from warmroute_workers.ray_pool.plan import Node

_CHECK_SECONDS = 120.0
_SETTLE_SECONDS = 2.0
_POLL_SECONDS = 0.1


def live_nodes() -> list[Node]:
    return [
        Node(node["NodeID"], node["NodeManagerAddress"], *(int(node["Resources"].get(r, 0)) for r in ("GPU", "CPU")))
        for node in ray.nodes()
        if node["Alive"]
    ]


def count_free(resource: str, hoped_for: int) -> int:
    """Ray's count lags behind actors that have just ended, so a low one gets a moment to rise."""
    deadline = time.monotonic() + _SETTLE_SECONDS
    while (free := int(ray.available_resources().get(resource, 0))) < hoped_for and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return free


def check_nodes(nodes: Sequence[Node], engine: EngineConfig) -> None:
    """Raises StartError, naming each node that lacks the package or the model."""

    # Ray sends a nested function as code, so it also runs where this package is missing.
    def find_fault(wanted_version: str, model: str, needs_weights: bool) -> str:
        import os
        import sys
        from importlib.metadata import version

        try:
            from warmroute_host.checkpoint import Checkpoint
            from warmroute_proto.errors import StartError

            if (found := version("warmroute")) != wanted_version:
                return f"it has warmroute {found}, not {wanted_version}"
        except ImportError as error:
            return f"warmroute is not installed for {sys.executable} ({error})"
        try:
            # Only a node that gets a worker downloads the weights of a hub model.
            Checkpoint.open(model, weights=needs_weights and os.path.isdir(os.path.expanduser(model)))
        except StartError as error:
            return str(error)
        return ""

    task: Any = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(find_fault)
    arguments = version("warmroute"), engine.model, not engine.simulated
    checks = [task.options(scheduling_strategy=on_node(node.node_id)).remote(*arguments) for node in nodes]
    deadline, faults = time.monotonic() + _CHECK_SECONDS, []
    for node, check in zip(nodes, checks, strict=True):
        try:
            fault = ray.get(check, timeout=max(0, deadline - time.monotonic()))
        except RayError as error:
            fault = f"it did not pass a check: {one_line(error)}"
        if fault:
            faults.append(f"node {node.address}: {fault}")
    if faults:
        raise StartError("; ".join(faults))


def on_node(node_id: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node_id, soft=False)
