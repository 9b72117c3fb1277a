"""The stand-in's HTTP routes, and its life from loading the engines to closing the sockets."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

import msgspec
from aiohttp import web

from warmroute.lab.stand_in import shapes
from warmroute.lab.stand_in.ailments import Ailment, Condition
from warmroute.lab.stand_in.conversations import Json, read_chat, read_message, read_response
from warmroute.lab.stand_in.events import EventSockets
from warmroute.lab.stand_in.prompts import PromptReader
from warmroute.lab.stand_in.rank import Rank
from warmroute_host.background import in_background
from warmroute_host.checkpoint import Checkpoint
from warmroute_host.sockets import join_address, listen
from warmroute_proto.errors import InvalidRequestError, ServingError, UnknownModelError, UpstreamError
from warmroute_proto.link.jobs import Update
from warmroute_proto.link.wire import MAX_MESSAGE_BYTES
from warmroute_workers.config import EngineConfig
from warmroute_workers.loading import LoadedEngine, load_engine

_VERSION = "0.32.0+warmroute.stand.in"
_TIMED_STREAMS = 10_000
_CHAT_ROUTES = {
    "/v1/chat/completions": (read_chat, shapes.ChatShape),
    "/v1/responses": (read_response, shapes.ResponseShape),
    "/v1/messages": (read_message, shapes.MessageShape),
}


@dataclass(frozen=True)
class StandInConfig:
    engine: EngineConfig
    served_names: tuple[str, ...] = ()
    host: str = "127.0.0.1"
    port: int = 0
    ranks: int = 1
    events_port: int | None = 0
    """Of rank 0; later ranks count up from it. 0 takes free ports, and None turns events off."""
    replay_port: int | None = 0
    replay_batches: int = 10_000
    prompt_tokens_details: bool = True
    preamble: str = ""
    """Text in front of every chat, which makes the stand-in render unlike the model's template."""
    remembers_text: bool = False
    """Whether a chat's text between two added tokens is tokenized only once."""
    scale_out: bool = True
    """Whether the `/render` routes are open, as with vLLM's `--enable-scale-out`."""
    api_key: str = field(default="", repr=False)
    idle_seconds: float = 5.0
    """After which an unused connection is closed, as vLLM does."""
    other_metrics: str = ""
    """Lines to add to /metrics, where vLLM has hundreds that warmroute does not use."""


@dataclass(frozen=True)
class RunningStandIn:
    url: str
    ranks: list[Rank]
    stepping: list[asyncio.Task[Any]]
    condition: Condition

    async def watch(self) -> None:
        """Waits for as long as all is well, and raises if an engine crashes."""
        ended, _ = await asyncio.wait(self.stepping, return_when=asyncio.FIRST_COMPLETED)
        ended.pop().result()


@asynccontextmanager
async def run_stand_in(
    config: StandInConfig, *, load: Callable[[EngineConfig], LoadedEngine] = load_engine
) -> AsyncIterator[RunningStandIn]:
    """Serve until the block is left. Raises StartError."""
    async with AsyncExitStack() as stack:
        http_socket = stack.enter_context(listen(config.host, config.port, "HTTP (--port)"))
        reader = await in_background(lambda: _open_reader(config))
        ranks, stepping = [], []
        condition = Condition()
        for number in range(config.ranks):
            sockets = None
            if config.events_port is not None:
                port, replay_port = (first and first + number for first in (config.events_port, config.replay_port))
                sockets = EventSockets(config.host, port or 0, replay_port, config.replay_batches)
                stack.callback(sockets.close)
            ranks.append(Rank(number, (await in_background(lambda: load(config.engine))).core, sockets, condition))
            stepping.append(asyncio.create_task(ranks[-1].run_forever()))
            stack.callback(stepping[-1].cancel)
        runner = web.AppRunner(
            _Routes(config, reader, ranks, condition).application(),
            handler_cancellation=True,
            access_log=None,
            keepalive_timeout=config.idle_seconds,
            shutdown_timeout=0.01,
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, http_socket).start()
        url = f"http://{join_address(config.host, http_socket.getsockname()[1])}"
        yield RunningStandIn(url, ranks, stepping, condition)


def _open_reader(config: StandInConfig) -> PromptReader:
    return PromptReader(Checkpoint.open(config.engine.model), config.preamble, remembers_text=config.remembers_text)


