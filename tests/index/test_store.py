import asyncio
import random
from dataclasses import replace

import pytest

from tests.index.blocks import key, keys, member, prefixes
from tests.support.waiting import until
from warmroute_index.errors import HistoryLostError, IndexFullError, IndexUnreachableError, JoinRefusedError
from warmroute_index.ledger import Batch
from warmroute_index.members import new_worker_id
from warmroute_index.store import IndexStore, Query


def stores(path):
    return Batch(True, tuple(map(key, prefixes(path))))


def removal(path):
    return Batch(False, (key(path),))


async def join(store, name, holding=""):
    worker_id = new_worker_id()
    await store.join(worker_id, member(name))
    if holding:
        await store.write(worker_id, 1, stores(holding))
    return worker_id


async def matches(store, chains):
    return [answer.matched_units for answer in await store.lookup([Query(chain) for chain in chains])]


async def depths(store, path):
    return (await matches(store, [keys(path)]))[0]


async def test_lookups_equal_a_scan(store):
    rng = random.Random(0)

    def variation():
        return "a" * rng.randint(0, 40) + "".join(rng.choices("ab", k=rng.randint(1, 8)))

    held = {}
    for number in range(40):
        path = variation()
        held[await join(store, f"w{number}", path)] = path
    asked = ["", "c", *(variation() for _ in range(60))]
    for path, answer in zip(asked, await matches(store, [keys(path) for path in asked]), strict=True):
        shared = {worker: len(set(prefixes(own)) & set(prefixes(path))) for worker, own in held.items()}
        assert answer == {worker: depth for worker, depth in shared.items() if depth}


async def test_a_lookup_bisects(store, redis_server):
    digests = tuple(key(str(number)) for number in range(8192))
    ids = [await join(store, name) for name in "ab"]
    await store.write(ids[0], 1, Batch(True, digests[:5000]))
    await store.write(ids[1], 1, Batch(True, digests[:77]))
    redis_server.client.config_resetstat()
    assert await matches(store, [b"".join(digests)]) == [{ids[0]: 5000, ids[1]: 77}]
    assert redis_server.client.info("commandstats")["cmdstat_hget"]["calls"] < 30


async def test_holders_are_sorted_whatever_their_bytes(store, redis_server):
    ids = [b"\xff" * 6, b"\0" * 6, b"\0\0\0\0\0\1", b"\x80\0\0\0\0\0", b"a:\n\0b\xc3", b"\xff" * 5 + b"\xfe"]
    for number, worker_id in enumerate(ids):
        await store.join(worker_id, member(f"w{number}"))
        await store.write(worker_id, 1, stores("a"))
    assert redis_server.client.hget(store.keys[0], keys("a")) == b"".join(sorted(ids))
    assert set(await store.roster()) == set(ids)


async def test_a_gap_is_refused_and_a_repeat_is_ignored(store):
    worker = await join(store, "w", "ab")
    await store.write(worker, 2, removal("ab"))
    await store.write(worker, 1, stores("ab"))
    with pytest.raises(HistoryLostError):
        await store.write(worker, 4, removal("a"))
    with pytest.raises(HistoryLostError):
        await store.heartbeat(worker, 3)
    await store.heartbeat(worker, 2)
    assert await depths(store, "ab") == {worker: 1}


async def test_a_store_after_its_worker_left_is_ignored(store):
    _, worker = await join(store, "stays"), await join(store, "leaves")
    await store.leave(worker)
    with pytest.raises(HistoryLostError):
        await store.write(worker, 1, stores("a"))
    assert await depths(store, "a") == {}


async def test_a_restart_under_the_same_name_and_address_retires_the_old_id(store):
    old = await join(store, "w", "ab")
    new = await join(store, "w", "c")
    assert list(await store.roster()) == [new]
    assert await matches(store, [keys("ab")]) == [{old: 2}]
    await store.sweep()
    assert await matches(store, [keys("ab"), keys("c")]) == [{}, {new: 1}]


async def test_a_last_removal_that_races_another_workers_store_loses_nothing(store):
    a, b = await join(store, "a"), await join(store, "b")
    for turn in range(50):
        await store.write(a, 2 * turn + 1, stores("x"))
        racers = [store.write(a, 2 * turn + 2, removal("x")), store.write(b, 2 * turn + 1, stores("x"))]
        await asyncio.gather(*racers[:: 1 if turn % 2 else -1])
        assert await depths(store, "x") == {b: 1}
        await store.write(b, 2 * turn + 2, removal("x"))


