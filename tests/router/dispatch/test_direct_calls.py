"""Routers that call servers themselves, while those servers' mirrors come and go."""

import asyncio
import gc
import itertools
import json
from contextlib import AsyncExitStack

import aiohttp
import pytest
from aiohttp import web

from tests.support.chat import write_chat_model
from tests.support.cluster import GREEDY, QUICK, prompt
from tests.support.commands import FREE_PORTS, Command
from tests.support.ports import free_port
from tests.support.vllm import ScriptedServer, StandIn, add_bridge, add_vllm, completion_stream, open_event_stream
from tests.support.waiting import until
from warmroute import RequestError
from warmroute.lab.stand_in.server import StandInConfig
from warmroute_router.output.relay import Relay
from warmroute_servers.backend import FixedServers, Server
from warmroute_workers.bridge.config import BridgeConfig
from warmroute_workers.bridge.jobs import RankJobs
from warmroute_workers.bridge.supervisor import run_bridges
from warmroute_workers.config import EngineConfig


@pytest.fixture
async def start_servers(cluster):
    async with AsyncExitStack() as stack:

        async def start(count, **settings):
            engine = EngineConfig(cluster.model, simulated=True, speeds=QUICK, cache_tokens=2**18)
            servers = [await StandIn(StandInConfig(engine, **settings)).start() for _ in range(count)]
            for server in servers:
                stack.push_async_callback(server.stop)
            return servers

        yield start


def mirrors_of(cluster, *servers, relays=False, port=0):
    config = BridgeConfig(cluster.model, cluster.redis.url, "test", port=port, relays=relays)
    return run_bridges(config, FixedServers(tuple(Server(server.url) for server in servers)))


def known_from(router):
    return [worker.vllm.cache_known_from for worker in router.workers.values()]


async def until_known_from(cluster, *sources, seconds=20):
    await until(lambda: all(known_from(router) == [*sources] for router in cluster.routers), seconds=seconds)


class Conversation:
    """Its turns go through each router in turn."""

    def __init__(self, cluster, label):
        self.token_ids = prompt(label, 200)
        self.served = []
        self._routers = itertools.cycle(cluster.routers)

    async def take_turn(self):
        generation = await next(self._routers).client.generate([self.token_ids], max_tokens=5, **GREEDY)
        self.token_ids += [*generation.choices[0].token_ids, *range(300, 330)]
        self.served += generation.usage.prompts
        return self.served[-1]


@pytest.mark.parametrize("replay_batches", [10_000, 1], ids=["replayed", "not replayed"])
async def test_killing_the_mirrors_under_load_fails_no_request(cluster, start_servers, replay_batches):
    servers = await start_servers(3, replay_batches=replay_batches)
    for _ in range(2):
        await cluster.add_router()
    flags = [word for server in servers for word in ("--server", server.url)]
    command = ("worker", cluster.model, *flags, "--redis", cluster.redis.url, "--cluster", "test")
    conversations = [Conversation(cluster, label) for label in range(6)]

    async def take_turns(count):
        return [await asyncio.gather(*(each.take_turn() for each in conversations)) for _ in range(count)]

    with Command(*command) as mirrors:
        await until_known_from(cluster, *["events"] * 3)
        await take_turns(3)
        for server in servers:
            server.gate.close()
        running = asyncio.create_task(take_turns(4))
        await until(lambda: any(server.gate.is_blocking for server in servers))
        mirrors.process.kill()
        await until_known_from(cluster, *["requests"] * 3)
        for server in servers:
            server.gate.open()
        await running
    store = cluster.routers[0].running.router.model.fleet._store

    async def leases_are_over():
        return not await store.roster()

    await until(leases_are_over)
    assert {turn.predicted_cached_tokens for turns in await take_turns(2) for turn in turns} == {0}

    with Command(*command):
        await until_known_from(cluster, *["events"] * 3)
        first, *later = await take_turns(3)
    if replay_batches > 1:
        assert all(0 < turn.predicted_cached_tokens == turn.cached_tokens for turn in (*first, *later[0], *later[1]))
    else:
        assert any(turn.predicted_cached_tokens < turn.cached_tokens for turn in first)
    for conversation in conversations:
        assert len({turn.worker for turn in conversation.served}) == 1
        assert all(turn.predicted_cached_tokens <= turn.cached_tokens for turn in conversation.served)
    assert len({conversation.served[0].worker for conversation in conversations}) > 1


