"""Shared fixtures. Redis is imported only where it is used, since `make test-gpu` runs without it."""

import os

import pytest

from tests.support.models import write_description

# On small tensors, torch's threads only spin while they wait for a core that another test's process has.
os.environ.setdefault("OMP_NUM_THREADS", "1")


SLOWEST_FILES = ("test_serve", "test_real_model", "test_hybrid_models", "test_ray_cluster", "test_fault_run")
SLOWEST_FILES += ("test_openai_tools", "test_install", "test_loopback")


def pytest_collection_modifyitems(items):
    """A slow file that came last would leave the other process idle."""
    items.sort(key=lambda item: item.path.stem not in SLOWEST_FILES)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the engine's tests run")
    parser.addoption("--fail-on-skip", action="store_true", help="count a skipped test as failed")
    parser.addoption("--fault-seed", type=int, default=0, help="for the fault run")
    parser.addoption("--faults", type=int, default=6, help="how many the fault run injects, at least")
    parser.addoption("--fault-requests", type=int, default=300, help="how many the fault run sends, at least")
    parser.addoption("--fuzz-seed", type=int, default=0, help="for the parsers' fuzzing")
    parser.addoption("--fuzz-seconds", type=float, default=0, help="how long each parser is fuzzed, at least")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--fail-on-skip"):
        report.outcome, report.longrepr = "failed", report.longrepr[-1]
    return report


@pytest.fixture(scope="session")
def toy_model(tmp_path_factory):
    """A config and a tokenizer without weights, for simulated workers."""
    return write_description(tmp_path_factory.mktemp("toy-model"))


@pytest.fixture
def redis_server():
    from tests.support.redis_process import RedisProcess

    with RedisProcess() as server:
        yield server


@pytest.fixture
async def cluster(redis_server, toy_model):
    """An empty cluster in this process, on real Redis and sockets. Tests add routers and workers."""
    from tests.support.cluster import Cluster

    cluster = Cluster(redis_server, toy_model)
    yield cluster
    await cluster.close()
