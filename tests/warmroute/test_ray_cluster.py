"""`serve --ray` and `scale`, on a real Ray cluster whose GPUs are pretended."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from tests.support.cluster import GREEDY, prompt
from tests.support.commands import FREE_PORTS, Command, run
from tests.support.models import write_description
from tests.support.ports import free_port
from tests.support.ray_nodes import ray_nodes
from tests.support.waiting import block_until
from warmroute import Client

MODEL = "~/model"
"""Each process finds it under its own HOME, so a node can lack it."""
TOKENS = 150


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    (folder / "model").mkdir()
    write_description(folder / "model")
    return {"HOME": str(folder)}


@pytest.fixture(scope="module")
def ray():
    with ray_nodes() as nodes:
        yield nodes


def serve(ray, home, *flags):
    return Command("serve", MODEL, "--simulated", "--ray", ray.address, *flags, *FREE_PORTS, env=ray.env | home)


def workers_on(raylet, client):
    actors = {actor.pid for actor in raylet.children()}
    ports = {str(c.laddr.port) for c in psutil.net_connections("tcp") if c.pid in actors and c.status == "LISTEN"}
    return {worker.name for worker in client.status().workers if worker.address.rpartition(":")[2] in ports}


@contextmanager
def load(client):
    """Keeps every worker busy, and fails if a request does. Yields the names of the workers that have served."""
    served, stop = set(), threading.Event()

    def call_again_and_again(label):
        while not stop.is_set():
            label += 4
            usage = client.generate(prompt(label % 1000, 40), max_tokens=TOKENS, **GREEDY).usage
            assert usage.completion_tokens == TOKENS
            served.add(usage.prompts[0].worker)

    with ThreadPoolExecutor() as threads:
        callers = [threads.submit(call_again_and_again, label) for label in range(4)]
        try:
            yield served
        finally:
            stop.set()
        for caller in callers:
            caller.result()


def test_a_pool_spans_two_nodes_scales_under_load_and_outlives_a_node(ray, home):
    first, second = ray.add(gpus=2, env=home), ray.add(gpus=2, env=home)

    def scale(workers):
        return run("scale", workers, "--ray", ray.address, "--json", env=ray.env)

    with serve(ray, home, "--workers", 2) as serving, Client(serving.grpc_address()) as client:
        assert [len(workers_on(node, client)) for node in (first, second)] == [1, 1]
        cold, warm = (client.generate(prompt(1001, 40), max_tokens=1).usage.prompts[0] for _ in range(2))
        assert (cold.cached_tokens, warm.cached_tokens, warm.predicted_cached_tokens) == (0, 32, 32)
        with load(client) as served:
            block_until(lambda: served == {"worker-0", "worker-1"})

            assert json.loads(scale(3).stdout) == {"cluster": MODEL, "workers_before": 2, "workers": 3}
            block_until(lambda: "worker-2" in served)
            refused = scale(5)
            assert refused.returncode == 1
            assert "too few GPUs: 2 more needed" in refused.stderr

            assert json.loads(scale(2).stdout)["workers"] == 2
            block_until(lambda: {worker.name for worker in client.status().workers} == {"worker-0", "worker-1"})

            ray.remove(second)
            block_until(lambda: len(client.status().workers) == 1)
            block_until(lambda: len(client.status().workers) == 2, seconds=90)
            assert workers_on(first, client) == {"worker-0", "worker-1"}
            served.clear()
            block_until(lambda: served == {"worker-0", "worker-1"})
        assert "Traceback" not in serving.stderr
        actors = [actor for actor in first.children() if "WorkerActor" in " ".join(actor.cmdline())]
        assert len(actors) == 2
    block_until(lambda: not any(actor.is_running() for actor in actors))
    ray.remove(first)


def test_nodes_without_the_package_or_the_model_are_named(ray, home, tmp_path):
    (tmp_path / "warmroute_proto.py").write_text("raise ModuleNotFoundError('No module named warmroute_proto')")
    nodes = [ray.add(gpus=1, env=home | {"PYTHONPATH": str(tmp_path)}), ray.add(gpus=1, env={"HOME": str(tmp_path)})]
    with serve(ray, home) as serving:
        assert serving.wait() == 1
        error = serving.stderr.splitlines()[-1]
    assert "node 127.0.0.1: warmroute is not installed" in error
    assert f"node 127.0.0.1: model folder '{MODEL}' does not exist" in error
    for node in nodes:
        ray.remove(node)


@pytest.mark.parametrize(
    ("address", "cause"),
    [(f"127.0.0.1:{free_port()}", "no Ray cluster answers"), ("ray://127.0.0.1:1", "HOST:PORT")],
    ids=["closed", "client"],
)
def test_an_address_without_a_cluster_is_one_line(address, cause):
    result = run("scale", 2, "--ray", address)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert cause in result.stderr


def test_a_drain_time_that_is_no_number_never_reaches_the_pool():
    result = run("scale", 1, "--ray", f"127.0.0.1:{free_port()}", "--drain-seconds", "nan")
    assert (result.returncode, "not a number" in result.stderr) == (2, True)
