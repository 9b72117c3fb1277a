"""The HTTP routes for operators: metrics, the status page, and what the page asks for."""

from collections.abc import Awaitable, Callable
from functools import partial
from importlib.resources import files

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from warmroute_proto.replies import to_json
from warmroute_router.apis.bodies import PROMPT_OR_CHAT_FIELDS, prompt_or_chat
from warmroute_router.apis.fields import read_fields, typed_fields
from warmroute_router.front.exchange import Exchange
from warmroute_router.front.overview import Overview
from warmroute_router.request import Request
from warmroute_router.router import Router

PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page/script.js": ("script.js", "text/javascript"),
    "/page/style.css": ("style.css", "text/css"),
}
_PAGE_HEADERS = (
    (
        b"content-security-policy",
        b"default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-cache"),
)


class _ExplainBody(msgspec.Struct):
    prompt: str | list[int] | None = None
    model: str = ""
    cache_salt: str = ""


class OperatorRoutes:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._overview = Overview(router)
        self.pages: dict[str, Callable[[Exchange], Awaitable[None]]] = {
            path: partial(_send_file, (files(__package__) / "page" / name).read_bytes(), kind)
            for path, (name, kind) in PAGE_FILES.items()
        }

    async def metrics(self, exchange: Exchange) -> None:
        await exchange.respond(await self._overview.metrics(), content_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def status(self, exchange: Exchange) -> None:
        await exchange.respond(to_json(await self._overview.status(exchange.tenant)))

    async def requests(self, exchange: Exchange) -> None:
        await exchange.respond(to_json(await self._overview.requests(exchange.tenant)))

    async def explain(self, exchange: Exchange) -> None:
        exchange.field_names = PROMPT_OR_CHAT_FIELDS
        fields = read_fields(await exchange.read_body())
        with typed_fields():
            body = msgspec.convert(fields, _ExplainBody)
            content = prompt_or_chat(body.prompt, fields)
        request = Request([content], model=body.model, cache_salt=body.cache_salt, tenant=exchange.tenant)
        await exchange.respond(to_json(await self._router.explain(request)))


async def _send_file(content: bytes, kind: str, exchange: Exchange) -> None:
    await exchange.respond(content, content_type=f"{kind}; charset=utf-8", headers=_PAGE_HEADERS)
