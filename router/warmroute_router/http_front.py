"""The HTTP front end: probes, status and metrics, as a plain ASGI application."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from http import HTTPStatus
from typing import Any, NamedTuple

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily

from warmroute_proto.replies import to_json
from warmroute_router.router import Router

_COUNTERS = {
    "prompts": "Prompts that a worker admitted.",
    "prompt_tokens": "Tokens in those prompts.",
    "cached_tokens": "Prompt tokens that workers did not have to compute.",
    "predicted_cached_tokens": "Prompt tokens that the router expected to be cached.",
    "mispredictions": "Prompts whose count of cached tokens differed from the prediction.",
}


class _Response(NamedTuple):
    status: HTTPStatus
    body: bytes
    content_type: str = "application/json"


class _TotalsCollector:
    def __init__(self, router: Router) -> None:
        self._router = router

    def collect(self) -> Iterator[CounterMetricFamily]:
        totals = self._router.status().totals
        for name, description in _COUNTERS.items():
            yield CounterMetricFamily(f"warmroute_{name}", description, getattr(totals, name))


class HttpFront:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._registry = CollectorRegistry()
        self._registry.register(_TotalsCollector(router))
        self._routes = {
            "/health": self._health,
            "/ready": self._ready,
            "/status": self._status,
            "/metrics": self._metrics,
        }

    async def __call__(
        self, scope: Mapping[str, Any], receive: object, send: Callable[[dict[str, Any]], Awaitable[None]]
    ) -> None:
        headers = []
        if (route := self._routes.get(scope["path"])) is None:
            response = _error(HTTPStatus.NOT_FOUND, f"no such route; there are {', '.join(self._routes)}")
        elif scope["method"] not in ("GET", "HEAD"):
            response = _error(HTTPStatus.METHOD_NOT_ALLOWED, "use GET")
            headers.append((b"allow", b"GET, HEAD"))
        else:
            response = route()
        headers += [
            (b"content-type", response.content_type.encode()),
            (b"content-length", b"%d" % len(response.body)),
        ]
        await send({"type": "http.response.start", "status": response.status, "headers": headers})
        await send({"type": "http.response.body", "body": response.body})

    def _health(self) -> _Response:
        return _Response(HTTPStatus.OK, to_json({"status": "alive"}))

    def _ready(self) -> _Response:
        if not self._router.is_ready:
            return _error(HTTPStatus.SERVICE_UNAVAILABLE, self._router.fleet.describe_lack_of_workers())
        return _Response(HTTPStatus.OK, to_json({"status": "ready"}))

    def _status(self) -> _Response:
        return _Response(HTTPStatus.OK, to_json(self._router.status()))

    def _metrics(self) -> _Response:
        return _Response(HTTPStatus.OK, generate_latest(self._registry), CONTENT_TYPE_PLAIN_0_0_4)


def _error(status: HTTPStatus, message: str) -> _Response:
    return _Response(status, to_json({"error": {"message": message}}))
