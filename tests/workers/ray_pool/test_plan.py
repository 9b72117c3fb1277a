import pytest

from warmroute_proto.errors import StartError
from warmroute_workers.config import EngineConfig, PoolConfig, WorkerConfig
from warmroute_workers.ray_pool.plan import Node, plan_cluster, plan_pool


def plan(gpus, workers=None, **engine):
    planned = plan_pool(PoolConfig(WorkerConfig(EngineConfig("m", **engine), "", "c"), workers), gpus, 8, 100)
    assert [worker.config.name for worker in planned] == [f"worker-{number}" for number in range(len(planned))]
    return [(w.config.engine.device, w.gpus, w.config.engine.memory_share, w.config.engine.threads) for w in planned]


def test_each_gpu_gets_a_worker():
    assert plan(gpus=4) == [("cuda", 1, 1, 2)] * 4


def test_more_workers_than_gpus_share_them():
    assert plan(gpus=1, workers=3) == [("cuda", 0.3333, 1 / 3, 2)] * 3
    with pytest.raises(StartError, match="evenly"):
        plan(gpus=4, workers=6)


@pytest.mark.parametrize(("gpus", "engine"), [(0, {}), (4, {"device": "cpu"}), (4, {"simulated": True})])
def test_workers_without_a_gpu_split_the_cores_and_the_memory(gpus, engine):
    assert plan(gpus, **engine) == [("cpu", 0, 0.5, 4)] * 2


def test_asking_for_a_gpu_that_is_not_there_is_an_error():
    with pytest.raises(StartError, match="--device cuda"):
        plan(gpus=0, device="cuda")


HEAD, LARGE, SMALL = Node("h", "head", 0, 0), Node("l", "large", 4, 32), Node("s", "small", 2, 8)


def cluster_plan(nodes, **engine):
    return plan_cluster(WorkerConfig(EngineConfig("m", **engine), "", "c"), nodes)


def test_on_a_ray_cluster_each_free_gpu_gets_a_worker():
    plan = cluster_plan([HEAD, LARGE, SMALL])
    assert (plan.nodes, plan.count(None, running=0, free=5)) == ((LARGE, SMALL), 5)
    worker = plan.worker(3, count=5)
    assert (worker.config.name, worker.gpus, worker.cpus, worker.config.engine.memory_share) == ("worker-3", 1, 0, 1)


def test_cpu_workers_on_a_ray_cluster_split_their_nodes():
    worker = cluster_plan([HEAD, LARGE, SMALL], device="cpu").worker(0, count=4)
    assert (worker.gpus, worker.cpus, worker.config.engine.memory_share, worker.config.engine.threads) == (0, 1, 0.5, 4)


def test_too_few_gpus_on_a_ray_cluster_are_counted_by_node():
    with pytest.raises(StartError, match=r"3 more needed.* 2 free \(large has 4, small has 2\)"):
        cluster_plan([HEAD, LARGE, SMALL]).count(7, running=4, free=2)
    with pytest.raises(StartError, match="no node has any"):
        cluster_plan([HEAD], device="cuda").count(None, running=0, free=0)


def test_the_host_caches_of_all_workers_must_fit_the_machine():
    assert len(plan(gpus=4, host_cache_gib=25)) == 4
    with pytest.raises(StartError, match=r"--host-cache-gib 26 for each of 4 workers is more than the 100\.0 GiB"):
        plan(gpus=4, host_cache_gib=26)