async def test_a_returning_mirror_gets_each_routers_whole_load(cluster, start_servers):
    (server,) = await start_servers(1)
    busy, other = [await cluster.add_router() for _ in range(2)]

    def in_flight():
        return [worker.in_flight for worker in other.workers.values()]

    async with mirrors_of(cluster, server):
        await until_known_from(cluster, "events")
        request = asyncio.create_task(busy.client.generate([prompt(0, 40)], max_tokens=30_000, n=2, **GREEDY))
        await until(lambda: in_flight() == [2])
    await until(lambda: in_flight() == [0])
    async with mirrors_of(cluster, server):
        await until(lambda: in_flight() == [2])
        request.cancel()
        await until(lambda: in_flight() == [0] and server.is_idle)


async def test_without_a_mirror_a_dead_server_is_dropped_and_its_requests_move(cluster, start_servers):
    servers = await start_servers(3)
    router = await cluster.add_router()
    async with mirrors_of(cluster, *servers):
        await until_known_from(cluster, *["events"] * 3)
    await until_known_from(cluster, *["requests"] * 3)
    assert all("its mirror is away" in worker.vllm.notes[-1] for worker in router.workers.values())

    await servers.pop().stop()
    await until(lambda: len(router.workers) == 2)
    request = asyncio.create_task(router.client.generate([prompt(0, 40)], max_tokens=1500, **GREEDY))
    steps = [server.gate.steps for server in servers]
    busy = await until(lambda: next((s for s, n in zip(servers, steps, strict=True) if s.gate.steps > n + 20), None))
    await busy.stop()
    assert len((await request).choices[0].token_ids) == 1500
    assert len(router.workers) == 1


async def test_a_server_that_a_returning_mirror_leaves_out_is_dropped_but_another_mirrors_stays(cluster, start_servers):
    kept, removed, apart = await start_servers(3)
    router = await cluster.add_router()
    async with mirrors_of(cluster, kept, removed), mirrors_of(cluster, apart):
        await until_known_from(cluster, *["events"] * 3)
    await until_known_from(cluster, *["requests"] * 3)
    async with mirrors_of(cluster, kept):
        await until(lambda: "events" in known_from(router))
        assert {worker.device for worker in router.workers.values()} == {kept.url, apart.url}


async def test_a_mirror_at_the_same_port_or_a_bridge_replaces_an_unwatched_server(cluster, start_servers):
    first, second = await start_servers(2)
    router, port = await cluster.add_router(), free_port()
    for server, settings in ((first, {"port": port}), (second, {"port": port}), (second, {"relays": True})):
        async with mirrors_of(cluster, server, **settings):
            await until_known_from(cluster, "events")
            assert [worker.device for worker in router.running.router.status().workers] == [server.url]
        await until(lambda: "events" not in known_from(router))
    assert not router.workers


async def test_a_second_mirror_of_a_server_takes_over_when_the_first_stops(cluster, start_servers, caplog):
    (server,) = await start_servers(1)
    router = await cluster.add_router()
    async with AsyncExitStack() as second:
        async with mirrors_of(cluster, server):
            await until_known_from(cluster, "events")
            (member,) = (await second.enter_async_context(mirrors_of(cluster, server))).members
            await until(lambda: "already watches its server" in caplog.text)
            assert len(router.running.router.status().workers) == 1
        await until(lambda: [worker.address for worker in router.workers.values()] == [member.address])


async def test_a_mirror_sees_no_body_and_no_output_and_one_that_hangs_holds_up_no_reply(cluster, monkeypatch, tmp_path):
    cluster.model, _ = write_chat_model(tmp_path)
    heard = []
    monkeypatch.setattr(RankJobs, "send", lambda _, __, commands: heard.extend(commands))
    await add_vllm(cluster, "w")
    router = await cluster.add_router()
    fields = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 3, "stream": True}
    async with aiohttp.request("POST", f"{router.running.http_url}/v1/chat/completions", json=fields) as response:
        assert (await response.text()).endswith("data: [DONE]\n\n")
    assert heard[0].forward.body == b""


