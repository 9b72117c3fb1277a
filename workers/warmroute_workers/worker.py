"""One worker, from loading its engine to leaving the cluster."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from warmroute_host.background import in_background
from warmroute_host.checkpoint import Checkpoint
from warmroute_index.members import Member
from warmroute_workers.config import EngineConfig, WorkerConfig
from warmroute_workers.core.engine_thread import EngineThread
from warmroute_workers.loading import LoadedEngine, load_engine
from warmroute_workers.serving.endpoint import Endpoint, open_endpoint
from warmroute_workers.serving.service import WorkerService


@dataclass(frozen=True)
class RunningWorker:
    member: Member
    service: WorkerService
    thread: EngineThread

    async def watch(self) -> None:
        """Waits for as long as all is well, and raises if the engine hangs, or it or a vital task crashes."""
        ended, _ = await asyncio.wait([self.thread.ended, self.service.crash], return_when=asyncio.FIRST_COMPLETED)
        ended.pop().result()

    async def drain(self, seconds: float) -> None:
        """Take no new job, and wait for the others to end or move, for at most this long."""
        await self.service.drain(seconds)


@asynccontextmanager
async def run_worker(
    config: WorkerConfig,
    *,
    load: Callable[[EngineConfig], LoadedEngine] = load_engine,
    progress: Callable[[str], None] = lambda _: None,
) -> AsyncIterator[RunningWorker]:
    """Serve until the block is left. Raises StartError; the quick checks come before the slow load."""
    async with AsyncExitStack() as stack:
        endpoint = await stack.enter_async_context(
            open_endpoint(
                config.redis_url, config.cluster, config.cluster_secret, config.host, config.port, config.certificate
            )
        )
        await in_background(lambda: Checkpoint.open(config.engine.model))
        progress(f"Loading {config.engine.model}")
        engine = await in_background(lambda: load(config.engine))
        service = WorkerService(_describe(config, engine, endpoint), endpoint.store, config.cluster_secret)
        service.on_progress(engine.core.take_progress())
        thread = EngineThread(engine.core, service.on_progress)
        stack.push_async_callback(thread.stop)
        await stack.enter_async_context(endpoint.serve(service, thread))
        yield RunningWorker(service.member, service, thread)


def _describe(config: WorkerConfig, engine: LoadedEngine, endpoint: Endpoint) -> Member:
    return Member(
        name=config.name or f"{socket.gethostname()}-{endpoint.port}",
        address=endpoint.address,
        cluster=config.cluster,
        model=config.engine.model,
        model_digest=engine.model_digest,
        tokenizer_digest=engine.tokenizer_digest,
        layout=engine.core.cache.layout,
        context_tokens=engine.core.runner.context_tokens,
        cache_tokens=engine.core.cache_tokens,
        prefix_caching=config.engine.prefix_caching,
        engine=engine.kind,
        device=engine.device,
        adapters=engine.core.adapters,
        capabilities=engine.core.runner.capabilities,
        uses_tls=bool(endpoint.identity),
    )