class _Routes:
    def __init__(self, config: StandInConfig, reader: PromptReader, ranks: list[Rank], condition: Condition) -> None:
        self._condition = condition
        self._config, self._reader, self._ranks = config, reader, ranks
        self._names = config.served_names or (config.engine.model,)
        self._adapters = [adapter.name for adapter in ranks[0].core.adapters]
        self._context_tokens = ranks[0].core.runner.context_tokens
        self._first_token_seconds: deque[tuple[str, float]] = deque(maxlen=_TIMED_STREAMS)

    def application(self) -> web.Application:
        application = web.Application(middlewares=[self._guard], client_max_size=MAX_MESSAGE_BYTES)
        for path in ("/health", "/version"):
            application.router.add_get(path, self._version)
        application.router.add_get("/v1/models", self._models)
        application.router.add_get("/kv_event_sources", self._event_sources)
        application.router.add_get("/metrics", self._metrics)
        application.router.add_get("/stand_in/first_token_seconds", self._first_tokens)
        application.router.add_get("/stand_in/attempts", self._attempts)
        application.router.add_post("/stand_in/ailment", self._ail)
        for path in ("/v1/completions", *_CHAT_ROUTES):
            application.router.add_post(path, self._generate)
            application.router.add_post(f"{path}/render", self._render)
        for path in ("/tokenize", "/v1/messages/count_tokens"):
            application.router.add_post(path, self._tokenize)
        return application

    @web.middleware
    async def _guard(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        key = self._config.api_key
        if key and request.path.startswith("/v1") and request.headers.get("Authorization") != f"Bearer {key}":
            return _json({"error": "Unauthorized"}, HTTPStatus.UNAUTHORIZED)
        try:
            return await handler(request)
        except (ServingError, msgspec.DecodeError) as error:
            status = error.status if isinstance(error, ServingError) else HTTPStatus.BAD_REQUEST
            return _json({"error": {"message": str(error), "type": HTTPStatus(status).phrase, "code": status}}, status)

    async def _version(self, _: web.Request) -> web.Response:
        return _json({"version": _VERSION})

    async def _models(self, _: web.Request) -> web.Response:
        base = {"parent": None, "root": self._config.engine.model, "max_model_len": self._context_tokens}
        cards: list[Json] = [{"id": name, **base} for name in self._names]
        cards += [{"id": name, "parent": self._names[0], "max_model_len": None} for name in self._adapters]
        return _json({"object": "list", "data": [{**card, "object": "model", "owned_by": "vllm"} for card in cards]})

    async def _event_sources(self, _: web.Request) -> web.Response:
        settings = {"enable_kv_cache_events": True, "publisher": "zmq", "topic": ""}
        return _json(
            {
                rank.number: {**settings, "endpoint": sockets.endpoint, "replay_endpoint": sockets.replay_endpoint}
                for rank in self._ranks
                if (sockets := rank.sockets)
            }
        )

    async def _metrics(self, _: web.Request) -> web.Response:
        ailment = self._condition.ailment
        await asyncio.sleep(ailment.metrics_seconds)
        lines = []
        for rank in self._ranks:
            layout, gauges, cache_tokens = rank.core.cache.layout, rank.gauges, rank.core.cache_tokens
            settings = {
                "block_size": layout.scheduler_block_tokens,
                "enable_prefix_caching": self._config.engine.prefix_caching,
                "kv_cache_size_tokens": cache_tokens,
                "num_gpu_blocks": cache_tokens // layout.scheduler_block_tokens * len(self._ranks),
                "prefix_match_unit": layout.hash_unit_tokens if layout.partial_hits else None,
            }
            values = {
                "num_requests_running": rank.tally.running,
                "num_requests_waiting": max(0, len(rank.jobs) - rank.tally.running),
                "kv_cache_usage_perc": gauges.pinned_tokens / cache_tokens,
                "num_preemptions_total": gauges.preemptions,
                **rank.tally.totals,
            }
            labels = ",".join(f'{name}="{value}"' for name, value in settings.items())
            lines.append(f'vllm:cache_config_info{{engine="{rank.number}",{labels}}} 1.0\n')
            lines += [f'vllm:{name}{{engine="{rank.number}"}} {value}\n' for name, value in values.items()]
            awake = f'engine="{rank.number}",sleep_state="awake"'
            lines.append(f"vllm:engine_sleep_state{{{awake}}} {float(not ailment.is_asleep)}\n")
        return web.Response(text="".join(lines) + self._config.other_metrics)

    async def _attempts(self, _: web.Request) -> web.Response:
        return _json(self._condition.attempts)

    async def _ail(self, request: web.Request) -> web.Response:
        self._condition.change(msgspec.json.decode(await request.read(), type=Ailment))
        return web.Response()

    async def _first_tokens(self, _: web.Request) -> web.Response:
        """By the id of each recent stream, the time from its request's last byte to its first token.

        vLLM has no such route. With it, a benchmark can take the server's share out of what a caller waited.
        """
        return _json(dict(self._first_token_seconds))

    async def _tokenize(self, request: web.Request) -> web.Response:
        fields = await _read_fields(request)
        if request.path.endswith("/count_tokens"):
            return _json({"input_tokens": len(self._reader.chat(fields, read_message))})
        fields.pop("reasoning_effort", None)  # Which vLLM 0.32 does not read here.
        tokens = self._reader.chat(fields, read_chat) if "messages" in fields else self._reader.plain(fields)
        return _json({"count": len(tokens), "max_model_len": self._context_tokens, "tokens": tokens})

    async def _render(self, request: web.Request) -> web.Response:
        if not self._config.scale_out:
            message = "Scale-out endpoints are disabled. Restart vllm serve with --enable-scale-out to enable them."
            return _json({"error": {"message": message, "code": HTTPStatus.FORBIDDEN}}, HTTPStatus.FORBIDDEN)
        fields = await _read_fields(request)
        if route := _CHAT_ROUTES.get(request.path.removesuffix("/render")):
            return _json({"token_ids": self._reader.chat(fields, route[0])})
        return _json([{"token_ids": self._reader.plain(fields)}])

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        await request.read()
        self._condition.attempts += 1
        ailment = self._condition.ailment
        if ailment.status:
            raise UpstreamError("the stand-in was told to refuse all work", ailment.status)
        if ailment.swallows:
            await asyncio.Future()
        read_at = time.perf_counter()
        fields = await _read_fields(request)
        model = fields.get("model", self._names[0])
        if model not in (*self._names, *self._adapters):
            raise UnknownModelError(f"The model `{model}` does not exist.")
        convert, kind = _CHAT_ROUTES.get(request.path, (None, shapes.CompletionShape))
        token_ids: Sequence[int] = self._reader.chat(fields, convert) if convert else self._reader.plain(fields)
        submit = self._reader.submit(fields, token_ids, "" if model in self._names else model, kind.default_max_tokens)
        shape = kind(fields, submit, reports_cached_tokens=self._config.prompt_tokens_details)
        with self._choose_rank(request).job(submit) as updates:
            if fields.get("stream"):
                # The engine's refusal must come while a status can be sent.
                opening = _encode(shape, shape.add(await anext(updates)))
                self._first_token_seconds.append((shape.reply_id, time.perf_counter() - read_at))
                return await _stream(request, shape, opening, updates)
            async for update in updates:
                shape.add(update)
        return _json(shape.whole())

    def _choose_rank(self, request: web.Request) -> Rank:
        wanted = request.headers.get("X-data-parallel-rank")
        if wanted is None or request.path == "/v1/responses":  # That route of vLLM 0.32 does not read the header.
            return min(self._ranks, key=lambda rank: len(rank.jobs))
        if not wanted.isdecimal() or int(wanted) >= len(self._ranks):
            raise InvalidRequestError(f"data_parallel_rank {wanted} is out of range")
        return self._ranks[int(wanted)]


async def _stream(
    request: web.Request, shape: shapes.Shape, opening: bytes, updates: AsyncIterator[Update]
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    with suppress(ConnectionResetError):  # A write can come before the cancellation, when the caller has just left.
        await response.prepare(request)
        await response.write(opening)
        async for update in updates:
            await response.write(_encode(shape, shape.add(update)))
        ending = b"" if shape.names_events else b"data: [DONE]\n\n"
        await response.write_eof(_encode(shape, shape.closing_events()) + ending)
    return response


def _encode(shape: shapes.Shape, events: list[shapes.Json]) -> bytes:
    names = [f"event: {event['type']}\n".encode() if shape.names_events else b"" for event in events]
    return b"".join(
        b"%bdata: %b\n\n" % (name, msgspec.json.encode(event)) for name, event in zip(names, events, strict=True)
    )


async def _read_fields(request: web.Request) -> Json:
    fields = msgspec.json.decode(await request.read(), type=Json)
    return {name: value for name, value in fields.items() if value is not None}


def _json(value: object, status: int = HTTPStatus.OK) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")
