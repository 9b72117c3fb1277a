"""Keeps one bridge running for each listed server.

Rules:

- The first list is started in order. A server that is down joins later, unless none starts. Other faults are fatal.
- After that nothing is fatal: a bridge that crashes or cannot start is tried again, and the others go on.
- The bridge of a server that leaves the list drains. A new one for the same URL waits until it has gone.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing
from weakref import WeakValueDictionary

from warmroute_host.background import in_background
from warmroute_index.members import Member
from warmroute_proto.errors import StartError, one_line
from warmroute_servers.backend import Server, ServerSource
from warmroute_servers.upstream import Upstream
from warmroute_servers.vllm.backend import VllmBackend
from warmroute_workers.bridge.bridge import Bridge, ServerDownError, SharedModel
from warmroute_workers.bridge.config import BridgeConfig

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 2.0
_Signal = asyncio.Future[None]


class Supervisor:
    def __init__(self, config: BridgeConfig, model: SharedModel, source: ServerSource) -> None:
        self.bridges: dict[Server, Bridge] = {}
        self._config = config
        self._model = model
        self._lists = source.watch()
        self._listed: dict[Server, _Signal] = {}  # Each is done once its server leaves the list.
        self._keepers: set[asyncio.Task[None]] = set()
        self._url_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._is_draining = False

    @property
    def members(self) -> list[Member]:
        return [worker.service.member for bridge in self.bridges.values() for worker in bridge.workers.values()]

    async def start(self) -> None:
        """Start the first list. Raises StartError."""
        outages = []
        servers = await anext(self._lists)
        self._model.listed_urls = tuple(server.url for server in servers)
        for server in servers:
            try:
                await self._add(server)
            except ServerDownError as error:
                outages.append(str(error))
        if outages and not self.bridges:
            raise StartError("; ".join(outages))
        for outage in outages:
            logger.warning("%s; it joins once it answers", outage)

    async def watch(self) -> None:
        """Follow the source's later lists until cancelled. Raises if the source does."""
        async for servers in self._lists:
            self._relist(set() if self._is_draining else set(servers))
        await asyncio.Future()

    async def drain(self) -> None:
        """Drain every bridge, and start no more."""
        self._is_draining = True
        self._relist(set())
        await asyncio.gather(*self._keepers, return_exceptions=True)

    async def aclose(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await self.drain()

    def _relist(self, servers: set[Server]) -> None:
        self._model.listed_urls = tuple(server.url for server in servers)
        for server in self._listed.keys() - servers:
            self._listed.pop(server).set_result(None)
        for server in servers - self._listed.keys():
            self._add(server).cancel()

    def _add(self, server: Server) -> _Signal:
        """List a server. Returns the outcome of its first try, which is logged instead if the caller cancels it."""
        first_try = _Signal()
        self._listed[server] = _Signal()
        keeper = asyncio.create_task(self._keep(server, first_try, self._listed[server]))
        self._keepers.add(keeper)
        keeper.add_done_callback(self._keepers.discard)
        return first_try

    async def _keep(self, server: Server, first_try: _Signal, unlisted: _Signal) -> None:
        last_fault = ""
        while not unlisted.done():
            try:
                async with self._running(server) as bridge:
                    last_fault = ""
                    if first_try.done():
                        logger.warning("the bridge to %s has started", server.url)
                    else:
                        first_try.set_result(None)
                    await bridge.serve_until(unlisted)
            except Exception as error:
                if not first_try.done():
                    first_try.set_exception(error)
                elif one_line(error) != last_fault:
                    logger.warning("retrying %s: %s", server.url, error, exc_info=not isinstance(error, StartError))
                last_fault = one_line(error)
                await asyncio.wait([unlisted], timeout=_RETRY_SECONDS)

    @asynccontextmanager
    async def _running(self, server: Server) -> AsyncIterator[Bridge]:
        async with self._url_locks.setdefault(server.url, asyncio.Lock()), AsyncExitStack() as stack:
            upstream = stack.enter_context(closing(Upstream(server)))
            bridge = Bridge(self._config, self._model, upstream, VllmBackend(upstream))
            await bridge.start(stack)
            self.bridges[server] = bridge
            stack.callback(self.bridges.pop, server)
            yield bridge


@asynccontextmanager
async def run_bridges(config: BridgeConfig, source: ServerSource) -> AsyncIterator[Supervisor]:
    """Serve until the block is left. Raises StartError."""
    model = await in_background(lambda: SharedModel(config))
    async with aclosing(Supervisor(config, model, source)) as supervisor:
        await supervisor.start()
        yield supervisor
