"""Servers of other kinds than vLLM: scripted ones, and ones that pass their work on to the stand-in.

What they say of SGLang is from the source of 1.0.1.
"""

from contextlib import AsyncExitStack

import aiohttp
from aiohttp import web

from tests.support.cluster import QUICK
from tests.support.vllm import ScriptedServer, StandIn, add_bridge
from warmroute.lab.stand_in.server import StandInConfig
from warmroute_workers.config import EngineConfig


class ScriptedSglang(ScriptedServer):
    def __init__(self, page_size=1, **info):
        super().__init__()
        self.models = {"data": [{"id": "m", "owned_by": "sglang", "max_model_len": 1024}]}
        ports = [int(endpoint.rpartition(":")[2]) for endpoint in (self.endpoint, self.replay_endpoint)]
        events = {"endpoint_host": "127.0.0.1", "endpoint_port_base": ports[0], "replay_endpoint_port_base": ports[1]}
        self.info = {"page_size": page_size, "max_total_num_tokens": 65536, "enable_cache_report": True}
        self.info |= {"kv_events": {**events, "block_size": page_size}, **info}
        self.loads = []

    async def _handle(self, request):
        assert request.path != "/health", "that generates a token"
        pages = {"/server_info": self.info, "/v1/loads": {"loads": self.loads}, "/ready": {}, "/v1/models": self.models}
        if request.path in pages:
            return web.json_response(pages[request.path])
        if request.path in ("/metrics", "/kv_event_sources") or request.path.endswith("/render"):
            raise web.HTTPNotFound
        return await self._answer(request)

    async def _answer(self, request):
        return await super()._handle(request)


class ScriptedOpenAi(ScriptedServer):
    def __init__(self):
        super().__init__()
        self.models = {"data": [{"id": "m", "owned_by": "somebody"}]}
        self.is_vllm = False

    async def _handle(self, request):
        if self.is_vllm:
            return await super()._handle(request)
        if request.path == "/v1/models":
            return web.json_response(self.models)
        if not request.path.startswith("/v1/"):
            raise web.HTTPNotFound
        return await self._answer(request)

    async def _answer(self, request):
        fields = await request.json()
        self.requests.append((request, fields))
        return await self.on_request(request, fields)


class _Front:
    """Has the stand-in answer."""

    async def open(self, stand_in):
        self.stand_in, self.gate, self._stack = stand_in, stand_in.gate, AsyncExitStack()
        self._stack.push_async_callback(stand_in.stop)
        self._session = await self._stack.enter_async_context(aiohttp.ClientSession(stand_in.url))
        async with self._session.get("/v1/models") as reply:
            owner = self.models["data"][0]["owned_by"]
            self.models = {"data": [card | {"owned_by": owner} for card in (await reply.json())["data"]]}
        return await self.start()

    @property
    def is_idle(self):
        return self.stand_in.is_idle

    async def stop(self):
        await super().stop()
        await self._stack.aclose()

    async def _answer(self, request):
        fields = await request.json()
        self.requests.append((request, fields))
        try:
            reworded = self.reword(request.path, dict(fields))
        except ValueError as error:
            return web.json_response({"object": "error", "message": str(error), "code": 400}, status=400)
        async with self._session.post(request.path, json=reworded) as reply:
            response = web.StreamResponse(status=reply.status, headers={"Content-Type": reply.content_type})
            await response.prepare(request)
            async for piece in reply.content.iter_any():
                await response.write(piece)
        return response


class OpenAiFront(_Front, ScriptedOpenAi):
    def reword(self, path, fields):
        return {name: value for name, value in fields.items() if name not in ("cache_salt", "return_token_ids")}


class SglangFront(_Front, ScriptedSglang):
    """With pages of one token."""

    async def open(self, stand_in):
        (rank,) = stand_in.running.ranks
        rank.sockets.publish = lambda events, _: self.publish([*map(_as_pages, events)])
        return await super().open(stand_in)

    def reword(self, path, fields):
        if fields.get("top_k") == 0:
            raise ValueError("top_k must be -1 (disable) or at least 1")
        if path == "/v1/chat/completions" and fields.get("stream") and fields.get("return_token_ids"):
            raise ValueError("return_token_ids is not supported with streaming")
        if fields.get("ignore_eos"):
            fields.pop("stop_token_ids", None)
        return fields | {"model": fields.get("model", "").partition(":")[2] or self.models["data"][0]["id"]}


def _as_pages(event):
    names = [name - 2**63 - at for name in event["block_hashes"] for at in reversed(range(16))]
    if event["type"] == "BlockRemoved":
        return {"type": "BlockRemoved", "block_hashes": names, "medium": "GPU"}
    parent = event["parent_block_hash"]
    salts = [key for key in event["extra_keys"][0] or () if key != event["lora_name"]]
    kept = {name: event[name] for name in ("type", "token_ids", "medium", "lora_name")}
    pages = {"block_hashes": names, "parent_block_hash": parent and parent - 2**63, "block_size": 1}
    return {**kept, **pages, "cache_salt": salts[0] if salts else None}


async def add_other(cluster, kind, name, *, bridge=None, **engine):
    """`kind` is "sglang" or "openai"."""
    engine = {"model": cluster.model, "simulated": True, "speeds": QUICK, "cache_tokens": 65536, **engine}
    cluster.model = engine["model"]
    stand_in = await StandIn(StandInConfig(EngineConfig(**engine), served_names=("theirs",))).start()
    front = await {"sglang": SglangFront, "openai": OpenAiFront}[kind]().open(stand_in)
    worker = await add_bridge(cluster, name, front, **(bridge or {}))
    if kind == "sglang":
        await front.until_subscribed()
    return worker
