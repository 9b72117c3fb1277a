"""Decides which web pages may call from a browser, and writes the CORS headers that tell the browser so."""

from collections.abc import Iterable
from http import HTTPStatus

from warmroute_proto.errors import quote
from warmroute_router.apis.fields import HttpError
from warmroute_router.front.exchange import Exchange

_EXPOSED = (b"access-control-expose-headers", b"x-request-id, request-id, retry-after, *")
_VARY = (b"vary", b"origin")
_PREFLIGHT_HEADERS = ((b"access-control-allow-methods", b"GET, HEAD, POST"), (b"access-control-max-age", b"7200"))


class Origins:
    def __init__(self, allowed: Iterable[str]) -> None:
        """Each is written as a browser sends it, or is "*" for all."""
        self._allowed = frozenset(origin.encode() for origin in allowed)

    def mark_reply(self, exchange: Exchange) -> None:
        """Let an allowed page read the reply, even if that is an error."""
        if not self._allowed:
            return
        exchange.reply_headers.append(_VARY)
        origin = exchange.header(b"origin")
        if origin and self._allows(origin):
            exchange.reply_headers += [(b"access-control-allow-origin", origin), _EXPOSED]

    async def answer_preflight(self, exchange: Exchange) -> None:
        """A browser sends no API key with it. Raises HttpError."""
        origin = exchange.header(b"origin")
        if not self._allows(origin):
            problem = f"pages from {quote(origin.decode('latin-1'))} may not call this router; see --allowed-origin"
            raise HttpError(HTTPStatus.FORBIDDEN, problem)
        wanted = (b"access-control-allow-headers", exchange.header(b"access-control-request-headers"))
        await exchange.respond(b"", content_type="text/plain", headers=[*_PREFLIGHT_HEADERS, wanted])

    def _allows(self, origin: bytes) -> bool:
        return origin in self._allowed or b"*" in self._allowed


def is_preflight(method: str, headers: Iterable[tuple[bytes, bytes]]) -> bool:
    return method == "OPTIONS" and {b"origin", b"access-control-request-method"} <= {name for name, _ in headers}
