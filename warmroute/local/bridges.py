"""Starts and stops a router with a mirror of each vLLM server, all in this process."""

import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace

from warmroute.local.redis_server import run_redis
from warmroute.local.routers import Routers, run_routers
from warmroute_router.config import RouterConfig
from warmroute_servers.backend import ServerSource
from warmroute_workers.bridge.config import BridgeConfig
from warmroute_workers.bridge.supervisor import Supervisor, run_bridges


@dataclass(frozen=True)
class BridgedCluster:
    router: Routers
    bridges: Supervisor


@asynccontextmanager
async def run_bridged_cluster(
    router: RouterConfig,
    source: ServerSource,
    progress: Callable[[str], None] = lambda _: None,
    complete: Callable[[BridgeConfig], BridgeConfig] = lambda config: config,
) -> AsyncIterator[BridgedCluster]:
    """An empty `router.redis_url` asks for a private Redis. Raises StartError."""
    async with AsyncExitStack() as stack:
        router = replace(router, cluster_secret=router.cluster_secret or secrets.token_hex(32))
        if not router.redis_url:
            router = replace(router, redis_url=await stack.enter_async_context(run_redis()))
        # The router starts before the bridges, and also stops before them.
        bridge_stack = await stack.enter_async_context(AsyncExitStack())
        running = await stack.enter_async_context(run_routers(router))
        bridges = await bridge_stack.enter_async_context(run_mirrors(running, source, progress, complete))
        yield BridgedCluster(running, bridges)


@asynccontextmanager
async def run_mirrors(
    running: Routers,
    source: ServerSource,
    progress: Callable[[str], None],
    complete: Callable[[BridgeConfig], BridgeConfig],
) -> AsyncIterator[Supervisor]:
    """For a router that runs. `complete` adds the settings that a router lacks. Raises StartError."""
    router = running.config
    config = BridgeConfig(
        router.model, router.redis_url, router.cluster, router.cluster_secret, router.tokenizer, router.revision
    )
    config = replace(config, relays=False, is_beside_router=True, served_names=router.served_names)
    async with run_bridges(complete(config), source) as bridges:
        for member in bridges.members:
            progress(member.describe())
        await running.wait_for_links(bridges.members)
        yield bridges
