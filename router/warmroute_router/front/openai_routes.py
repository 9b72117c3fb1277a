"""The OpenAI routes, and the one place where errors get their HTTP status."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any

import msgspec
from msgspec.structs import replace

from warmroute_proto.errors import InvalidRequestError, ServingError, UnknownModelError, UpstreamError, quote
from warmroute_proto.replies import to_json
from warmroute_router.apis import bodies
from warmroute_router.apis.fields import (
    HttpError,
    decode_object,
    name_field,
    read_fields,
    supported_fields,
    typed_fields,
)
from warmroute_router.apis.shapes import DONE, ChatShape, ChoicesShape, CompletionShape, Shape
from warmroute_router.front.exchange import KEEP_ALIVE_SECONDS, Exchange
from warmroute_router.front.id_prompts import JsonLifter
from warmroute_router.observing.records import outcome_of_error, outcome_of_status
from warmroute_router.request import Request
from warmroute_router.router import Router

MODELS_PATH = "/v1/models"

_STATUSES = {
    "INVALID_ARGUMENT": HTTPStatus.BAD_REQUEST,
    "UNAUTHENTICATED": HTTPStatus.UNAUTHORIZED,
    "NOT_FOUND": HTTPStatus.NOT_FOUND,
    "RESOURCE_EXHAUSTED": HTTPStatus.TOO_MANY_REQUESTS,
    "UNAVAILABLE": HTTPStatus.SERVICE_UNAVAILABLE,
    "INTERNAL": HTTPStatus.INTERNAL_SERVER_ERROR,
}
_HEADERS = {"UNAUTHENTICATED": [(b"www-authenticate", b"Bearer")], "RESOURCE_EXHAUSTED": [(b"retry-after", b"1")]}
_CHAT_RENAMES = {"prompt[0].chat": "messages", "prompt[0]": "messages", "logprobs": "top_logprobs"}


class OpenAiRoutes:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._id_lifter = JsonLifter()
        self._started_at = int(time.time())

    async def completions(self, exchange: Exchange) -> None:
        renames: dict[str, str] = {}
        async with errors_as_replies(exchange, renames):
            with typed_fields():
                text = await exchange.read_body()
                fields, token_ids = self._id_lifter.lift(text, exchange.tenant) or (decode_object(text), None)
                body = msgspec.convert(supported_fields(fields), bodies.CompletionBody, str_keys=True)
            request = body.to_request(token_ids)
            if len(request.prompts) == 1:
                renames["prompt[0]"] = "prompt"
            await exchange.until_disconnect(self._generate(exchange, request, body, CompletionShape))

    async def chat_completions(self, exchange: Exchange) -> None:
        renames = dict(_CHAT_RENAMES)
        async with errors_as_replies(exchange, renames):
            with typed_fields():
                fields = read_fields(await exchange.read_body())
                body, chat = msgspec.convert(fields, bodies.ChatBody, str_keys=True), bodies.chat_of(fields)
            if body.max_completion_tokens is not None:
                renames["max_tokens"] = "max_completion_tokens"
            if not body.top_logprobs:
                del renames["logprobs"]
            await exchange.until_disconnect(self._generate(exchange, body.to_request(chat), body, ChatShape))

    async def tokenize(self, exchange: Exchange) -> None:
        async with errors_as_replies(exchange, {"prompt[0].chat": "messages", "prompt[0]": "prompt"}):
            with typed_fields():
                fields = read_fields(await exchange.read_body())
                body = msgspec.convert(fields, bodies.TokenizeBody)
                if (body.prompt is None) == ("messages" not in fields):
                    raise InvalidRequestError("prompt: give either a prompt or messages")
                content = bodies.chat_of(fields) if body.prompt is None else body.prompt
            request = Request([content], model=body.model, add_special_tokens=body.add_special_tokens)
            (tokens,) = await self._router.tokenize(request)
            reply = {"count": len(tokens), "max_model_len": self._router.context_tokens, "tokens": tokens}
            await exchange.respond(to_json(reply))

    async def detokenize(self, exchange: Exchange) -> None:
        async with errors_as_replies(exchange, {"token_ids": "tokens"}):
            with typed_fields():
                body = msgspec.convert(read_fields(await exchange.read_body()), bodies.DetokenizeBody)
            await exchange.respond(to_json({"prompt": await self._router.detokenize(body.tokens, body.model)}))

    async def models(self, exchange: Exchange) -> None:
        status = self._router.status()
        cards = {name: self._card(name, status.models[0]) for name in status.adapters}
        cards = {name: self._card(name, None) for name in status.models} | cards
        async with errors_as_replies(exchange, {}):
            if not (name := exchange.path.removeprefix(MODELS_PATH).removeprefix("/")):
                await exchange.respond(to_json({"object": "list", "data": list(cards.values())}))
            elif name in cards:
                await exchange.respond(to_json(cards[name]))
            else:
                raise UnknownModelError(f"model: {quote(name)} is not served here")

    def _card(self, name: str, parent: str | None) -> dict[str, Any]:
        card = {"id": name, "object": "model", "created": self._started_at, "owned_by": "warmroute"}
        return {**card, "parent": parent, "max_model_len": self._router.context_tokens}

    async def _generate(
        self, exchange: Exchange, request: Request, body: bodies.GenerationBody, kind: type[ChoicesShape]
    ) -> None:
        has_logprobs = request.sampling.logprobs is not None
        shape = kind(self._router.name_of(request), has_logprobs=has_logprobs, streams_usage=body.streams_usage)
        await answer(self._router, exchange, request, shape, streamed=body.stream)


async def answer(router: Router, exchange: Exchange, request: Request, shape: Shape, *, streamed: bool) -> None:
    """Run a request, and send its reply. Raises ServingError."""
    with await router.generate(replace(request, tenant=exchange.tenant), exchange.trace, streamed=streamed) as reply:
        if not streamed:
            return await exchange.respond(await reply.render(shape.whole, await reply.whole()))
        if router.forwards:  # A vLLM server may yet refuse what the router has let pass.
            await reply.until_news(KEEP_ALIVE_SECONDS)
        reply.raise_if_failed()  # While a status can still be sent.
        async with exchange.event_stream():
            await exchange.send_bytes(shape.opening(request.sampling.n or 1))
            async for chunk in reply.chunks(lambda piece: exchange.send_soon(shape.frame(piece))):
                await exchange.send_bytes(await reply.render(shape.frames, chunk.choices, chunk.usage))
    return await exchange.send_bytes(shape.ending(), is_last=True)


def as_http_error(error: ServingError, message: str) -> HttpError:
    status = error.status if isinstance(error, UpstreamError) else _STATUSES[error.code]
    return HttpError(status, message, _HEADERS.get(error.code, ()))


async def send_error(exchange: Exchange, error: HttpError, param: str | None = None, code: str | None = None) -> None:
    exchange.trace.end(outcome_of_status(error.status))
    kind = "server_error" if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
    body = to_json({"error": {"message": str(error), "type": kind, "param": param, "code": code}})
    if exchange.is_streaming:
        await exchange.send_events([body, DONE], is_last=True)
    else:
        await exchange.respond(body, error.status, headers=error.headers)


@asynccontextmanager
async def errors_as_replies(exchange: Exchange, renames: dict[str, str]) -> AsyncIterator[None]:
    """`renames` is read when an error comes, so the block may still add to it."""
    try:
        yield
    except ServingError as error:
        exchange.trace.end(outcome_of_error(error))  # The status would pass a slow reader off as an overload.
        param, message = name_field(error, renames)
        await send_error(exchange, as_http_error(error, message), param, error.openai_code)
