"""Starts and stops the parts of a local cluster in order."""

import os
import secrets
import sys
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace

import msgspec

from warmroute.local.child import run_child
from warmroute.local.links import wait_for_links
from warmroute.local.pool_events import Failed, Joined, Launched, PoolEvent
from warmroute.local.redis_server import run_redis
from warmroute_index.members import Member
from warmroute_proto.background import in_background
from warmroute_proto.errors import StartError
from warmroute_router.config import RouterConfig
from warmroute_router.server import RunningRouter, run_router
from warmroute_workers.config import EngineConfig, PoolConfig, WorkerConfig
from warmroute_workers.downloads import download_files
from warmroute_workers.local_ray import ray_folder


@dataclass(frozen=True)
class LocalCluster:
    router: RunningRouter
    redis_url: str
    pool: Process


@asynccontextmanager
async def run_local_cluster(
    router: RouterConfig,
    engine: EngineConfig,
    workers: int | None,
    progress: Callable[[str], None] = lambda _: None,
) -> AsyncIterator[LocalCluster]:
    """An empty `router.redis_url` asks for a private Redis. Raises StartError.

    What can fail quickly comes first and says nothing, so that such a failure is the only line.
    """
    async with AsyncExitStack() as stack:
        router = replace(router, cluster_secret=router.cluster_secret or secrets.token_hex(32))
        if not router.redis_url:
            router = replace(router, redis_url=await stack.enter_async_context(run_redis()))
        # The router starts before the pool, and also stops before it.
        pool_stack = await stack.enter_async_context(AsyncExitStack())
        running = await stack.enter_async_context(run_router(router))
        if not engine.simulated:
            progress(f"Finding the weights of {engine.model}")
        await in_background(lambda: download_files(engine))

        progress("Starting Ray")
        # The files are here by now, and each worker asking the hub again could get another revision.
        env = {**os.environ, "HF_HUB_OFFLINE": "1"}
        command = (sys.executable, "-P", "-m", "warmroute.local.pool_main", pool_stack.enter_context(ray_folder()))
        pool = await pool_stack.enter_async_context(run_child(*command, env=env))
        config = PoolConfig(
            WorkerConfig(engine, router.redis_url, router.cluster, cluster_secret=router.cluster_secret), workers
        )
        members = await _start_workers(pool, config, progress)
        await wait_for_links(running, members)
        yield LocalCluster(running, router.redis_url, pool)


async def _start_workers(pool: Process, config: PoolConfig, progress: Callable[[str], None]) -> list[Member]:
    assert pool.stdin is not None
    assert pool.stdout is not None
    pool.stdin.write(msgspec.json.encode(config) + b"\n")
    members: list[Member] = []
    expected: int | None = None
    while len(members) != expected:
        line = await pool.stdout.readline()
        match msgspec.json.decode(line, type=PoolEvent) if line else Failed("the Ray process ended during start-up"):
            case Launched(workers=expected):
                progress(f"Loading the model on {expected} worker{'s' * (expected != 1)}")
            case Joined(member=member):
                members.append(member)
                progress(member.describe())
            case Failed(reason=reason):
                raise StartError(reason)
    return members
