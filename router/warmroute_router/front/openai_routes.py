"""The OpenAI routes that run as prompts, and how any such request is answered."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from warmroute_proto.errors import UnknownModelError, quote
from warmroute_proto.replies import to_json
from warmroute_router.apis import bodies
from warmroute_router.apis.chats import Fields
from warmroute_router.apis.completions import read_completion
from warmroute_router.apis.fields import check_body, decode_object, read_as, supported_fields, typed_fields
from warmroute_router.apis.forwarded import COMPLETIONS
from warmroute_router.apis.shapes import ChatShape, CompletionShape, RunningPrompt, Shape
from warmroute_router.apis.skimming import skim_object
from warmroute_router.front.exchange import KEEP_ALIVE_SECONDS, Exchange
from warmroute_router.front.forwarded_routes import forward, forwarded_request
from warmroute_router.front.id_prompts import JsonLifter
from warmroute_router.intake.prompts import adapter_names
from warmroute_router.request import PackedIds, Request
from warmroute_router.router import Router
from warmroute_router.tenants import Tenant

MODELS_PATH = "/v1/models"
_INLINE_PROMPTS = 512

ShapeMaker = Callable[[Sequence[RunningPrompt]], Shape]


class OpenAiRoutes:
    """Each route raises ServingError."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._id_lifter = JsonLifter()
        self._started_at = int(time.time())

    async def completions(self, exchange: Exchange) -> None:
        text = await exchange.read_body()
        fields, token_ids = await exchange.digest(partial(self._decode, text, exchange.tenant))
        name = read_as(bodies.ModelField, fields).model or ""
        exchange.trace.model = self._router.name_of(name)
        model = self._router.pick_for(exchange.tenant, name)
        if model.takes_only_whole_requests:
            skimmed = await exchange.digest(partial(skim_object, text))
            await forward(self._router, exchange, forwarded_request(COMPLETIONS, exchange, text, skimmed))
            return
        read = partial(read_completion, fields, token_ids, is_for_servers=model.takes_server_fields)
        body, request = await exchange.digest(read, is_long=_has_many_prompts(fields))
        if len(request.prompts) == 1:
            exchange.field_names = {"prompt[0]": "prompt"}
        shape_for = partial(CompletionShape, self._router.name_of(name), body)
        await exchange.until_disconnect(answer(self._router, exchange, request, shape_for, is_streamed=body.stream))

    async def chat_completions(self, exchange: Exchange, given: Fields) -> None:
        fields = supported_fields(given)
        body = read_as(bodies.ChatBody, fields)
        with typed_fields():
            chat = await exchange.digest(partial(bodies.chat_of, fields))
        if body.max_completion_tokens is not None:
            exchange.field_names = {**exchange.field_names, "max_tokens": "max_completion_tokens"}
        if body.top_logprobs:
            exchange.field_names = {**exchange.field_names, "logprobs": "top_logprobs"}
        request = body.to_request(chat)
        shape_for = partial(ChatShape, self._router.name_of(body.model), body)
        await exchange.until_disconnect(answer(self._router, exchange, request, shape_for, is_streamed=body.stream))

    async def models(self, exchange: Exchange) -> None:
        names = self._router.catalog.names
        cards: dict[str, dict[str, Any]] = {}
        for model in self._router.status().by_model:
            served = names.models[model.name]
            cards |= {name: self._card(name, None) for name in served.base_names}
            cards |= {name: self._card(name, model.name) for name in adapter_names(served.fleet.members)}
        cards = {name: card for name, card in cards.items() if self._router.allows(exchange.tenant, name)}
        cards |= {alias: cards[name] | {"id": alias} for alias, name in names.aliases.items() if name in cards}
        name = exchange.path.removeprefix(MODELS_PATH).removeprefix("/")
        if not name:
            await exchange.respond(to_json({"object": "list", "data": list(cards.values())}))
        elif card := cards.get(names.resolve(name)):
            await exchange.respond(to_json(card | {"id": name}))
        else:
            raise UnknownModelError(f"{quote(name)} is not served here", field="model")

    def _decode(self, text: bytes, tenant: Tenant) -> tuple[Fields, PackedIds | None]:
        """The lifter takes no body so large that this runs on a thread."""
        check_body(text)
        return self._id_lifter.lift(text, tenant) or (decode_object(text, ids_field="prompt"), None)

    def _card(self, name: str, parent: str | None) -> dict[str, Any]:
        card = {"id": name, "object": "model", "created": self._started_at, "owned_by": "warmroute"}
        return {**card, "parent": parent, "max_model_len": self._router.pick(name).context_tokens}


def _has_many_prompts(fields: Fields) -> bool:
    prompt = fields.get("prompt")
    return isinstance(prompt, list) and len(prompt) > _INLINE_PROMPTS and isinstance(prompt[0], list)


async def answer(
    router: Router, exchange: Exchange, request: Request, shape_for: ShapeMaker, *, is_streamed: bool
) -> None:
    """Run a request, and send its reply in the route's shape. Raises ServingError."""
    request = replace(request, tenant=exchange.tenant, is_streamed=is_streamed)
    with await router.generate(request, exchange.trace) as reply:
        shape = shape_for(reply.prompts)
        if not is_streamed:
            return await exchange.respond(await reply.render(shape.whole, await reply.whole()))
        await reply.until_accepted(KEEP_ALIVE_SECONDS)  # While a status can still be sent.
        async with exchange.event_stream():
            await exchange.send_bytes(shape.opening(request.sampling.n or 1))
            async for chunk in reply.chunks(lambda piece: exchange.send_soon(shape.frame(piece))):
                await exchange.send_bytes(await reply.render(shape.frames, chunk.choices, chunk.usage))
    return await exchange.send_bytes(shape.ending(), is_last=True)
