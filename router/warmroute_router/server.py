"""One router, from binding its ports to closing them."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass

import uvicorn

from warmroute_index.errors import IndexStoreError
from warmroute_index.store import IndexStore
from warmroute_proto.background import in_background
from warmroute_proto.checkpoint import Checkpoint
from warmroute_proto.errors import StartError
from warmroute_proto.transport import grpc_server, join_address, listen
from warmroute_router.config import RouterConfig
from warmroute_router.grpc_front import add_grpc_front
from warmroute_router.http_front import HttpFront
from warmroute_router.router import Router

_IDLE_CONNECTION_SECONDS = 75
"""Longer than clients and proxies keep theirs, so that none reuses a connection just as we close it."""


@dataclass(frozen=True)
class RunningRouter:
    router: Router
    grpc_address: str
    http_url: str


@asynccontextmanager
async def run_router(config: RouterConfig) -> AsyncIterator[RunningRouter]:
    """Serve until the block is left. Raises StartError; the quick checks come before any download."""
    async with AsyncExitStack() as stack:
        http_socket = stack.enter_context(listen(config.host, config.http_port, "HTTP (--http-port)"))
        server, grpc_port = grpc_server(config.host, config.grpc_port, "gRPC (--grpc-port)")
        stack.push_async_callback(server.stop, None)
        try:
            store = IndexStore(config.redis_url, config.cluster)
            stack.push_async_callback(store.close)
            await store.roster()
            router = await in_background(lambda: Router(config, Checkpoint.open(config.model), store))
            stack.push_async_callback(router.fleet.stop)
            await router.fleet.start()
        except IndexStoreError as error:
            raise StartError(str(error)) from None
        add_grpc_front(server, router)
        await server.start()
        stack.push_async_callback(server.stop, None)  # Callers must go before the links that serve them.
        await stack.enter_async_context(_serve_http(HttpFront(router), http_socket))
        http_address = join_address(config.host, http_socket.getsockname()[1])
        yield RunningRouter(router, join_address(config.host, grpc_port), f"http://{http_address}")


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to whoever runs the router."""
        yield


@asynccontextmanager
async def _serve_http(front: HttpFront, http_socket: socket.socket) -> AsyncIterator[None]:
    config = uvicorn.Config(
        front,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        timeout_graceful_shutdown=1,
        timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
        access_log=False,
    )
    server = _HttpServer(config)
    serving = asyncio.create_task(server.serve([http_socket.dup()]))  # The server closes the socket it is given.
    try:
        yield
    finally:
        server.should_exit = True
        await serving
