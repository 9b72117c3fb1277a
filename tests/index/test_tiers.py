import pytest
from msgspec.structs import replace

from tests.index.blocks import keys, member, removed, stored
from warmroute_index.ledger import Ledgers
from warmroute_index.members import Capability, Member
from warmroute_index.publisher import Publisher
from warmroute_index.store import Query
from warmroute_index.tiers import Tier, TierSpace, View, view_id

BOTH = (TierSpace(Tier.HOST, 1000), TierSpace(Tier.DISK))


@pytest.fixture
async def publish(store):
    publishers = []

    async def publish(name, **changes):
        publishers.append(Publisher(store, member(name, **changes)))
        await publishers[-1].start()
        return publishers[-1]

    yield publish
    for publisher in publishers:
        await publisher.stop()


async def change(publisher, event, tier, *paths):
    publisher.record([replace(event(path), tier=tier) for path in paths])
    await publisher.settled()


async def depths(store, publisher):
    (answer,) = await store.lookup([Query(keys("abcde"))])
    return [answer.matched_units.get(view_id(publisher.worker_id, view), 0) for view in View]


async def test_a_slower_tier_extends_the_match_of_the_faster_ones(store, publish):
    publisher = await publish("w", tiers=BOTH, offered_tiers=(Tier.HOST,))
    await change(publisher, stored, Tier.DEVICE, "a", "ab")
    await change(publisher, stored, Tier.HOST, "ab", "abc", "abcd")
    await change(publisher, stored, Tier.DISK, "abcde")
    assert await depths(store, publisher) == [2, 4, 5, 0]
    await change(publisher, stored, Tier.HOST, "a")
    await change(publisher, removed, Tier.DEVICE, "ab", "a")
    assert await depths(store, publisher) == [0, 4, 5, 4]
    await change(publisher, removed, Tier.HOST, "abc")
    assert await depths(store, publisher) == [0, 2, 2, 2]
    assert publisher.removed_blocks == 2


def test_views_with_equal_stores_share_a_batch_and_all_get_a_refused_one_back():
    worker = member("w", tiers=BOTH)
    ledgers = Ledgers(worker.layout, worker.views)
    ledgers.record([stored("a"), replace(stored("ab"), tier=Tier.DISK)])
    ledgers.take_back(ledgers.next_batch(10))
    batches = [(len(batch.items), batch.views) for batch in iter(lambda: ledgers.next_batch(10), None)]
    assert batches == [(1, (View.DEVICE, View.HOST)), (2, (View.DISK,))]


async def test_a_tier_that_was_not_declared_is_ignored(store, publish):
    publisher = await publish("w")
    await change(publisher, stored, Tier.HOST, "a")
    assert await depths(store, publisher) == [0, 0, 0, 0]


async def test_a_sweep_takes_every_view_of_a_worker_that_left(store, publish, redis_server):
    await publish("stays")
    publisher = await publish("leaves", tiers=BOTH, offered_tiers=(Tier.HOST,))
    for tier in Tier:
        await change(publisher, stored, tier, "a")
    await publisher.stop()
    await store.sweep()
    assert redis_server.client.hkeys(store.keys[0]) == [b"epoch"]


def test_only_workers_with_the_same_kv_exchange_it():
    puller = member("a", kv_digest="x", capabilities=frozenset([Capability.PULL]))
    offers = {"tiers": BOTH, "offered_tiers": tuple(Tier), "pull_address": "b:2"}
    peer = Member.from_json(member("b", kv_digest="x", **offers).to_json())
    assert peer.offered_view is View.DISK
    assert puller.can_pull_from(peer)
    assert not peer.can_pull_from(puller)
    assert not puller.can_pull_from(member("b", kv_digest="y", **offers))
