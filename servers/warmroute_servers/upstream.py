"""HTTP calls to one outside server."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import aiohttp
import msgspec
import yarl

from warmroute_proto.errors import UpstreamError, one_line
from warmroute_servers.backend import Server

_IDLE_SECONDS = 3.0
"""vLLM closes a connection after 5 idle seconds."""
_CONNECT_SECONDS = 5.0
_ASK_SECONDS = 10.0


class ServerLostError(Exception):
    """No answer came, or it broke off."""


class Upstream:
    """The connections to one server. Every call may raise ServerLostError."""

    def __init__(self, server: Server) -> None:
        self.server = server
        headers = {"Authorization": f"Bearer {server.api_key}"} if server.api_key else {}
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS)
        open_session = partial(aiohttp.ClientSession, headers=headers, timeout=timeout)
        self._reusing = open_session(connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS))
        self._fresh = open_session(connector=aiohttp.TCPConnector(limit=0, force_close=True))

    async def aclose(self) -> None:
        await self._reusing.close()
        await self._fresh.close()

    @asynccontextmanager
    async def call(
        self, target: str, body: bytes | None = None, headers: Mapping[str, str] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """POST if there is a body. Leaving the block early closes the connection, which aborts the request."""
        method = "GET" if body is None else "POST"
        url = yarl.URL(self.server.url + target, encoded=True)
        settings: dict[str, Any] = {"data": body, "allow_redirects": False}
        settings["headers"] = {**(headers or {}), "Content-Type": "application/json"}
        try:
            try:
                response = await self._reusing.request(method, url, **settings)
            except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, aiohttp.ClientConnectionResetError):
                # The server may have closed an idle connection just as we wrote to it, and others in the pool too.
                response = await self._fresh.request(method, url, **settings)
            async with response:
                yield response
        except aiohttp.ClientError as error:
            raise ServerLostError(one_line(error)) from None

    async def ask(self, target: str, fields: Mapping[str, Any] | None = None) -> bytes:
        """A whole reply, in bounded time. Raises UpstreamError."""
        body = None if fields is None else msgspec.json.encode(fields)
        try:
            async with asyncio.timeout(_ASK_SECONDS), self.call(target, body) as response:
                await raise_if_refused(response)
                return await response.read()
        except TimeoutError:
            raise ServerLostError(f"no answer to {target} in {_ASK_SECONDS:g} s") from None


async def raise_if_refused(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise UpstreamError.from_body(await response.read(), response.status)
