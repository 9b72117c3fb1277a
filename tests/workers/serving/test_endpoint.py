"""A worker's port, for callers that are no routers."""

import asyncio
import socket

import aiohttp
import pytest

from tests.support.cluster import prompt
from warmroute_host.sockets import split_address
from warmroute_proto.link import wire
from warmroute_proto.link.jobs import Sampling, Submit


def framed(message):
    return wire.frame([encoded := wire.encode(message)], len(encoded))


async def test_a_get_is_a_health_check_and_needs_no_secret(cluster):
    worker = await cluster.add_worker("w", secret="s3cret")
    async with aiohttp.ClientSession() as http:
        assert (await http.get(f"http://{worker.member.address}/health")).status == 200


@pytest.mark.parametrize(
    "data",
    [
        b"POST / HTTP/1.1\r\n\r\n",
        (2**20).to_bytes(4, "little"),
        wire.frame([], 0) * 1000,
        framed(Submit(0, b"\5\0\0\0", Sampling(1))),
        framed(wire.Hello("challenge")) + framed(Submit(0, b"\5\0\0\0", Sampling(1))),
        framed(wire.Hello("challenge")) + framed(wire.Proof(b"guess")) + framed(Submit(0, b"\5\0\0\0", Sampling(1))),
    ],
)
async def test_a_stranger_is_cut_off_at_once_and_learns_nothing(cluster, data):
    worker = await cluster.add_worker("w", secret="s3cret")
    reader, writer = await asyncio.open_connection(*split_address(worker.member.address))
    writer.write(data)
    answer = await asyncio.wait_for(reader.read(), 3)
    writer.close()
    assert b"Greeting" not in answer
    assert b"Update" not in answer
    router = await cluster.add_router(cluster_secret="s3cret")
    assert (await router.client.generate(prompt(0, 20), max_tokens=1)).usage.prompts[0].worker == "w"


async def test_neither_end_holds_back_small_messages(cluster):
    await cluster.start(1)
    (ours,) = cluster.routers[0].running.router.model.fleet.links.values()
    (theirs,) = cluster.workers["worker-0"].running.service._channels.values()
    for channel in (ours._channel, theirs):
        assert channel._transport.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
