"""Bridges in the test's own event loop, to stand-in servers and to scripted ones."""

import asyncio
import json
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

import msgspec
import zmq
import zmq.asyncio
from aiohttp import web

from tests.support.cluster import QUICK, Gate
from tests.support.ports import free_port
from tests.support.waiting import until
from warmroute.lab.stand_in.server import StandInConfig, run_stand_in
from warmroute_servers.backend import FixedServers, Server
from warmroute_workers.bridge.bridge import Bridge
from warmroute_workers.bridge.config import BridgeConfig
from warmroute_workers.bridge.supervisor import run_bridges
from warmroute_workers.config import EngineConfig
from warmroute_workers.loading import load_engine


@dataclass
class StandIn:
    config: StandInConfig
    stack: AsyncExitStack = field(default_factory=AsyncExitStack)

    async def start(self):
        def load(config):
            loaded = load_engine(config)
            self.core, self.gate = loaded.core, Gate(loaded.core.runner)
            return loaded

        self.running = await self.stack.enter_async_context(run_stand_in(self.config, load=load))
        self.url = self.running.url
        return self

    @property
    def is_idle(self):
        return all(rank.core.is_idle and not rank.jobs for rank in self.running.ranks)

    async def stop(self):
        self.gate.open()
        await self.stack.aclose()


@dataclass
class BridgedWorker:
    """Fits among a `Cluster`'s workers."""

    bridge: Bridge
    server: "StandIn | ScriptedServer"
    stack: AsyncExitStack

    @property
    def member(self):
        return next(iter(self.bridge.workers.values())).service.member

    @property
    def gate(self):
        return self.server.gate

    @property
    def is_idle(self):
        return self.server.is_idle

    async def until_published(self):
        """Wait until the index has every batch of a scripted server, and routers have the worker's id."""
        (worker,) = self.bridge.workers.values()
        await until(lambda: worker.cache._feed._sequencer._next == self.server.next_number)
        await worker.service.publisher.settled()
        return worker.service.publisher.worker_id

    async def stop(self):
        await self.stack.aclose()
        await self.server.stop()

    async def kill(self):
        await self.server.stop()
        await self.stack.aclose()


async def add_bridge(cluster, name, server, *, relays=False, is_beside_router=False, **settings):
    stack = AsyncExitStack()
    config = BridgeConfig(
        cluster.model, cluster.redis.url, "test", name=name, relays=relays, is_beside_router=is_beside_router
    )
    try:
        supervisor = await stack.enter_async_context(
            run_bridges(config, FixedServers((Server(server.url, **settings),)))
        )
    except BaseException:
        await server.stop()
        raise
    (bridge,) = supervisor.bridges.values()
    cluster.workers[name] = BridgedWorker(bridge, server, stack)
    names = {member.name for member in supervisor.members}
    await until(lambda: all(names <= router.workers.keys() for router in cluster.routers))
    return cluster.workers[name]


async def until_current(cluster):
    """Wait until every router has all that the scripted servers have published."""
    ids = {name: await worker.until_published() for name, worker in cluster.workers.items()}

    def is_current(router):
        return {state.member.name: state.report.worker_id for state in router.running.router.model.fleet.links} == ids

    await until(lambda: all(map(is_current, cluster.routers)))


async def add_vllm(cluster, name, *, server=None, bridge=None, **engine):
    """A stand-in behind a bridge. `server` and `bridge` are their settings."""
    engine = {"model": cluster.model, "simulated": True, "speeds": QUICK, "cache_tokens": 65536, **engine}
    cluster.model = engine["model"]
    config = StandInConfig(EngineConfig(**engine), **{"served_names": ("theirs",), **(server or {})})
    return await add_bridge(cluster, name, await StandIn(config).start(), **(bridge or {}))


