"""A bug in a task that nothing awaits. Its process says so, and recovers or stops."""

from contextlib import closing

import pytest
import redis

from tests.support.cluster import prompt
from tests.support.redis_process import answers
from tests.support.vllm import add_vllm
from tests.support.waiting import until
from warmroute.local import redis_server
from warmroute_index.ledger import Ledgers
from warmroute_index.store import IndexStore
from warmroute_proto.errors import EngineError
from warmroute_router.dispatch.fleet import Fleet
from warmroute_workers.bridge.mirror.sequencing import Sequencer


@pytest.fixture
def break_once(monkeypatch):
    monkeypatch.setattr("warmroute_host.chores._PAUSE_SECONDS", 0)
    monkeypatch.setattr("warmroute_workers.bridge.supervisor._RETRY_SECONDS", 0)

    def break_once(owner, name):
        sound = getattr(owner, name)

        def broken(*_):
            monkeypatch.setattr(owner, name, sound)
            raise RuntimeError("a bug")

        monkeypatch.setattr(owner, name, broken)

    return break_once


async def test_a_worker_whose_publisher_crashes_stops(cluster, break_once, caplog):
    worker = await cluster.add_worker("w")
    break_once(Ledgers, "next_batch")
    await until(worker.running.service.crash.done)
    with pytest.raises(EngineError, match="w: publishing to the index crashed: a bug"):
        await worker.running.watch()
    assert "RuntimeError: a bug" in caplog.text


@pytest.mark.parametrize(
    ("place", "task"),
    [((Ledgers, "next_batch"), "publishing to the index"), ((Sequencer, "on_live"), "reading the KV")],
)
async def test_a_mirror_whose_task_crashes_starts_again_and_knows_the_cache(cluster, break_once, caplog, place, task):
    await add_vllm(cluster, "w")
    client = (await cluster.add_router()).client
    break_once(*place)
    await client.generate(prompt(0, 100), max_tokens=1)
    await until(lambda: "has a mirror again" in caplog.text)
    assert f"w: {task}" in caplog.text

    async def is_predicted():
        return (await client.explain(prompt(0, 100))).prompts[0].workers[0].predicted_cached_tokens == 96

    await until(is_predicted)


@pytest.mark.parametrize(
    ("place", "said"),
    [((IndexStore, "roster"), "the search for workers crashed"), ((Fleet, "enlist"), "the link to worker 'w' crashed")],
)
async def test_a_router_goes_on_finding_workers(cluster, break_once, caplog, place, said):
    await cluster.add_router()
    break_once(*place)
    await cluster.add_worker("w")
    assert said in caplog.text


async def test_the_private_redis_is_started_again_after_a_start_that_raised(break_once, monkeypatch, caplog):
    monkeypatch.setattr(redis_server, "_RESTART_SECONDS", 0)
    async with redis_server.run_redis() as url:
        break_once(redis_server, "run_child")
        with closing(redis.Redis.from_url(url, retry=None)) as client:
            client.shutdown(nosave=True)
            await until(lambda: "running the private Redis crashed" in caplog.text)
            await until(lambda: answers(client))