async def test_a_servers_url_and_key_are_not_in_redis(cluster):
    worker = await add_vllm(cluster, "w", server={"api_key": "hush-hush"}, bridge={"api_key": "hush-hush"})
    router = await cluster.add_router()
    await router.client.generate([prompt(0, 40)], max_tokens=1)
    (listed,) = (await router.running.router.model.fleet._store.roster()).values()
    assert b"hush-hush" not in listed.to_json()
    assert worker.server.url.encode() not in listed.to_json()
    assert router.workers["w"].device == worker.server.url


async def test_a_router_that_cannot_reach_a_server_says_so_and_a_relay_needs_no_reach(cluster, monkeypatch, caplog):
    async def unreachable(_):
        return "this router cannot reach it"

    monkeypatch.setattr("warmroute_router.dispatch.server_link.ServerLink.find_fault", unreachable)
    await add_bridge(cluster, "direct", await ScriptedServer().start())
    await add_bridge(cluster, "relayed", await ScriptedServer().start(), relays=True)
    router = await cluster.add_router()
    assert [*router.workers] == ["relayed"]
    assert "not using worker 'direct'" in caplog.text
    assert (await router.client.generate([prompt(0, 9)], max_tokens=1)).choices[0].token_ids == [7]


async def test_a_caller_who_reads_nothing_holds_up_no_other_and_is_cut_off(cluster, monkeypatch, tmp_path):
    cluster.model, _ = write_chat_model(tmp_path)
    monkeypatch.setattr("warmroute_router.output.relay.MAX_UNREAD_BYTES", 2**20)
    server, aborted = await ScriptedServer().start(), asyncio.Event()

    async def flood(request, fields):
        if "messages" not in fields:
            return completion_stream([7], 0)
        stream = await open_event_stream(request, {"choices": []})
        try:
            for number in itertools.count():
                await stream.write(b"data: %d %b\n\n" % (number, b"x" * 4000))
                await asyncio.sleep(0)
        finally:
            aborted.set()

    server.on_request = flood
    await add_bridge(cluster, "w", server)
    router = await cluster.add_router()
    fields = {"messages": [{"role": "user", "content": "hello"}], "stream": True}
    async with aiohttp.request("POST", f"{router.running.http_url}/v1/chat/completions", json=fields) as stalled:
        assert (await router.client.generate([prompt(0, 9)], max_tokens=1)).choices[0].token_ids == [7]
        await aborted.wait()
        _, *events, ending = filter(None, (await stalled.read()).split(b"\n\n"))
    numbers = [int(event.split()[1]) for event in events if b"error" not in event]
    assert numbers == list(range(len(numbers)))
    assert b"left unread" in events[-1] + ending


async def test_an_ended_chat_leaves_nothing_of_its_own_to_the_collector(cluster, tmp_path):
    cluster.model, _ = write_chat_model(tmp_path)
    await add_vllm(cluster, "w")
    url = f"{(await cluster.add_router()).running.http_url}/v1/chat/completions"
    fields = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 3, "stream": True}
    gc.collect()
    gc.disable()
    try:
        async with aiohttp.request("POST", url, json=fields) as reply:
            assert (await reply.read()).endswith(b"[DONE]\n\n")
        await until(lambda: not any(type(each) is Relay for each in gc.get_objects()), 2)
    finally:
        gc.enable()


async def test_events_gather_only_while_no_prompt_needs_them(cluster, monkeypatch):
    monkeypatch.setattr("warmroute_workers.bridge.mirror.live_reader._PAUSE_SECONDS", 600)
    monkeypatch.setattr("warmroute_workers.bridge.mirror.feed._IDLE_SECONDS", 600)
    worker = await add_vllm(cluster, "w")
    router = await cluster.add_router()
    (rank,) = worker.bridge.workers.values()
    token_ids = prompt(0, 40)
    for _ in range(3):
        writes = rank.service.publisher._sequence
        generation = await router.client.generate([token_ids], max_tokens=320, **GREEDY)
        assert generation.usage.cached_tokens == generation.usage.prompts[0].predicted_cached_tokens
        assert rank.service.publisher._sequence - writes < 10  # The output fills 20 blocks.
        token_ids += [*generation.choices[0].token_ids, *range(300, 340)]
    assert generation.usage.cached_tokens > 700


