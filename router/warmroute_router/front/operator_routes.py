"""The HTTP routes for operators: metrics, the status page, and what the page asks for."""

from collections.abc import Awaitable, Callable
from functools import partial
from importlib.resources import files
from urllib.parse import parse_qs

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from warmroute_proto.replies import to_json
from warmroute_router.front.exchange import Exchange
from warmroute_router.front.overview import Overview
from warmroute_router.router import Router

_PAGE_FOLDER = files(__package__) / "page"
_KINDS = {".js": "text/javascript", ".css": "text/css"}
PAGE_FILES = {"/": ("index.html", "text/html")} | {
    f"/page/{file.name}": (file.name, kind)
    for file in _PAGE_FOLDER.iterdir()
    for suffix, kind in _KINDS.items()
    if file.name.endswith(suffix)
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


class OperatorRoutes:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._overview = Overview(router)
        self.pages: dict[str, Callable[[Exchange], Awaitable[None]]] = {
            path: partial(_send_file, (_PAGE_FOLDER / name).read_bytes(), kind)
            for path, (name, kind) in PAGE_FILES.items()
        }

    async def metrics(self, exchange: Exchange) -> None:
        await exchange.respond(await self._overview.metrics(exchange.tenant), content_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def status(self, exchange: Exchange) -> None:
        await exchange.respond(to_json(await self._overview.status(exchange.tenant)))

    async def requests(self, exchange: Exchange) -> None:
        if ids := parse_qs(exchange.query, keep_blank_values=True).get("id"):
            await exchange.respond(to_json(await self._overview.explain_request(exchange.tenant, ids[0])))
        else:
            await exchange.respond(to_json(await self._overview.requests(exchange.tenant)))


async def _send_file(content: bytes, kind: str, exchange: Exchange) -> None:
    await exchange.respond(content, content_type=f"{kind}; charset=utf-8", headers=_PAGE_HEADERS)
