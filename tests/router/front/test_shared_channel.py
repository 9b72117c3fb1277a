"""A gateway sends all its users' calls down one gRPC connection, where none may harm another."""

import asyncio

import grpc

from tests.support.cluster import GREEDY, prompt
from tests.support.engines import LongTokens
from tests.support.waiting import until
from warmroute import AsyncClient
from warmroute_proto.v1 import router_pb2 as pb
from warmroute_proto.v1.router_pb2_grpc import RouterStub


async def test_hundreds_of_cancels_at_once_spare_the_other_calls(cluster):
    client = await cluster.start(1)
    gate, admission = cluster.workers["worker-0"].gate, cluster.routers[0].running.router.admission
    gate.close()
    kept, *dropped = [asyncio.ensure_future(client.generate(prompt(label, 8), max_tokens=1)) for label in range(600)]
    await until(lambda: admission.waiting_requests == 600)
    for call in dropped:
        call.cancel()
    await until(lambda: admission.waiting_requests <= 1)
    gate.open()
    assert (await kept).usage.completion_tokens == 1


async def test_an_unread_stream_does_not_hold_up_the_other_calls(cluster):
    await cluster.start(1)
    worker = cluster.workers["worker-0"]
    worker.core._detokenizers[False] = LongTokens(2**14)
    options = [("grpc.http2.bdp_probe", 0), ("grpc.max_receive_message_length", -1)]
    async with grpc.aio.insecure_channel(cluster.routers[0].running.grpc_address, options) as channel:
        stub = RouterStub(channel)
        unread = stub.GenerateStream(
            pb.GenerateRequest(prompts=[{"text": "hi"}], sampling={"max_tokens": 500, **GREEDY})
        )
        await until(lambda: worker.gate.steps >= 500)
        assert len((await stub.GetStatus(pb.GetStatusRequest(), timeout=10)).workers) == 1
        assert sum([len(choice.token_ids) async for chunk in unread for choice in chunk.choices]) == 500


async def test_a_target_may_list_several_routers(cluster):
    await cluster.start(1)
    await cluster.add_router()
    async with AsyncClient("ipv4:" + ",".join(router.running.grpc_address for router in cluster.routers)) as client:
        assert len((await client.status()).workers) == 1
