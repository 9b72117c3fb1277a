"""Starts and stops the parts of a local cluster in order."""

import os
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace

from warmroute.local.pool_process import PoolProcess, join_ray, start_ray
from warmroute.local.redis_server import run_redis
from warmroute.local.routers import Routers, run_routers
from warmroute_host.background import in_background
from warmroute_host.tls import CertificateFiles
from warmroute_router.config import RouterConfig
from warmroute_workers.config import NGRAM, EngineConfig, PoolConfig, WorkerConfig
from warmroute_workers.model_files.downloads import download_files


@dataclass(frozen=True)
class LocalCluster:
    router: Routers
    pool: PoolProcess


@asynccontextmanager
async def run_local_cluster(
    router: RouterConfig,
    engine: EngineConfig,
    workers: int | None,
    progress: Callable[[str], None] = lambda _: None,
    *,
    ray_address: str | None = None,
    log_format: str = "plain",
    certificate: CertificateFiles | None = None,
) -> AsyncIterator[LocalCluster]:
    """An empty `router.redis_url` asks for a private Redis, and no `ray_address` for a private Ray.

    Raises StartError. What can fail quickly comes first and says nothing, so that such a failure is the only line.
    """
    async with AsyncExitStack() as stack:
        router = replace(router, cluster_secret=router.cluster_secret or secrets.token_hex(32))
        # They stop in the reverse of this order, whatever order they start in: router, pool, Redis.
        redis_stack = await stack.enter_async_context(AsyncExitStack())
        pool_stack = await stack.enter_async_context(AsyncExitStack())
        pool, node_host = await pool_stack.enter_async_context(join_ray(ray_address)) if ray_address else (None, None)
        if not router.redis_url:
            router = replace(router, redis_url=await redis_stack.enter_async_context(run_redis(node_host)))
        running = await stack.enter_async_context(run_routers(router))
        if pool:
            engine = _with_absolute_folders(engine)
            progress("Checking the nodes of the Ray cluster")
        else:
            if not engine.simulated:
                progress(f"Finding the weights of {engine.model}")
            await in_background(lambda: download_files(engine))
            progress("Starting Ray")
            pool = await pool_stack.enter_async_context(start_ray())
        worker = WorkerConfig(
            engine, router.redis_url, router.cluster, cluster_secret=router.cluster_secret, certificate=certificate
        )
        worker = replace(worker, served_names=router.served_names)
        members = await pool.start_workers(PoolConfig(worker, workers, log_format), progress)
        await running.wait_for_links(members)
        yield LocalCluster(running, pool)


def _with_absolute_folders(engine: EngineConfig) -> EngineConfig:
    """A Ray cluster's processes have a working folder of their own."""

    def absolute(source: str) -> str:
        return os.path.abspath(source) if source != NGRAM and os.path.isdir(source) else source

    adapters = tuple((name, absolute(source)) for name, source in engine.adapters)
    return replace(engine, model=absolute(engine.model), draft=absolute(engine.draft), adapters=adapters)
