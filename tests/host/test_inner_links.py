"""A link whose two ends are on one event loop."""

import asyncio

import pytest

from warmroute_host.inner_links import accept_within, connect_within
from warmroute_proto.link import wire
from warmroute_proto.link.channel import Channel
from warmroute_proto.link.jobs import Cancel, Sampling, Submit, Update

ADDRESS = "127.0.0.1:1"
LIMITS = {"max_frame_bytes": 1024, "patience_seconds": 0}


@pytest.fixture
async def ends():
    router = Channel(wire.TO_ROUTER, **LIMITS)
    worker = Channel(wire.TO_WORKER, **LIMITS)
    with accept_within(ADDRESS, lambda: worker):
        assert not connect_within("127.0.0.1:2", router)
        assert connect_within(ADDRESS, router)
    assert not connect_within(ADDRESS, router)
    yield router, worker
    router.close()


async def test_messages_arrive_uncopied_and_in_order_before_the_close_and_none_after_it(ends):
    router, worker = ends
    sent = [Submit(0, bytes(10**6), Sampling(1)), Cancel(0)]
    for message in sent:
        router.send(message)
    router.close()
    router.send(Cancel(1))
    received = []
    await worker.pump(received.extend)
    assert list(map(id, received)) == list(map(id, sent))


async def test_a_fault_in_taking_a_message_ends_both_ends(ends):
    router, worker = ends

    def take(messages):
        if messages:
            raise ValueError("no")

    worker.send(Update(0))
    with pytest.raises(ValueError, match="no"):
        await router.pump(take)
    assert await worker.pump(take) is None


async def test_an_idle_link_outlasts_its_patience(ends):
    router, worker = ends
    asyncio.get_running_loop().call_later(LIMITS["patience_seconds"] + 1.5, worker.send, Update(7))
    assert await router.receive() == Update(7)
