"""Both ends of a link's connection, over a real socket."""

import asyncio
import random
import socket

import pytest

from tests.support.waiting import until
from warmroute_proto.link import wire
from warmroute_proto.link.channel import Channel, LinkError
from warmroute_proto.link.jobs import Cancel, Sampling, Submit


@pytest.fixture
async def pair():
    channels = []

    async def pair(max_frame_bytes=2**22, patience_seconds=60):
        limits = {"max_frame_bytes": max_frame_bytes, "patience_seconds": patience_seconds}
        for end in socket.socketpair():
            channels.append(channel := Channel(wire.TO_WORKER, **limits))
            await asyncio.get_running_loop().create_connection(lambda channel=channel: channel, sock=end)
        return channels[-2:]

    yield pair
    for channel in channels:
        channel.close()


def framed(*messages):
    encoded = [wire.encode(message) for message in messages]
    return wire.frame(encoded, sum(map(len, encoded)))


async def test_small_messages_share_a_frame_and_large_ones_are_split_and_all_arrive_before_the_close(pair):
    sender, receiver = await pair()
    sent = [Submit(job, bytes(size), Sampling(1)) for job, size in enumerate((10, 10, 700_000, 700_000, 700_000))]
    for message in sent:
        sender.send(message)
    sender.close()
    frames = []
    await receiver.pump(frames.append)
    assert list(filter(None, frames)) == [sent[:4], sent[4:]]


@pytest.mark.parametrize("longest_piece", [1, 5, 100])
async def test_bytes_may_be_cut_anywhere(pair, longest_piece):
    _, receiver = await pair()
    rng, sent = random.Random(0), [Cancel(job) for job in range(30)]
    data = b"".join(framed(*sent[at : at + 3]) + framed() for at in range(0, 30, 3))
    while data:
        size = rng.randint(1, longest_piece)
        receiver.data_received(data[:size])
        data = data[size:]
    assert [await receiver.receive() for _ in sent] == sent


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"PRI * HTTP/2.0", "no frame of at most 100 bytes"),
        (b"\x01\0\0\0\xc1", "cannot be read"),
        (framed(["Cancel", "one"]), "cannot be read"),
        (framed(wire.Refusal("not for a worker")), "cannot be read"),
    ],
)
async def test_what_is_no_message_ends_the_link_for_both(pair, data, cause):
    sender, receiver = await pair(max_frame_bytes=100)
    receiver.data_received(data + framed(Cancel(1)))
    with pytest.raises(LinkError, match=cause):
        await receiver.receive()
    with pytest.raises(LinkError, match="closed"):
        await sender.receive()


async def test_a_fault_of_the_reader_reaches_whoever_pumps(pair):
    sender, receiver = await pair()
    sender.send(Cancel(1))
    with pytest.raises(ZeroDivisionError):
        await receiver.pump(lambda messages: messages and 1 / 0)


async def test_an_idle_link_lasts_and_a_silent_peer_is_given_up(pair):
    (one, idle), (frozen, waiting) = [await pair(patience_seconds=2) for _ in range(2)]
    for channel in (one, idle, frozen, waiting):
        channel.send(Cancel(0))
    frozen.outbox = None
    pulses = []
    pump = asyncio.create_task(idle.pump(pulses.append))
    with pytest.raises(LinkError, match="said nothing for 2 s"):
        await waiting.pump(lambda _: None)
    await until(lambda: len(pulses) >= 6)
    assert not pump.done()
    pump.cancel()
