"""A router and its mirrors in the test's own event loop, in front of servers of several models."""

import asyncio
import json
import threading
from contextlib import AsyncExitStack
from dataclasses import replace

import aiohttp

from tests.support.cluster import QUICK
from tests.support.vllm import ScriptedServer, StandIn
from tests.support.waiting import until
from warmroute.lab.stand_in.server import StandInConfig
from warmroute_host.settings import Settings
from warmroute_router.config import RouterConfig
from warmroute_router.models import catalog
from warmroute_router.server import run_router
from warmroute_servers.backend import Server
from warmroute_servers.sources import ListedServers
from warmroute_workers.bridge.config import BridgeConfig
from warmroute_workers.bridge.supervisor import run_bridges
from warmroute_workers.config import EngineConfig


def name_of(server):
    return server.url.removeprefix("http://")


def slow_down_loading(monkeypatch, cluster):
    """Routers load that cluster's files only once the returned event is set."""
    may_load = threading.Event()
    open_files = catalog._open_files

    def open_slowly(member, settings):
        assert member.cluster != cluster or may_load.wait(20)
        return open_files(member, settings)

    monkeypatch.setattr(catalog, "_open_files", open_slowly)
    return may_load


class Fleet:
    def __init__(self, redis, model, stack: AsyncExitStack):
        self.redis = redis
        self.model = model
        self.stack = stack
        self._mirrors = AsyncExitStack()

    async def stand_in(self, *names, engine=None, **settings):
        engine = {"model": self.model, "simulated": True, "speeds": QUICK, "cache_tokens": 65536, **(engine or {})}
        server = await StandIn(StandInConfig(EngineConfig(**engine), names, **settings)).start()
        self.stack.push_async_callback(server.stop)
        return server

    async def scripted(self, name, root=None):
        server = await ScriptedServer().start()
        server.models = {"data": [{"id": name, "root": root, "max_model_len": 1024}]}
        self.stack.push_async_callback(server.stop)
        return server

    async def start_router(self, *, given="", cluster="", settings=None, **more):
        """`given` is the name of a MODEL."""
        names = (given,) if given else ()
        config = RouterConfig(given and self.model, names, self.redis.url, cluster or given, grpc_port=0, http_port=0)
        config = replace(config, settings=settings or Settings(), **more)
        self.running = await self.stack.enter_async_context(run_router(config))
        self.router = self.running.router
        self.http = await self.stack.enter_async_context(aiohttp.ClientSession(self.running.http_url))

    async def start(self, *servers, bridge=None, **router):
        await self.start_router(**router)
        await self.start_mirrors(*servers, **(bridge or {}))

    async def start_mirrors(self, *servers, **settings):
        """In place of those that run."""
        await self._mirrors.aclose()
        own = self.running.config
        config = BridgeConfig(own.model, self.redis.url, own.cluster, served_names=own.served_names, relays=False)
        self.source = ListedServers(tuple(Server(server.url) for server in servers))
        self.supervisor = await self._mirrors.enter_async_context(run_bridges(replace(config, **settings), self.source))
        self._mirrors.callback(asyncio.create_task(self.supervisor.watch()).cancel)
        self.stack.push_async_callback(self._mirrors.aclose)

    def relist(self, *servers):
        self.source.relist(tuple(Server(server.url) for server in servers))

    async def until_serving(self, **servers_by_model):
        wanted = {(model, name_of(each)) for model, servers in servers_by_model.items() for each in servers}
        await until(lambda: {(worker.served_as, worker.name) for worker in self.router.status().workers} == wanted)

    async def get(self, path):
        async with self.http.get(path) as reply:
            return await reply.text() if path == "/metrics" else await reply.json()

    async def post(self, path, **fields):
        async with self.http.post(path, json=fields) as reply:
            return reply.status, json.loads(await reply.read())

    async def chat(self, model, text="Hello", **fields):
        messages = [{"role": "user", "content": text}]
        return await self.post("/v1/chat/completions", model=model, messages=messages, max_tokens=2, **fields)

    async def who_answers(self, model, text="Hello"):
        """The worker's name, or else the error's status."""
        status, reply = await self.post("/v1/completions", model=model, prompt=text, max_tokens=1)
        return reply["usage"]["prompts"][0]["worker"] if status == 200 else status
