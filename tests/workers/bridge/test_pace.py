"""In a large fleet, a server without work is looked at more rarely, and the load of one with work as often as ever."""

import asyncio
import math
import time
from functools import partial

from tests.support.cluster import GREEDY, prompt
from tests.support.vllm import add_vllm
from tests.support.waiting import until
from warmroute_proto.link.jobs import Sampling, Submit
from warmroute_proto.token_ids import pack_ids
from warmroute_workers.bridge import pace
from warmroute_workers.bridge.pace import Pace


async def put_to_rest(worker, monkeypatch):
    """As in a fleet so large that only work leads to another look at the server."""
    monkeypatch.setattr(pace, "_SERVERS_AT_FULL_PACE", 1e-5)
    monkeypatch.setattr(pace, "_MOST_STRETCH", math.inf)
    await until(lambda: len(worker.bridge._pace._resting) == 3)


async def test_only_a_large_fleet_is_looked_at_more_rarely():
    assert [Pace(lambda count=count: count).stretch() for count in (4, 40, 120, 10_000)] == [1, 1, 3, 5]


async def test_a_stretched_pause_is_never_shorter_than_a_usual_one():
    began_at = time.monotonic()
    await Pace(lambda: 41).pause(0.2, lambda: False, idle_seconds=0.01)
    assert time.monotonic() - began_at > 0.19


async def test_a_pause_is_cut_short_only_once_its_own_look_is_needed():
    paced = Pace(lambda: 200)
    needs = {"load": False, "health": False}
    pauses = {name: asyncio.create_task(paced.pause(0.01, partial(needs.get, name), idle_seconds=99)) for name in needs}
    await until(lambda: len(paced._resting) == 2)
    needs["load"] = True
    paced.wake()
    assert len(paced._resting) == 1
    needs["load"] = False
    await until(lambda: len(paced._resting) == 2)
    needs["load"] = True
    paced.wake()
    await until(pauses["load"].done)
    assert not pauses["health"].done()
    pauses["health"].cancel()
    await until(lambda: not paced._resting)


async def test_work_wakes_the_watch_of_a_resting_server(cluster, monkeypatch):
    router = await cluster.add_router()
    worker = await add_vllm(cluster, "a")
    await put_to_rest(worker, monkeypatch)
    worker.gate.close_after(2)
    request = asyncio.create_task(router.client.generate([prompt(0, 64)], max_tokens=9, **GREEDY))
    await until(lambda: router.workers["a"].kv_pinned_tokens)
    worker.gate.open()
    assert (await request).usage.completion_tokens == 9


async def test_a_rank_s_rest_is_not_taken_for_silence_once_work_comes(cluster, monkeypatch):
    worker = await add_vllm(cluster, "a", server={"ranks": 2})
    await put_to_rest(worker, monkeypatch)
    ranks = [each.jobs for each in worker.bridge.workers.values()]
    for rank in ranks:
        rank.examine()
        rank.watch._quiet_since -= 60
    for rank in ranks:  # The first one's job ends the server's rest.
        rank.send(0, [Submit(0, pack_ids(prompt(0, 64)), Sampling(9), is_called=True)])
        rank.examine()
    assert [rank.watch._trial for rank in ranks] == [None, None]
