"""Runs what stands behind one pair of ports: a router in this process, or one in each of several children."""

import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from warmroute.local.links import wait_for_links
from warmroute.local.router_messages import Start
from warmroute.local.router_processes import RouterProcesses
from warmroute_host.logs import logs_are_json
from warmroute_host.sockets import reserve_for_sharing
from warmroute_index.members import Member
from warmroute_proto.errors import StartError
from warmroute_router.config import RouterConfig
from warmroute_router.server import GRPC_PURPOSE, HTTP_PURPOSE, check_settings, find_model, run_router, warn_if_open


@dataclass
class Routers:
    config: RouterConfig
    """With the ports that were taken."""
    workers_at_start: int
    wait_for_links: Callable[[list[Member]], Awaitable[None]]
    """Until every process can use each of these workers. Raises StartError."""
    drain: Callable[[float], Awaitable[None]]
    """Take no new call, and wait for the others, for at most this many seconds."""
    _take_config: Callable[[RouterConfig], Awaitable[None]]

    async def reconfigure(self, **changes: Any) -> None:
        """Change these fields of the config, in every process."""
        self.config = replace(self.config, **changes)
        await self._take_config(self.config)

    @property
    def grpc_address(self) -> str:
        return self.config.grpc_address

    @property
    def http_url(self) -> str:
        return self.config.http_url


def run_routers(config: RouterConfig) -> AbstractAsyncContextManager[Routers]:
    """Serve until the block is left. Raises StartError."""
    return _run_here(config) if config.processes == 1 else _run_in_children(config)


@asynccontextmanager
async def _run_here(config: RouterConfig) -> AsyncIterator[Routers]:
    async with run_router(config) as running:

        async def take_config(changed: RouterConfig) -> None:
            running.reconfigure(changed)

        workers = len(running.router.workers)
        yield Routers(running.config, workers, partial(wait_for_links, running), running.drain, take_config)


@asynccontextmanager
async def _run_in_children(config: RouterConfig) -> AsyncIterator[Routers]:
    if sys.platform != "linux":
        raise StartError("--processes needs Linux; other systems give all of a port's connections to one process")
    async with AsyncExitStack() as stack:
        http_port = stack.enter_context(reserve_for_sharing(config.host, config.http_port, HTTP_PURPOSE))
        grpc_port = stack.enter_context(reserve_for_sharing(config.host, config.grpc_port, GRPC_PURPOSE))
        config = replace(config, http_port=http_port, grpc_port=grpc_port)
        check_settings(config)
        # The model is found once, so that all processes read one revision, and a restart needs no hub.
        processes = RouterProcesses(Start(config, await find_model(config), "json" if logs_are_json() else "plain"))
        stack.push_async_callback(processes.stop)
        workers = await processes.start()
        warn_if_open(config)
        yield Routers(config, workers, processes.wait_for_links, processes.drain, processes.reconfigure)
