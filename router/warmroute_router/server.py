"""One router, from binding its ports to closing them."""

import asyncio
import logging
import math
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, replace

import grpc

from warmroute_host.background import in_background
from warmroute_host.checkpoint import Checkpoint
from warmroute_host.sockets import is_loopback, listen
from warmroute_host.tls import CertificateFiles, read_file
from warmroute_index.errors import IndexStoreError
from warmroute_index.store import IndexStore
from warmroute_proto.errors import StartError
from warmroute_proto.grpc_options import process_metadata
from warmroute_router.admission import Admission
from warmroute_router.config import RouterConfig
from warmroute_router.front.access import Access
from warmroute_router.front.grpc_service import KeyCheck, add_grpc_front, grpc_server
from warmroute_router.front.http_app import HttpFront
from warmroute_router.front.http_server import HttpServer
from warmroute_router.front.origins import Origins
from warmroute_router.models.catalog import Catalog
from warmroute_router.observing.figures import AskAll
from warmroute_router.observing.metrics import Metrics
from warmroute_router.observing.observer import Observer
from warmroute_router.observing.spans import open_spans
from warmroute_router.observing.usage_log import UsageLog, open_usage_file
from warmroute_router.quotas.limiter import Limiter
from warmroute_router.router import Router
from warmroute_router.tenants import check_keys

logger = logging.getLogger(__name__)

HTTP_PURPOSE = "HTTP (--http-port)"
GRPC_PURPOSE = "gRPC (--grpc-port)"


@dataclass(frozen=True)
class Share:
    """What a router is given as one of several processes behind the same ports."""

    number: int
    checkpoint: Checkpoint | None
    ask_all: AskAll


@dataclass(frozen=True)
class RunningRouter:
    config: RouterConfig
    """With the ports that were taken."""
    router: Router
    drain: Callable[[float], Awaitable[None]]
    """Take no new call, and wait for the others, for at most this many seconds."""
    reconfigure: Callable[[RouterConfig], None]
    """Take up what may change while it runs, which is the keys and the settings."""

    @property
    def grpc_address(self) -> str:
        return self.config.grpc_address

    @property
    def http_url(self) -> str:
        return self.config.http_url


@asynccontextmanager
async def run_router(config: RouterConfig, share: Share | None = None) -> AsyncIterator[RunningRouter]:
    """Serve until the block is left. Raises StartError; the quick checks come before any download."""
    is_shared = share is not None
    async with AsyncExitStack() as stack:
        check_keys(config.api_keys)
        access = Access()
        credentials = grpc_credentials(config)
        metrics = Metrics()
        usage_log = UsageLog(open_usage_file(config.usage_log), metrics) if config.usage_log else None
        if usage_log:
            stack.push_async_callback(usage_log.close)
        spans = open_spans()
        if spans:
            stack.push_async_callback(spans.aclose)
        observer = Observer(metrics, usage_log, spans)
        interceptors = [KeyCheck(access, observer)] if config.api_keys else []

        def bind() -> tuple[socket.socket, grpc.aio.Server, int]:
            http_socket = stack.enter_context(listen(config.host, config.http_port, HTTP_PURPOSE, is_shared=is_shared))
            server, grpc_port = grpc_server(
                config.host, config.grpc_port, GRPC_PURPOSE, credentials, interceptors, shares_port=is_shared
            )
            stack.push_async_callback(server.stop, None)
            return http_socket, server, grpc_port

        # A shared port waits, or this process would be dealt connections that another could serve now.
        bound = None if is_shared else bind()
        catalog = await stack.enter_async_context(_run_models(config, metrics, share))
        http_socket, server, grpc_port = bound or bind()
        admission = Admission(math.ceil(config.max_waiting_requests / config.processes))
        limiter = Limiter(IndexStore(config.redis_url, config.cluster), config.processes)
        stack.push_async_callback(limiter.aclose)
        router = Router(catalog, admission, limiter, observer, share.ask_all if share else None)

        def reconfigure(changed: RouterConfig) -> None:
            access.configure(changed.api_keys, changed.settings.tenants)
            router.configure(changed.settings)

        reconfigure(config)  # Before the first call can come.
        add_grpc_front(server, router, access, process_metadata(share.number, config.processes) if share else ())
        await server.start()
        stack.push_async_callback(observer.close)
        stack.push_async_callback(server.stop, None)  # Callers must go before the links that serve them.
        config = replace(config, http_port=http_socket.getsockname()[1], grpc_port=grpc_port)
        http = HttpServer(HttpFront(router, access, Origins(config.allowed_origins)), http_socket, config)
        stack.push_async_callback(http.stop, 0)
        if not is_shared:
            warn_if_open(config)

        async def drain(seconds: float) -> None:
            router.start_draining()
            await asyncio.gather(server.stop(seconds), http.stop(seconds))

        yield RunningRouter(config, router, drain, reconfigure)


def check_settings(config: RouterConfig) -> None:
    """Raises the StartError that a router would for its keys, its certificate or its usage log."""
    check_keys(config.api_keys)
    grpc_credentials(config)
    if config.usage_log:
        open_usage_file(config.usage_log).close()


async def find_model(config: RouterConfig) -> Checkpoint | None:
    """None if the config names none. Raises StartError."""
    if not config.model:
        return None
    return await in_background(lambda: Checkpoint.describe(config.model, config.tokenizer, config.revision))


def warn_if_open(config: RouterConfig) -> None:
    if not config.api_keys and not is_loopback(config.grpc_address):
        logger.warning("listening on %s without --api-key: anyone who can connect can use the model", config.host)


@asynccontextmanager
async def _run_models(config: RouterConfig, metrics: Metrics, share: Share | None) -> AsyncIterator[Catalog]:
    async with AsyncExitStack() as stack:
        try:
            catalog = await stack.enter_async_context(aclosing(Catalog(config, metrics)))
            await catalog.check()
            await catalog.start(share.checkpoint if share else await find_model(config))
        except IndexStoreError as error:
            raise StartError(str(error)) from None
        yield catalog


def grpc_credentials(config: RouterConfig) -> grpc.ServerCredentials | None:
    """None without a certificate. Raises StartError, where gRPC and uvicorn would name no cause."""
    if not config.tls_cert:
        if config.tls_key:
            raise StartError("a TLS key is set, but no certificate")
        return None
    CertificateFiles(config.tls_cert, config.tls_key).load()
    key = read_file(config.tls_key or config.tls_cert)
    return grpc.ssl_server_credentials([(key, read_file(config.tls_cert))])
