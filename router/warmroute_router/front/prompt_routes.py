"""The HTTP routes that look at a prompt without running it. They read a body as the route that runs it would."""

from functools import partial

import msgspec
from msgspec.structs import replace

from warmroute_proto.replies import to_json
from warmroute_proto.token_ids import count_ids
from warmroute_router.apis import bodies
from warmroute_router.apis.agents.bodies import MessagesBody, ResponsesBody
from warmroute_router.apis.chats import Fields
from warmroute_router.apis.completions import read_completion
from warmroute_router.apis.fields import check_body, decode_object, read_as, supported_fields, typed_fields
from warmroute_router.apis.forwarded import MESSAGES, RESPONSES, Api
from warmroute_router.apis.large_encoding import encode_in_pieces
from warmroute_router.apis.telling import api_of
from warmroute_router.front.exchange import Exchange
from warmroute_router.intake.forwarded import ForwardedRequest
from warmroute_router.loop_budget import SMALL_IDS, spare_the_loop
from warmroute_router.request import PackedIds, Request
from warmroute_router.router import Router


class _AnyBody(bodies.ModelField):
    add_special_tokens: bool | None = None


class PromptRoutes:
    """Each route raises ServingError."""

    def __init__(self, router: Router) -> None:
        self._router = router

    async def tokenize(self, exchange: Exchange) -> None:
        await exchange.until_disconnect(self._tokenize(exchange, await self._read(exchange)))

    async def detokenize(self, exchange: Exchange) -> None:
        exchange.field_names = {"token_ids": "tokens"}
        name, token_ids = await exchange.digest(partial(_read_ids, await exchange.read_body()))
        await exchange.until_disconnect(self._detokenize(exchange, name, token_ids))

    async def explain(self, exchange: Exchange) -> None:
        await exchange.until_disconnect(self._explain(exchange, await self._read(exchange)))

    async def _tokenize(self, exchange: Exchange, request: Request | ForwardedRequest) -> None:
        answer: Fields = {}
        if isinstance(request, ForwardedRequest):
            found = await self._router.find_ids(request)
            prompts = [found.token_ids]
            answer = {} if found.is_exact else {"is_estimate": True}
        else:
            prompts = await self._router.tokenize(request)
        count = sum(map(count_ids, prompts))
        answer |= {
            "count": count,
            "max_model_len": self._router.pick(request.model).context_tokens,
            "tokens": prompts[0] if len(prompts) == 1 else prompts,
        }
        await exchange.respond(await spare_the_loop(partial(encode_in_pieces, answer), is_small=count <= SMALL_IDS))

    async def _detokenize(self, exchange: Exchange, name: str, token_ids: list[int] | PackedIds) -> None:
        model = self._router.pick_for(exchange.tenant, name)
        await exchange.respond(to_json({"prompt": await model.detokenize(token_ids)}))

    async def _explain(self, exchange: Exchange, request: Request | ForwardedRequest) -> None:
        await exchange.respond(to_json(await self._router.explain(request)))

    async def _read(self, exchange: Exchange) -> Request | ForwardedRequest:
        body = await exchange.read_body()
        fields = await exchange.digest(partial(_decode, body))
        is_from_anthropic_client = any(name == b"anthropic-version" for name, _ in exchange.header_pairs)
        api = api_of(fields, is_from_anthropic_client=is_from_anthropic_client)
        name = read_as(_AnyBody, fields).model or ""
        model = self._router.pick_for(exchange.tenant, name)
        exchange.field_names = api.field_names if api else {"prompt[0]": "prompt"}
        if api is None or not model.has_outside_servers:
            read = partial(_as_own_request, api, fields, is_for_servers=model.takes_server_fields)
            request = await exchange.digest(read)
            if len(request.prompts) > 1:
                exchange.field_names = {}
            return replace(request, tenant=exchange.tenant)
        if api is MESSAGES and fields.get("max_tokens") is None:  # A body for count_tokens has none.
            fields["max_tokens"] = 1
            body = msgspec.json.encode(fields)
        return ForwardedRequest(api, "", (), body, fields, name, exchange.tenant)


def _decode(body: bytes, ids_field: str | None = None) -> Fields:
    check_body(body)
    return decode_object(body, ids_field)


def _read_ids(text: bytes) -> tuple[str, list[int] | PackedIds]:
    """With the model's name."""
    with typed_fields():
        body = msgspec.convert(supported_fields(_decode(text, ids_field="tokens")), bodies.DetokenizeBody)
        return body.model, body.token_ids()


def _as_own_request(api: Api | None, given: Fields, *, is_for_servers: bool) -> Request:
    if api is None:
        return read_completion(given, None, is_for_servers=is_for_servers)[1]
    if api is RESPONSES:
        return read_as(ResponsesBody, supported_fields(given, but=["reasoning"])).to_request()
    fields = supported_fields(given)
    if api is MESSAGES:
        return read_as(MessagesBody, fields).to_request()
    with typed_fields():
        return read_as(bodies.ChatBody, fields).to_request(bodies.chat_of(fields))
