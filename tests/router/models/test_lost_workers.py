"""A worker that goes is still in the status, with the reason."""

import asyncio

from tests.support.cluster import GREEDY, prompt
from tests.support.fleets import name_of
from tests.support.observing import scrape
from tests.support.waiting import until


async def test_a_lost_worker_is_listed_until_one_of_its_name_joins(cluster):
    client = await cluster.start(2)
    await cluster.workers["worker-0"].stop()
    await until(lambda: len(cluster.routers[0].workers) == 1)
    (lost,) = (await client.status()).lost_workers
    assert (lost.name, lost.served_as, lost.was_drained) == ("worker-0", "toy", False)
    assert lost.reason == "it closed the connection"
    await cluster.add_worker("worker-0")
    assert (await client.status()).lost_workers == []


async def test_a_worker_is_draining_while_it_has_a_job_and_has_then_left_in_good_order(cluster):
    client = await cluster.start(1)
    (router,), worker = cluster.routers, cluster.workers["worker-0"]
    worker.gate.close()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(client.generate(prompt(1, 40), max_tokens=1, **GREEDY))
        await until(lambda: worker.gate.is_blocking)
        tasks.create_task(worker.running.drain(20))
        await until(lambda: not router.workers)
        status = await client.status()
        assert ([each.state for each in status.workers], status.lost_workers) == (["draining"], [])
        assert (await scrape(router))["workers"] == 0
        worker.gate.open()
    await until(lambda: not router.running.router.status().workers)
    assert [lost.was_drained for lost in (await client.status()).lost_workers] == [True]


async def test_a_server_that_dies_is_lost_and_one_that_is_unlisted_has_drained(fleet):
    dying, unlisted, staying = [await fleet.stand_in("chat") for _ in range(3)]
    await fleet.start(dying, unlisted, staying)
    await fleet.until_serving(chat=[dying, unlisted, staying])
    fleet.relist(dying, staying)
    await dying.stop()
    await fleet.until_serving(chat=[staying])
    lost = {worker["name"]: worker for worker in (await fleet.get("/status"))["lost_workers"]}
    assert {name: worker["was_drained"] for name, worker in lost.items()} == {
        name_of(dying): False,
        name_of(unlisted): True,
    }
    assert dying.url in lost[name_of(dying)]["reason"]
