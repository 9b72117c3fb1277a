"""One bridge for each listed server, while servers fail, come and go."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest

from tests.support.cluster import GREEDY, QUICK, prompt
from tests.support.ports import free_port
from tests.support.vllm import ScriptedServer, StandIn
from tests.support.waiting import until
from warmroute.lab.stand_in.server import StandInConfig
from warmroute_proto.errors import StartError
from warmroute_servers.backend import Server
from warmroute_workers.bridge.config import BridgeConfig
from warmroute_workers.bridge.supervisor import run_bridges
from warmroute_workers.config import EngineConfig


class Rig:
    """A router, stand-ins, and a supervisor whose source it is."""

    def __init__(self, cluster, router, stack):
        self.cluster = cluster
        self.router = router
        self._stack = stack
        self._lists = asyncio.Queue()

    async def watch(self):
        while True:
            yield await self._lists.get()
            self._lists.task_done()

    async def relist(self, *servers):
        self._lists.put_nowait(servers)
        await self._lists.join()

    async def start_server(self, **settings):
        engine = EngineConfig(self.cluster.model, simulated=True, speeds=QUICK, cache_tokens=65536)
        stand_in = await StandIn(StandInConfig(engine, **settings)).start()
        self._stack.push_async_callback(stand_in.stop)
        return stand_in

    async def supervise(self, *servers, **settings):
        self._lists.put_nowait(servers)
        config = BridgeConfig(self.cluster.model, self.cluster.redis.url, "test", **settings)
        supervisor = await self._stack.enter_async_context(run_bridges(config, self))
        self._stack.callback(asyncio.create_task(supervisor.watch()).cancel)
        return supervisor

    async def until_routed_to(self, *servers):
        await until(lambda: self.router.workers.keys() == {server.url.removeprefix("http://") for server in servers})

    async def start_held_request(self, stand_in):
        """A request that ends once the stand-in's gate opens."""
        stand_in.gate.close()
        request = asyncio.create_task(self.router.client.generate([prompt(0, 40)], max_tokens=3, **GREEDY))
        await until(lambda: stand_in.gate.is_blocking)
        return request


@pytest.fixture
async def rig(cluster):
    async with AsyncExitStack() as stack:
        yield Rig(cluster, await cluster.add_router(), stack)


def at(port):
    return Server(f"http://127.0.0.1:{port}")


async def test_a_server_that_is_down_at_the_start_holds_up_no_other_and_joins_later(rig, caplog):
    port = free_port()
    up = await rig.start_server()
    await rig.supervise(at(port), Server(up.url))
    await rig.until_routed_to(up)
    assert f"cannot reach the server at {at(port).url}" in caplog.text

    late = await rig.start_server(port=port)
    await rig.until_routed_to(up, late)
    assert f"the bridge to {late.url} has started" in caplog.text


async def test_the_start_fails_and_names_every_server_if_none_answers(rig):
    first, second = at(free_port()), at(free_port())
    with pytest.raises(
        StartError, match=f"cannot reach the server at {first.url}.*cannot reach the server at {second.url}"
    ):
        await rig.supervise(first, second)


async def test_a_proxy_whose_server_is_down_counts_as_down(rig, caplog):
    up = await rig.start_server()
    proxy = await ScriptedServer().start()
    proxy.models_status = 502
    try:
        await rig.supervise(Server(proxy.url), Server(up.url))
    finally:
        await proxy.stop()
    await rig.until_routed_to(up)
    assert "answers with status 502" in caplog.text


async def test_a_wrong_setting_is_fatal_in_the_first_list_and_stops_the_bridges_before_it(rig):
    up = await rig.start_server()
    locked = await rig.start_server(api_key="secret")
    with pytest.raises(StartError, match="wants a --vllm-api-key"):
        await rig.supervise(Server(up.url), Server(locked.url))
    assert not await rig.router.running.router.model.fleet._store.roster()


async def test_a_wrong_setting_in_a_later_list_is_logged_once_and_can_be_put_right(rig, caplog):
    up = await rig.start_server()
    locked = await rig.start_server(api_key="secret")
    supervisor = await rig.supervise(Server(up.url))
    tries = []
    running = supervisor._running
    supervisor._running = lambda server: tries.append(server) or running(server)
    await rig.relist(Server(up.url), Server(locked.url))
    await until(lambda: len(tries) > 3)
    assert caplog.text.count("wants a --vllm-api-key") == 1

    await rig.relist(Server(up.url), Server(locked.url, api_key="secret"))
    await rig.until_routed_to(up, locked)


async def test_a_bridge_that_crashes_is_restarted_and_the_other_is_left_alone(rig, caplog):
    stand_ins = [await rig.start_server() for _ in range(2)]
    unlucky, other = (Server(stand_in.url) for stand_in in stand_ins)
    supervisor = await rig.supervise(unlucky, other)
    before = dict(supervisor.bridges)
    before[unlucky]._backend.read_ranks = lambda: 1 / 0
    await until(lambda: supervisor.bridges.get(unlucky, before[unlucky]) is not before[unlucky])
    assert supervisor.bridges[other] is before[other]
    assert "ZeroDivisionError" in caplog.text
    await rig.until_routed_to(*stand_ins)


async def test_a_server_that_leaves_the_list_finishes_its_requests_before_its_url_is_used_again(rig):
    stand_in = await rig.start_server()
    server = Server(stand_in.url)
    supervisor = await rig.supervise(server)
    await rig.until_routed_to(stand_in)
    request = await rig.start_held_request(stand_in)

    renewed = replace(server, api_key="new")
    await rig.relist(renewed)
    await rig.until_routed_to()
    assert len(stand_in.running.ranks[0].jobs) == 1, "a second bridge has sent its probe"
    assert [*supervisor.bridges] == [server]
    stand_in.gate.open()
    assert len((await request).choices[0].token_ids) == 3
    await rig.until_routed_to(stand_in)
    assert [*supervisor.bridges] == [renewed]


async def test_draining_ends_every_bridge_and_starts_no_more(rig):
    first, second = [await rig.start_server() for _ in range(2)]
    supervisor = await rig.supervise(Server(first.url))
    await rig.until_routed_to(first)
    request = await rig.start_held_request(first)
    draining = asyncio.create_task(supervisor.drain())
    await rig.until_routed_to()
    await rig.relist(Server(first.url), Server(second.url))
    assert not draining.done()

    first.gate.open()
    await draining
    assert len((await request).choices[0].token_ids) == 3
    await until(lambda: not supervisor._keepers, seconds=2)