@pytest.mark.parametrize("piece_bytes", [7, 1000])
async def test_a_stream_passes_unchanged_and_is_counted_however_it_is_cut(cluster, tmp_path, piece_bytes):
    cluster.model, _ = write_chat_model(tmp_path)
    server, has_read = await ScriptedServer().start(), asyncio.Queue()
    events = [*(b'data: {"n": %d}\n\n' % number for number in range(5)), b": ping\n\n", b"event: e\ndata: {}\n\n" * 2]

    async def answer(request, _):
        stream = await open_event_stream(request, {})
        for event in (*events, b"data: [DONE]\n\n"):
            await has_read.get()
            for at in range(0, len(event), piece_bytes):
                await stream.write(event[at : at + piece_bytes])
                await asyncio.sleep(0.001)
        return stream

    server.on_request = answer
    await add_bridge(cluster, "w", server)
    router = await cluster.add_router()
    fields = {"messages": [{"role": "user", "content": "hello"}], "stream": True}
    async with aiohttp.request("POST", f"{router.running.http_url}/v1/chat/completions", json=fields) as response:
        for event in (b"data: {}\n\n", *events):
            assert await response.content.readexactly(len(event)) == event
            has_read.put_nowait(None)
        assert await response.content.read() == b"data: [DONE]\n\n"
    await until(lambda: router.running.router.observer.metrics.completion_tokens == 8)


async def test_a_caller_who_pipelines_a_request_and_leaves_cuts_no_other_stream(cluster, tmp_path):
    cluster.model, _ = write_chat_model(tmp_path)
    await add_vllm(cluster, "w", bridge={"relays": True})
    flags = ("--redis", cluster.redis.url, "--cluster", "test", *FREE_PORTS)
    fields = {"messages": [{"role": "user", "content": "hi"}], "stream": True, "max_tokens": 1500, "ignore_eos": True}
    body = json.dumps(fields).encode()
    with Command("router", cluster.model, *flags) as router:  # Only uvloop refuses a write to a closed connection.
        url, port = (await asyncio.to_thread(router.wait_for, r"OpenAI (\S+:(\d+)/v1)")).groups()
        async with aiohttp.request("POST", f"{url}/chat/completions", json=fields) as other:
            reader, writer = await asyncio.open_connection("127.0.0.1", int(port))
            writer.write(b"POST /v1/chat/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
            await reader.readuntil(b"data:")
            writer.write(b"GET /health HTTP/1.1\r\n\r\n")
            writer.close()
            text = await other.text()
    assert text.endswith("data: [DONE]\n\n")
    assert '"error"' not in text


async def test_a_request_moves_even_when_new_ones_are_refused_for_lack_of_open_files(cluster, monkeypatch):
    async def answer(request, _fields):
        if sum(len(server.requests) for server in servers) > 1:
            return completion_stream([7], 0)
        monkeypatch.setattr("warmroute_servers.upstream.has_files_beyond", lambda _: False)
        monkeypatch.setattr("warmroute_servers.upstream.Upstream.take_idle", lambda _: None)
        return web.Response(status=503)

    servers = [await ScriptedServer().start() for _ in range(2)]
    for name, server in zip("ab", servers, strict=True):
        server.on_request = answer
        await add_bridge(cluster, name, server)
    router = await cluster.add_router()
    await router.client.generate("hi", max_tokens=1)
    assert [len(server.requests) for server in servers] == [1, 1]
    with pytest.raises(RequestError, match="open files"):
        await router.client.generate("hi", max_tokens=1)


async def test_a_mirror_beside_its_router_needs_no_socket_and_is_missed_when_it_stops(cluster):
    worker = await add_vllm(cluster, "w", bridge={"is_beside_router": True})
    router = await cluster.add_router()
    (rank,) = worker.bridge.workers.values()
    (channel,) = rank.service._channels.values()
    assert channel._transport.get_extra_info("socket") is None
    for cached in (0, 64):
        usage = (await router.client.generate([prompt(0, 70)], max_tokens=2)).usage
        assert usage.cached_tokens == usage.prompts[0].predicted_cached_tokens == cached
    rank.service.suspend("it is away")
    await until(lambda: not rank.service._channels)
    rank.service.resume()
    await until(lambda: rank.service._channels)
