"""The HTTP routes that look at a prompt without running it."""

import msgspec

from warmroute_proto.replies import to_json
from warmroute_router.apis import bodies
from warmroute_router.apis.fields import read_fields, typed_fields
from warmroute_router.front.exchange import Exchange
from warmroute_router.request import Request
from warmroute_router.router import Router


class _ExplainBody(msgspec.Struct):
    prompt: str | list[int] | None = None
    model: str = ""
    cache_salt: str = ""


class PromptRoutes:
    """Each route raises ServingError."""

    def __init__(self, router: Router) -> None:
        self._router = router

    async def tokenize(self, exchange: Exchange) -> None:
        exchange.field_names = bodies.PROMPT_OR_CHAT_FIELDS
        fields = read_fields(await exchange.read_body())
        with typed_fields():
            body = msgspec.convert(fields, bodies.TokenizeBody)
            content = bodies.prompt_or_chat(body.prompt, fields)
        request = Request([content], model=body.model, add_special_tokens=body.add_special_tokens)
        context_tokens = self._router.pick(body.model).context_tokens
        (tokens,) = await self._router.tokenize(request)
        await exchange.respond(to_json({"count": len(tokens), "max_model_len": context_tokens, "tokens": tokens}))

    async def detokenize(self, exchange: Exchange) -> None:
        exchange.field_names = {"token_ids": "tokens"}
        fields = read_fields(await exchange.read_body())
        with typed_fields():
            body = msgspec.convert(fields, bodies.DetokenizeBody)
        await exchange.respond(to_json({"prompt": await self._router.pick(body.model).detokenize(body.tokens)}))

    async def explain(self, exchange: Exchange) -> None:
        exchange.field_names = bodies.PROMPT_OR_CHAT_FIELDS
        fields = read_fields(await exchange.read_body())
        with typed_fields():
            body = msgspec.convert(fields, _ExplainBody)
            content = bodies.prompt_or_chat(body.prompt, fields)
        request = Request([content], model=body.model, cache_salt=body.cache_salt, tenant=exchange.tenant)
        await exchange.respond(to_json(await self._router.explain(request)))