class ScriptedServer:
    """Sends the batches that a test gives it. Its publisher connects, as vLLM's does when given a plain address."""

    is_idle = True

    def __init__(self, metrics='vllm:cache_config_info{block_size="16",num_gpu_blocks="4096"} 1.0', *, replays=True):
        self.metrics, self.replays = metrics, replays
        self.is_healthy = True
        self.models = {"data": [{"id": "m", "max_model_len": 1024}]}
        self.models_status = 200
        self.version = None
        self.scored = None
        """The answer to a bridge's request for the logprobs of a prompt. None refuses it."""
        self.scoring_requests = []
        self.tokens = None
        """Its answer to /tokenize, if it has that route."""
        self.resumes = True
        """What it shows a bridge's probe of whether it runs given prompt ids."""
        self.buffer = []
        self.next_number = 0
        self.requests = []
        self.on_request = None
        """Takes a request and its fields, and returns the response. The default is one token and no hit."""
        self.on_pooling = None
        """The same for embeddings and reranking, which it lacks by default."""
        self.questions = []
        self.on_question = None
        """The same for the `/render` routes, which it lacks by default."""
        self._context = zmq.asyncio.Context()
        self._context.linger = 0
        self.endpoint, self.replay_endpoint = (f"tcp://127.0.0.1:{free_port()}" for _ in range(2))

    async def start(self):
        await self._open_sockets()
        application = web.Application(client_max_size=2**27)
        application.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.01, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def stop(self):
        self._replaying.cancel()
        self._context.destroy()
        await self._runner.cleanup()

    async def restart_publisher(self):
        self._replaying.cancel()
        self._context.destroy()
        self._context, self.buffer, self.next_number = zmq.asyncio.Context(), [], 0
        self._context.linger = 0
        await self._open_sockets()

    async def until_subscribed(self):
        assert await self._live.poll(20_000), "no subscriber came"
        await self._live.recv()

    async def publish(self, batch, *, copies=1):
        """`batch` is a payload or a list of events. With no copies it only enters the replay buffer."""
        payload = batch if isinstance(batch, bytes) else msgspec.msgpack.encode([_now(), batch, 0])
        self.buffer.append([b"topic", self.next_number.to_bytes(8), payload])
        self.next_number += 1
        for _ in range(copies):
            await self.send(self.buffer[-1])

    async def send(self, frames):
        await self._live.send_multipart(frames)

    async def _open_sockets(self):
        self._live, replay = self._context.socket(zmq.XPUB), self._context.socket(zmq.ROUTER)
        self._live.reconnect_ivl = 5
        self._live.connect(self.endpoint)
        await until(lambda: _try_bind(replay, self.replay_endpoint))
        self._replaying = asyncio.create_task(self._replay_forever(replay))

    async def _replay_forever(self, socket):
        while True:
            client, _, first = await socket.recv_multipart()
            for frames in [*(frames for frames in self.buffer if frames[1] >= first), [b"", b"\xff" * 8, b""]]:
                await socket.send_multipart([client, b"", *frames])

    async def _handle(self, request):
        source = {"endpoint": self.endpoint, "replay_endpoint": self.replay_endpoint if self.replays else None}
        pages = {"/v1/models": self.models, "/kv_event_sources": {"0": source}}
        if request.path in pages:
            return web.json_response(pages[request.path], status=self.models_status)
        if request.path in ("/health", "/metrics"):
            return web.Response(text=self.metrics, status=200 if self.is_healthy else 503)
        fields = await request.json() if request.method == "POST" else {}
        if fields.get("echo") and "stream" not in fields:
            self.scoring_requests.append(fields)
            return web.json_response(self.scored, status=200 if self.scored else 400)
        if "kv_transfer_params" in fields and "stream" not in fields:
            return web.json_response({"usage": {"prompt_tokens": 2 if self.resumes else 4}})
        if request.path == "/tokenize" and self.tokens and "prompt" in fields:
            return web.json_response({"tokens": self.tokens})
        if request.path.endswith("/render"):
            self.questions.append(fields)
            return await self.on_question(request, fields) if self.on_question else web.Response(status=404)
        if request.path == "/version" and self.version:
            return web.json_response({"version": self.version})
        if request.path in ("/v1/embeddings", "/v1/rerank"):
            return await self.on_pooling(request, fields) if self.on_pooling else web.Response(status=404)
        if request.path in ("/version", "/tokenize") or (request.path == "/v1/completions" and "stream" not in fields):
            raise web.HTTPNotFound
        self.requests.append((request, fields))
        return await self.on_request(request, fields) if self.on_request else completion_stream([7], 0)


def completion_stream(token_ids, cached_tokens):
    usage = {"prompt_tokens_details": {"cached_tokens": cached_tokens}}
    choice = {"index": 0, "text": "", "token_ids": token_ids, "finish_reason": "length"}
    return event_stream(json.dumps({"choices": [choice]}), json.dumps({"choices": [], "usage": usage}), "[DONE]")


def event_stream(*data):
    return web.Response(text="".join(f"data: {item}\n\n" for item in data), content_type="text/event-stream")


async def open_event_stream(request, first):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    await response.write(f"data: {json.dumps(first)}\n\n".encode())
    return response


def stored(names, token_ids, parent=None, block_size=16, **fields):
    blocks = {"block_hashes": names, "parent_block_hash": parent, "token_ids": token_ids, "block_size": block_size}
    return {"type": "BlockStored", **blocks, "lora_id": None, "medium": "GPU", "lora_name": None, **fields}


def removed(*names, **fields):
    return {"type": "BlockRemoved", "block_hashes": names, "medium": "GPU", **fields}


def _now():
    return asyncio.get_running_loop().time()


def _try_bind(socket, endpoint):
    try:
        return socket.bind(endpoint)
    except zmq.ZMQError:  # A closed socket lets go of its port a moment later.
        return None
