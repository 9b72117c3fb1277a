import asyncio
import random
from collections import Counter, defaultdict

import pytest

from tests.index.blocks import key, keys, member, prefixes, random_event, reachable, removed, stored
from tests.support.waiting import until
from warmroute_index.errors import IndexUnreachableError
from warmroute_index.publisher import Publisher
from warmroute_index.store import IndexStore, Query


@pytest.fixture
async def publish(store):
    publishers = []

    async def publish(name="w", path="", through=store):
        publishers.append(Publisher(through, member(name), heartbeat_seconds=0.01))
        await publishers[-1].start()
        publishers[-1].record([stored(prefix) for prefix in prefixes(path)])
        await publishers[-1].settled()
        return publishers[-1]

    yield publish
    for publisher in publishers:
        await publisher.stop()


async def depth(store, publisher, path):
    return (await store.lookup([Query(keys(path))]))[0].matched_units.get(publisher.worker_id, 0)


async def until_depth(store, publisher, path, expected):
    async def matches():
        return await depth(store, publisher, path) == expected

    await until(matches)


async def test_the_match_stops_at_a_hole_and_is_whole_again_once_it_is_filled(store, publish):
    publisher = await publish(path="abcd")
    for event, expected in ((removed("ab"), 1), (stored("ab"), 4)):
        publisher.record([event])
        await publisher.settled()
        assert await depth(store, publisher, "abcd") == expected


@pytest.mark.parametrize("loss", ["flush", "restart"])
async def test_an_idle_worker_refills_an_empty_redis(store, publish, redis_server, loss):
    publisher = await publish(path="ab" * 1500)
    first_id = publisher.worker_id
    if loss == "flush":
        redis_server.client.flushall()
    else:
        redis_server.kill()
        redis_server.start()
    await until(lambda: publisher.worker_id != first_id)
    await until_depth(store, publisher, "ab" * 1500, 3000)


async def test_removals_pass_a_full_redis_and_stores_follow_when_it_has_room(store, publish, redis_server):
    publisher = await publish(path="ab")
    first_id = publisher.worker_id
    redis_server.client.config_set("maxmemory", 1)
    publisher.record([stored("c")])
    await until(lambda: "errorstat_OOM" in redis_server.client.info("errorstats"))
    publisher.record([removed("ab")])
    await until_depth(store, publisher, "ab", 1)
    redis_server.client.config_set("maxmemory", 0)
    await until_depth(store, publisher, "c", 1)
    assert publisher.worker_id == first_id


async def test_a_store_refused_on_a_retry_is_not_taken_for_unapplied(open_store, store, publish, redis_server):
    class LosesOneReply(IndexStore):
        async def write(self, worker_id, sequence, batch):
            await super().write(worker_id, sequence, batch)
            if batch.items == (key("ab"),) and batch.is_store:
                redis_server.client.config_set("maxmemory", 1)
                publisher.record([removed("ab")])
                raise IndexUnreachableError("the reply was lost")

    publisher = await publish(path="a", through=open_store(kind=LosesOneReply))
    first_id = publisher.worker_id
    publisher.record([stored("ab")])
    await until(lambda: publisher.worker_id != first_id)
    redis_server.client.config_set("maxmemory", 0)
    await until_depth(store, publisher, "ab", 1)


async def test_a_worker_whose_cache_changes_during_every_write_still_settles(open_store, store, publish):
    class AlwaysBehind(IndexStore):
        is_busy = False

        async def write(self, *arguments):
            await super().write(*arguments)
            if self.is_busy:
                publisher.record([removed(evictable.pop())])

    evictable, busy = [chr(0x10000 + number) for number in range(50_000)], open_store(kind=AlwaysBehind)
    publisher = await publish(through=busy)
    publisher.record([stored(path) for path in evictable])
    await until_depth(store, publisher, evictable[-1], 1)
    busy.is_busy = True
    for path in prefixes("abc"):
        publisher.record([stored(path)])
        await publisher.settled()
        assert await depth(store, publisher, path) == len(path)
    busy.is_busy = False


async def test_the_lease_is_renewed_while_only_copies_are_stored(store, publish, redis_server):
    publisher = await publish(path="ab")
    leases = set()

    async def store_copies():
        while True:
            publisher.record([stored("ab")])
            await asyncio.sleep(0)

    copying = asyncio.create_task(store_copies())
    field = b"lease:" + publisher.worker_id
    await until(lambda: leases.add(redis_server.client.hget(store.keys[1], field)) or len(leases) > 5, seconds=5)
    copying.cancel()
    assert await depth(store, publisher, "ab") == 2


async def test_replies_stop_waiting_for_a_redis_that_hangs(publish, redis_server):
    publisher = await publish()
    redis_server.pause()
    publisher.record([stored("a")])
    await publisher.settled()
    publisher.record([stored("b")])
    second = asyncio.create_task(publisher.settled())
    await asyncio.sleep(0)
    redis_server.resume()
    assert second.done()


async def test_a_redis_that_keeps_losing_the_index_draws_a_warning(publish, redis_server, caplog):
    await publish(path="a")
    await until(lambda: redis_server.client.flushall() and "noeviction" in caplog.text)


class UnreliableStore(IndexStore):
    """Loses requests and replies, and delivers old requests again, late and out of order."""

    rng = None
    fault_rate = 0

    async def _run(self, script, *arguments):
        sent = self.__dict__.setdefault("sent", [])
        if script in ("store", "remove"):
            sent.append((script, *arguments))
        if sent and self.rng.random() < self.fault_rate:
            await asyncio.gather(super()._run(*self.rng.choice(sent)), return_exceptions=True)
        if self.rng.random() < self.fault_rate:
            raise IndexUnreachableError("the request was lost")
        reply = await super()._run(script, *arguments)
        if self.rng.random() < self.fault_rate:
            raise IndexUnreachableError("the reply was lost")
        return reply


@pytest.mark.parametrize("seed", range(6))
async def test_the_index_converges_after_any_mix_of_faults(open_store, store, publish, redis_server, seed):
    rng, client = random.Random(seed), redis_server.client
    unreliable = open_store(kind=UnreliableStore, lease_seconds=1)
    unreliable.rng = rng
    caches = {await publish(f"w{number}", through=unreliable): Counter() for number in range(3)}
    unreliable.fault_rate = 0.1
    snapshots = []
    for _ in range(300):
        publisher = rng.choice(list(caches))
        publisher.record([random_event(rng, caches[publisher]) for _ in range(rng.randint(1, 4))])
        await asyncio.sleep(0.001)
        fault = rng.random()
        if fault < 0.005:
            client.flushall()
        elif fault < 0.01:
            client.delete(rng.choice(store.keys))
        elif fault < 0.04:
            snapshots.append([client.dump(key) for key in store.keys])
        elif fault < 0.055 and snapshots:
            client.config_set("maxmemory", 0)
            client.flushall()
            for name, dump in zip(store.keys, rng.choice(snapshots), strict=True):
                if dump:
                    client.restore(name, 0, dump)
        elif fault < 0.1:
            client.config_set("maxmemory", rng.choice([0, 0, 1]))
    unreliable.fault_rate = 0
    client.config_set("maxmemory", 0)

    def index_equals_caches():
        holders = defaultdict(list)
        for publisher, copies in caches.items():
            for path in reachable(copies):
                holders[key(path)].append(publisher.worker_id)
        entries = {key: ids for key, ids in client.hgetall(store.keys[0]).items() if key != b"epoch"}
        return entries == {key: b"".join(sorted(ids)) for key, ids in holders.items()}

    await until(index_equals_caches)
