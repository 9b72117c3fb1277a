"""Keeps one bridge running for each listed server.

Rules:

- A server that is down at the start joins later, unless none starts. With a MODEL, the first list is started in order,
  and other faults are fatal. A list that can change is never fatal.
- After that nothing is fatal: a bridge that crashes or cannot start is tried again, and the others go on.
- The bridge of a server that leaves the list drains. A new one for the same URL waits until it has gone.
- A mirror whose entry has only changed drains nothing, since routers go on without it.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing, suppress
from weakref import WeakValueDictionary

from warmroute_host.background import in_background
from warmroute_index.members import Member, ModelSource
from warmroute_proto.errors import StartError, UpstreamError, one_line
from warmroute_servers.backend import Server, ServerSource
from warmroute_servers.kinds import find_backend
from warmroute_servers.upstream import ServerLostError, Upstream
from warmroute_workers.bridge.bridge import Bridge, ServerDownError
from warmroute_workers.bridge.commons import Commons
from warmroute_workers.bridge.config import BridgeConfig
from warmroute_workers.bridge.identity import MovedError
from warmroute_workers.bridge.models import Models, SharedModel

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 2.0
_PATIENCE_SECONDS = 5.0
"""For which a start waits on servers while none of them gets further, once it has one to serve with."""
_Signal = asyncio.Future[None]


class Supervisor:
    def __init__(self, commons: Commons, source: ServerSource) -> None:
        self.bridges: dict[Server, Bridge] = {}
        self.models = commons.models
        self._commons = commons
        self._config = commons.config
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
        servers = await anext(self._lists)
        self._commons.listed_urls = tuple(server.url for server in servers)
        is_strict = not self._config.waits_for_servers
        faults: list[BaseException] = []
        if self.models.given:
            self.models.unheard_urls = set(self._commons.listed_urls)
            await asyncio.gather(*map(self._ask_names, servers))
        for group in [[server] for server in servers] if self.models.given and is_strict else [servers]:
            faults += await self._await_first_tries([self._add(server) for server in group])
            if self.models.given and is_strict and faults and not isinstance(faults[-1], ServerDownError):
                raise faults[-1]
        if faults and is_strict and not self.bridges:
            raise StartError("; ".join(map(str, faults)))
        for fault in faults:
            logger.warning(
                "%s; it joins once %s", fault, "it answers" if isinstance(fault, ServerDownError) else "it can"
            )

    async def _ask_names(self, server: Server) -> None:
        """Whether any server lists MODEL decides where the others belong."""
        with closing(Upstream(server)) as upstream, suppress(ServerLostError, UpstreamError, ValueError, TimeoutError):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                self.models.hear_of(server.url, await (await find_backend(upstream)).discover(1))

    async def _await_first_tries(self, tries: list[_Signal]) -> list[BaseException]:
        """Returns their faults. Those that take too long go on alone."""
        pending = set(tries)
        while pending:
            done, pending = await asyncio.wait(pending, timeout=_PATIENCE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if not done and (self.bridges or self._config.waits_for_servers):
                break
        return [fault for attempt in tries if not attempt.cancel() and (fault := attempt.exception())]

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
        await self._commons.store.close()

    def _relist(self, servers: set[Server]) -> None:
        self._commons.listed_urls = tuple(server.url for server in servers)
        self.models.unheard_urls.intersection_update(self._commons.listed_urls)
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
        has_just_moved = False
        while not unlisted.done():
            try:
                async with self._running(server) as bridge:
                    last_fault = ""
                    has_just_moved = False
                    if first_try.done():
                        logger.warning("the bridge to %s has started", server.url)
                    else:
                        first_try.set_result(None)
                    await bridge.serve_until(unlisted)
            except MovedError as error:
                logger.warning("%s", error)
                await asyncio.wait([unlisted], timeout=_RETRY_SECONDS * has_just_moved)
                has_just_moved = True
            except Exception as error:
                if not first_try.done():
                    first_try.set_exception(error)
                elif one_line(error) != last_fault:
                    logger.warning("retrying %s: %s", server.url, error, exc_info=not isinstance(error, StartError))
                last_fault = one_line(error)
                await asyncio.wait([unlisted], timeout=_RETRY_SECONDS)
        if server.url not in self._commons.listed_urls:
            self._commons.free_ports(server.url)
            if not self._is_draining:
                logger.warning("%s has left the list, and has no request left", server.url)

    @asynccontextmanager
    async def _running(self, server: Server) -> AsyncIterator[Bridge]:
        async with self._url_locks.setdefault(server.url, asyncio.Lock()), AsyncExitStack() as stack:
            upstream = stack.enter_context(closing(Upstream(server)))
            bridge = Bridge(self._commons, upstream, find_backend)
            await bridge.start(stack)
            self.bridges[server] = bridge
            stack.callback(self.bridges.pop, server)
            yield bridge


@asynccontextmanager
async def run_bridges(config: BridgeConfig, source: ServerSource) -> AsyncIterator[Supervisor]:
    """Serve until the block is left. Raises StartError."""
    files = ModelSource(config.served_names or (config.model,), config.model, config.tokenizer, config.revision)
    given = await in_background(lambda: SharedModel(config.cluster, files)) if config.model else None
    async with aclosing(Supervisor(Commons(config, Models(config, given)), source)) as supervisor:
        await supervisor.start()
        yield supervisor
