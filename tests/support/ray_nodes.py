"""A Ray cluster of several nodes on loopback, in a process of its own, since Ray's settings precede its import."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import psutil

from warmroute.local.child import _kill_session
from warmroute_workers.ray_pool.connect import keep_ray_private, ray_folder


class RayNodes:
    def __init__(self, process):
        self._process = process
        head = self._read()
        self.address = head["address"]
        self.env = head["env"]
        """What a process needs to join."""

    def add(self, gpus, env=None):
        """Returns the node's raylet, which is the parent of its actors. Nothing checks that the GPUs exist."""
        return psutil.Process(self._call(gpus=gpus, env=env or {}))

    def remove(self, raylet):
        self._call(remove=raylet.pid)

    def _call(self, **order):
        print(json.dumps(order), file=self._process.stdin, flush=True)
        return self._read()

    def _read(self):
        return json.loads(self._process.stdout.readline())


@contextmanager
def ray_nodes():
    """Starts with a head that has no resources."""
    with ray_folder() as folder:
        command = [sys.executable, "-m", __name__, folder]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=Path(__file__).parents[2], start_new_session=True, **pipes) as process:
            try:
                yield RayNodes(process)
            finally:
                while _kill_session(process.pid):
                    pass


def _serve(folder):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    os.environ["RAY_TMPDIR"] = folder  # Or `ray.init("auto")` elsewhere on the machine would find this cluster.
    Path(folder, "ray").mkdir()
    keep_ray_private()
    from ray.cluster_utils import Cluster

    small = {
        "node_ip_address": "127.0.0.1",  # With any other, even on loopback, Ray listens on every interface.
        "num_cpus": 0,
        "resources": {"TPU": 0},
        "object_store_memory": 80 * 2**20,
        "include_dashboard": False,
    }
    quick_to_notice_a_loss = {
        "health_check_initial_delay_ms": 0,
        "health_check_period_ms": 500,
        "health_check_failure_threshold": 3,
    }
    cluster, nodes = Cluster(), {}
    cluster.add_node(temp_dir=folder, _system_config=quick_to_notice_a_loss, **small)
    names = ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_TMPDIR")
    print(json.dumps({"address": cluster.address, "env": {name: os.environ[name] for name in names}}), file=answers)
    for order in map(json.loads, sys.stdin):
        if pid := order.get("remove"):
            cluster.remove_node(nodes.pop(pid), allow_graceful=False)
        else:
            with mock.patch.dict(os.environ, order["env"]):
                node = cluster.add_node(num_gpus=order["gpus"], **small)
            nodes[pid := node.all_processes["raylet"][0].process.pid] = node
        print(pid, file=answers)


if __name__ == "__main__":
    _serve(sys.argv[1])
