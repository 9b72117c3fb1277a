"""gRPC messages that are large, slow or absent. benchmarks/largest.py measures what they do to others."""

import gc
import threading

import aiohttp
import grpc
import pytest

from tests.support.chat import write_chat_model
from tests.support.cluster import prompt
from tests.support.waiting import until
from warmroute_proto.grpc_options import channel_options
from warmroute_proto.link.wire import MAX_MESSAGE_BYTES
from warmroute_proto.v1 import router_pb2 as pb
from warmroute_proto.v1.router_pb2_grpc import RouterStub
from warmroute_router.front import grpc_reading

GENERATE = "/warmroute.v1.Router/Generate"
CHECK = "/grpc.health.v1.Health/Check"
REFLECT = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"


@pytest.fixture
async def router(cluster, tmp_path):
    cluster.model, _ = write_chat_model(tmp_path, max_position_embeddings=4096)
    await cluster.add_worker("w")
    return await cluster.add_router()


@pytest.fixture
async def channel(router):
    async with grpc.aio.insecure_channel(router.running.grpc_address, channel_options(uses_proxy=False)) as channel:
        yield channel


@pytest.fixture
def copiers(monkeypatch):
    """The thread of each reading's last step."""
    threads = []
    finish = grpc_reading._finish
    monkeypatch.setattr(
        grpc_reading, "_finish", lambda reading: threads.append(threading.get_ident()) or finish(reading)
    )
    return threads


def chat(padding):
    """The template shows none of the padding."""
    messages = [{"role": "user", "content": "Hé"}, {"role": "assistant", "content": "Hi", "tool_call_id": padding}]
    given = {"messages": [*messages, messages[0]], "chat_template_kwargs": f'{{"unused": "{padding}"}}'}
    return pb.GenerateRequest(prompts=[{"chat": given}], sampling={"max_tokens": 3, "temperature": 0})


async def test_only_a_slow_message_is_copied_off_the_loop_and_it_is_answered_alike(channel, copiers, monkeypatch):
    monkeypatch.setattr(grpc_reading, "_PATIENCE_SECONDS", 60)
    small = await RouterStub(channel).Generate(chat("é"))
    monkeypatch.setattr(grpc_reading, "_PATIENCE_SECONDS", 0)
    large = await RouterStub(channel).Generate(chat("aé" * 2**22))
    assert (large.choices, large.usage.prompt_tokens) == (small.choices, small.usage.prompt_tokens)
    assert [thread == threading.get_ident() for thread in copiers] == [True, False]


async def test_a_call_without_a_message_ends_and_its_reading_is_finished(channel, copiers, caplog):
    assert await channel.stream_unary(GENERATE)(iter(())).details() == "the call has no message"
    silent = channel.stream_unary(GENERATE)(timeout=0.1)
    assert await silent.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    await until(lambda: len(copiers) == 2)
    oversized = channel.unary_unary(GENERATE)(bytes(MAX_MESSAGE_BYTES + 1))
    assert await oversized.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert (await RouterStub(channel).Generate(chat(""))).usage.completion_tokens == 3
    assert "Traceback" not in caplog.text


@pytest.mark.parametrize("route", [CHECK, REFLECT])
@pytest.mark.parametrize("data", [b"\xff", pb.DetokenizeResponse(text="a" * 2**16).SerializeToString()], ids=len)
async def test_health_and_reflection_name_a_message_that_is_broken_or_large(channel, route, data):
    call = channel.unary_unary(route)(data)
    assert await call.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "of at most 65536 bytes" in await call.details()


async def test_long_lists_of_ids_come_back_whole(router, channel):
    stub = RouterStub(channel)
    lists = [prompt(0, 5), [97 + at % 26 + at % 7 * 200 for at in range(700_000)], []]
    reply = await stub.Tokenize(pb.TokenizeRequest(prompts=[{"token_ids": {"ids": ids}} for ids in lists]))
    assert [list(found.ids) for found in reply.prompts] == lists
    async with aiohttp.ClientSession(router.running.http_url) as http:
        found = await (await http.post("/tokenize", json={"prompt": lists[:2]})).json()
        said = await (await http.post("/detokenize", json={"tokens": lists[1]})).json()
    assert (found["tokens"], found["count"]) == (lists[:2], 700_005)
    assert (await stub.Detokenize(pb.DetokenizeRequest(token_ids=lists[1]))).text == said["prompt"]
    call = stub.Detokenize(pb.DetokenizeRequest(token_ids=[*lists[1], -1]))
    assert "token_ids[700000]: unknown token id -1" in await call.details()


@pytest.mark.parametrize("route", [GENERATE, CHECK, REFLECT])
async def test_a_refused_message_is_not_left_to_the_collector(channel, monkeypatch, route):
    freed = []

    class Watched(bytes):
        def __del__(self):
            freed.append(len(self))

    finish = grpc_reading._finish
    monkeypatch.setattr(grpc_reading, "_finish", lambda reading: Watched(finish(reading)))
    data = pb.GenerateRequest(model="unknown", prompts=[{"text": "a" * 2**21}]).SerializeToString()
    gc.disable()
    try:
        assert await channel.unary_unary(route)(data).code() != grpc.StatusCode.OK
        await until(lambda: freed == [len(data)], 2)
    finally:
        gc.enable()
