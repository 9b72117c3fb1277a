"""The HTTP port. When open files run short, idle connections give way to new ones."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from warmroute_host.chores import keep_running
from warmroute_router.config import RouterConfig
from warmroute_router.front.acceptor import Acceptor
from warmroute_router.front.http_app import HttpFront
from warmroute_router.front.http_protocol import CROWDED, HttpProtocol

_IDLE_CONNECTION_SECONDS = 75
"""Longer than clients and proxies keep theirs, so that none reuses a connection just as we close it."""
_IDLE_WHEN_CROWDED_SECONDS = 2


class HttpServer(uvicorn.Server):
    """Serves from the moment it is made, and closes `http_socket` when it stops."""

    def __init__(self, front: HttpFront, http_socket: socket.socket, config: RouterConfig) -> None:
        super().__init__(
            uvicorn.Config(
                front,
                http=HttpProtocol,
                lifespan="off",
                ws="none",
                log_config=None,
                log_level="error",
                timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
                access_log=False,
                proxy_headers=False,
                ssl_certfile=config.tls_cert or None,
                ssl_keyfile=config.tls_key or None,
            )
        )
        self._listener = socket.socket(fileno=http_socket.detach())
        self._is_crowded = False
        self._serving = asyncio.create_task(self.serve())

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self._acceptor = Acceptor(self._listener, self._protocol_for, self.config.ssl)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._acceptor.close()
        await super().shutdown()

    async def main_loop(self) -> None:
        await keep_running("the HTTP server's clock", super().main_loop)

    async def on_tick(self, counter: int) -> bool:
        if self._is_crowded or self._acceptor.is_paused:
            self._is_crowded = False
            for connection in list(self.server_state.connections):
                assert isinstance(connection, HttpProtocol)
                connection.close_if_idle(_IDLE_WHEN_CROWDED_SECONDS)
        self._acceptor.resume_if_there_is_room()
        return await super().on_tick(counter)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to whoever runs the router."""
        yield

    async def stop(self, seconds: float) -> None:
        """Requests that are not over after this long are cut off."""
        self.should_exit = True
        await asyncio.wait([self._serving], timeout=seconds)
        self.force_exit = True
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await asyncio.shield(self._serving)

    def _protocol_for(self, is_crowded: bool) -> HttpProtocol:
        self._is_crowded |= is_crowded
        return HttpProtocol(self.config, self.server_state, {CROWDED: True} if is_crowded else {})
