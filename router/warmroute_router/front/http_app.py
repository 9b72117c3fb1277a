"""The HTTP front end: it finds a request's tenant and its route, and answers any error."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus

import msgspec

from warmroute_host.open_files import file_limit
from warmroute_proto.errors import (
    EngineError,
    InvalidRequestError,
    OutOfFilesError,
    ServingError,
    UnauthenticatedError,
    UnavailableError,
)
from warmroute_proto.replies import to_json
from warmroute_router.apis.bodies import ModelField
from warmroute_router.apis.chats import Fields
from warmroute_router.apis.fields import HttpError, typed_fields
from warmroute_router.apis.forwarded import APIS, CHAT, COUNT_TOKENS, MESSAGES, POOLING, RESPONSES, Api
from warmroute_router.apis.skimming import skim_object, with_items_decoded
from warmroute_router.front.access import Access
from warmroute_router.front.agent_routes import AgentRoutes
from warmroute_router.front.errors import HANG_UP, send_error
from warmroute_router.front.exchange import Exchange, Receive, Scope, Send
from warmroute_router.front.forwarded_routes import forward, forwarded_request
from warmroute_router.front.http_protocol import CROWDED
from warmroute_router.front.openai_routes import MODELS_PATH, OpenAiRoutes
from warmroute_router.front.operator_routes import PAGE_FILES, OperatorRoutes
from warmroute_router.front.origins import Origins, is_preflight
from warmroute_router.front.overview import Overview
from warmroute_router.front.prompt_routes import PromptRoutes
from warmroute_router.router import Router

logger = logging.getLogger(__name__)

_GET = ("GET", "HEAD")
_POST = ("POST",)
_PUBLIC_PATHS = ("/health", "/ready", "/metrics", *PAGE_FILES)
"""These hold no tenant's data."""
_RECORDED_PATHS = ("/v1/completions", *(path for path, api in APIS.items() if api.to_chat or api.is_pooling))

_Handler = Callable[[Exchange], Awaitable[None]]
_FieldsHandler = Callable[[Exchange, Fields], Awaitable[None]]


class HttpFront:
    def __init__(self, router: Router, access: Access, origins: Origins) -> None:
        self._router = router
        self._access = access
        self._origins = origins
        operators = OperatorRoutes(router)
        openai = OpenAiRoutes(router)
        agents = AgentRoutes(router)
        prompts = PromptRoutes(router)
        own_handlers = {
            CHAT: openai.chat_completions,
            RESPONSES: agents.responses,
            MESSAGES: agents.messages,
            COUNT_TOKENS: agents.count_tokens,
            **dict.fromkeys(POOLING, self._refuse_pooling),
        }
        self._routes: dict[str, tuple[tuple[str, ...], _Handler]] = {
            "/v1/completions": (_POST, openai.completions),
            **{api.path: (_POST, partial(self._run_or_forward, api, own)) for api, own in own_handlers.items()},
            MODELS_PATH: (_GET, openai.models),
            "/tokenize": (_POST, prompts.tokenize),
            "/detokenize": (_POST, prompts.detokenize),
            "/health": (_GET, self._health),
            "/ready": (_GET, self._ready),
            "/status": (_GET, operators.status),
            "/metrics": (_GET, operators.metrics),
            "/requests": (_GET, operators.requests),
            "/explain": (_POST, prompts.explain),
            **{path: (_GET, page) for path, page in operators.pages.items()},
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        is_recorded = path in _RECORDED_PATHS and not is_preflight(scope["method"], scope["headers"])
        with self._router.observer.trace(path, scope["headers"], is_recorded=is_recorded) as trace:
            exchange = Exchange(scope, receive, send, self._router.admission, trace)
            await self._handle(exchange, is_crowded=CROWDED in scope["state"])

    async def _handle(self, exchange: Exchange, *, is_crowded: bool) -> None:
        self._origins.mark_reply(exchange)
        if is_crowded:
            exchange.reply_headers.append(HANG_UP)
        try:
            if is_preflight(exchange.method, exchange.header_pairs):
                await self._origins.answer_preflight(exchange)
                return
            if exchange.path not in _PUBLIC_PATHS:
                exchange.tenant = exchange.trace.tenant = self._access.identify(exchange.header_pairs)
            elif exchange.path == "/metrics":
                with suppress(UnauthenticatedError):  # It needs no key, but an admin's adds the tenants.
                    exchange.tenant = self._access.identify(exchange.header_pairs)
            exchange.trace.check_id()
            if is_crowded and exchange.method in _POST:
                await exchange.read_body()  # Closing on an unread body would reset the connection, and lose the reply.
                raise OutOfFilesError.at(file_limit())
            await self._find_handler(exchange)(exchange)
        except ServingError as error:
            await send_error(exchange, error)
        except Exception:
            logger.exception("%r failed", exchange.path)
            await send_error(exchange, EngineError("the router failed; see its log"))

    def _find_handler(self, exchange: Exchange) -> _Handler:
        path = MODELS_PATH if exchange.path.startswith(f"{MODELS_PATH}/") else exchange.path
        if path not in self._routes:
            raise HttpError(HTTPStatus.NOT_FOUND, f"no such route; there are {', '.join(self._routes)}")
        methods, handler = self._routes[path]
        if exchange.method not in methods:
            allow = (b"allow", ", ".join(methods).encode())
            raise HttpError(HTTPStatus.METHOD_NOT_ALLOWED, f"use {methods[0]}", [allow])
        return handler

    async def _run_or_forward(self, api: Api, run: _FieldsHandler, exchange: Exchange) -> None:
        """Outside servers know these APIs themselves, and get the request whole. For our own workers, it runs here."""
        exchange.field_names = api.field_names
        body = await exchange.read_body()
        fields = await exchange.digest(partial(skim_object, body))
        with typed_fields():
            name = msgspec.convert(fields, ModelField).model or ""
        exchange.trace.model = self._router.name_of(name)
        model = self._router.pick_for(exchange.tenant, name)
        if not model.has_outside_servers:
            await run(exchange, with_items_decoded(fields))
            return
        request = forwarded_request(api, exchange, body, fields)
        if model.has_own_workers and api.to_chat and await self._router.is_for_own_workers(request):
            try:
                await run(exchange, with_items_decoded(fields))
                return
            except InvalidRequestError:  # A server may take what our engine does not.
                if exchange.is_streaming:
                    raise
        await forward(self._router, exchange, request)

    async def _refuse_pooling(self, exchange: Exchange, fields: Fields) -> None:
        model = self._router.pick(fields.get("model") or "")
        if not model.fleet.known_members:
            raise UnavailableError(model.fleet.describe_lack_of_workers())
        raise InvalidRequestError("it runs on the built-in engine, which only generates text", field="model")

    async def _health(self, exchange: Exchange) -> None:
        await exchange.respond(to_json({"status": "alive"}))

    async def _ready(self, exchange: Exchange) -> None:
        if not await Overview(self._router).is_ready():
            raise UnavailableError(self._router.catalog.describe_lack_of_workers())
        await exchange.respond(to_json({"status": "ready"}))
