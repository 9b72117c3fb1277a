"""The list of servers, as flags, the config file and DNS give it.

A `dns+` URL stands for every address of its host. A resolver that fails, or that gives no address, is not believed:
each address that it gave before stays for as long as that takes connections.
"""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from urllib.parse import urlsplit

from warmroute_host.background import in_background
from warmroute_host.chores import keep_running
from warmroute_host.server_urls import DNS_PREFIX
from warmroute_host.sockets import join_address
from warmroute_servers.backend import Server

logger = logging.getLogger(__name__)

_LOOKUP_SECONDS = 2.0
_FIRST_ANSWER_SECONDS = 2.0
_CONNECT_SECONDS = 10.0


class ListedServers:
    """A `ServerSource` whose entries may be replaced."""

    def __init__(self, entries: tuple[Server, ...]) -> None:
        self._entries = entries
        self._names: dict[str, _Name] = {}  # By the `dns+` URL.
        self._change = asyncio.Event()

    def relist(self, entries: tuple[Server, ...]) -> None:
        self._entries = entries
        self._change.set()

    async def watch(self) -> AsyncIterator[tuple[Server, ...]]:
        try:
            while True:
                self._change.clear()
                await self._follow_names()
                yield self._servers()
                await self._change.wait()
        finally:
            for name in self._names.values():
                name.task.cancel()

    async def _follow_names(self) -> None:
        """A new name gets a moment to resolve, since it may stand for servers that the last list had by address."""
        urls = {entry.url for entry in self._entries if entry.url.startswith(DNS_PREFIX)}
        for url in self._names.keys() - urls:
            self._names.pop(url).task.cancel()
        new = {url: _Name(url, self._change) for url in urls - self._names.keys()}
        self._names |= new
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_ANSWER_SECONDS):
                for name in new.values():
                    await name.has_answered.wait()

    def _servers(self) -> tuple[Server, ...]:
        """An entry for one server goes before a name that stands for it too."""
        servers = {entry.url: entry for entry in self._entries if not entry.url.startswith(DNS_PREFIX)}
        for entry in self._entries:
            for url in self._names[entry.url].urls if entry.url in self._names else ():
                servers.setdefault(url, replace(entry, url=url))
        return tuple(servers.values())


class _Name:
    """One `dns+` URL, which is looked up again and again."""

    def __init__(self, url: str, change: asyncio.Event) -> None:
        self.has_answered = asyncio.Event()
        self._parts = urlsplit(url.removeprefix(DNS_PREFIX))
        self._port = self._parts.port or 80
        self._change = change
        self._addresses: list[str] = []
        self._fault = ""
        self.task = asyncio.create_task(keep_running(f"looking up {url}", self._look_up_forever))

    @property
    def urls(self) -> list[str]:
        return [self._parts._replace(netloc=join_address(host, self._port)).geturl() for host in self._addresses]

    async def _look_up_forever(self) -> None:
        while True:
            addresses = await self._look_up() or await self._find_answering()
            if addresses != self._addresses:
                self._addresses = addresses
                self._change.set()
            self.has_answered.set()
            await asyncio.sleep(_LOOKUP_SECONDS)

    async def _look_up(self) -> list[str]:
        """A pod may have an address of each family, and is one server all the same. So IPv6 only stands in."""
        host = self._parts.hostname
        try:
            found = await in_background(lambda: socket.getaddrinfo(host, self._port, type=socket.SOCK_STREAM))
        except (OSError, UnicodeError) as error:
            if str(error) != self._fault:
                logger.warning("DNS gives no address for %s (%s); servers that still answer stay", host, error)
            self._fault = str(error)
            return []
        self._fault = ""
        preferred = [entry for entry in found if entry[0] == socket.AF_INET] or found
        return sorted({str(entry[4][0]) for entry in preferred})

    async def _find_answering(self) -> list[str]:
        """An address that has gone quiet may be given to a stranger next."""
        verdicts = await asyncio.gather(*map(self._takes_connections, self._addresses))
        return [address for address, answers in zip(self._addresses, verdicts, strict=True) if answers]

    async def _takes_connections(self, address: str) -> bool:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                _, writer = await asyncio.open_connection(address, self._port)
        except OSError:
            return False
        writer.close()
        return True