async def test_clusters_that_share_a_redis_see_only_their_own_workers(open_store):
    clusters = [open_store(name) for name in ("a", "a}:members", "a%7D%3Amembers", "모델 *\n")]
    workers = [await join(store, "w", "x") for store in clusters]
    for store, worker in zip(clusters, workers, strict=True):
        assert list(await store.roster()) == [worker]
        assert await depths(store, "x") == {worker: 1}


@pytest.mark.parametrize(("field", "live_value"), [("model", "weights"), ("tokenizer", "words")])
async def test_another_model_or_tokenizer_is_refused_with_both_values(store, field, live_value):
    await join(store, "first")
    with pytest.raises(JoinRefusedError, match=f"{field} is other.*'first'.* has {live_value}"):
        await store.join(new_worker_id(), replace(member("second"), **{f"{field}_digest": "other"}))
    assert len(await store.roster()) == 1


@pytest.mark.parametrize("lost_key", [0, 1], ids=["entries", "members"])
async def test_losing_one_key_resets_both(store, redis_server, lost_key):
    old = await join(store, "old", "a")
    redis_server.client.delete(store.keys[lost_key])
    with pytest.raises(HistoryLostError):
        await store.heartbeat(old, 1)
    new = await join(store, "new")
    assert list(await store.roster()) == [new]
    assert await depths(store, "a") == {}


async def test_memory_returns_to_its_baseline_when_a_hundred_workers_die(open_store, redis_server):
    store, mortal = open_store(lease_seconds=600), open_store(lease_seconds=0.2)
    survivor = await join(store, "survivor", "ab")

    def content():
        return [redis_server.client.hgetall(key) for key in store.keys]

    def memory():
        return sum(redis_server.client.memory_usage(key) for key in store.keys)

    before, baseline = content(), memory()
    for number in range(100):
        worker = new_worker_id()
        await store.join(worker, member(f"w{number}"))
        await mortal.write(worker, 1, stores(f"a{number}" + "x" * 100))
    assert memory() > baseline + 400 * 1024

    async def swept():
        await store.sweep()
        return content() == before

    await until(swept)
    for sequence in range(2, 202, 2):  # Redis shrinks its tables a little with each write.
        await store.write(survivor, sequence, stores("c"))
        await store.write(survivor, sequence + 1, removal("c"))
    assert memory() < baseline + 16 * 1024
    await store.leave(survivor)
    assert redis_server.client.dbsize() == 0


async def test_a_sweep_stops_if_redis_goes_back_to_when_the_id_was_alive(open_store, redis_server):
    client = redis_server.client

    class RollsBack(IndexStore):
        async def _run(self, script, *arguments, **limit):
            if script == "sweep":
                for name, dump in zip(self.keys, dumps, strict=True):
                    client.restore(name, 0, dump, replace=True)
            return await super()._run(script, *arguments, **limit)

    store = open_store(kind=RollsBack)
    _, worker = await join(store, "other"), await join(store, "w", "ab")
    dumps = [client.dump(key) for key in store.keys]
    await store.leave(worker)
    await store.sweep()
    assert await depths(store, "ab") == {worker: 2}


async def test_a_full_redis_refuses_stores_and_nothing_else(store, redis_server):
    worker = await join(store, "w", "ab")
    redis_server.client.config_set("maxmemory", 1)
    with pytest.raises(IndexFullError):
        await store.write(worker, 2, stores("c"))
    await store.write(worker, 2, removal("ab"))
    await store.heartbeat(worker, 2)
    await store.leave(await join(store, "other"))
    await store.sweep()
    assert await matches(store, [keys("ab"), keys("c")]) == [{worker: 1}, {}]


async def test_a_call_can_be_cancelled_at_any_moment(store):
    async def look_up_forever():
        while True:
            await depths(store, "a")

    for turns in range(60):
        task = asyncio.create_task(look_up_forever())
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await until(task.done, seconds=5)


async def test_an_error_names_the_server_but_not_its_password(redis_server):
    store = IndexStore(f"redis://user:hunter2@127.0.0.1:{redis_server.port}/0?password=hunter2", "test")
    with pytest.raises(IndexUnreachableError, match=f"127.0.0.1:{redis_server.port}") as caught:
        await store.roster()
    assert "hunter2" not in str(caught.value)
    await store.close()
