"""One worker, from loading its engine to leaving the cluster."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

from warmroute_index.errors import IndexStoreError
from warmroute_index.members import Member
from warmroute_index.store import IndexStore
from warmroute_proto.background import in_background
from warmroute_proto.checkpoint import Checkpoint
from warmroute_proto.errors import StartError
from warmroute_proto.transport import grpc_server, is_loopback, join_address
from warmroute_proto.v1.worker_pb2_grpc import add_WorkerServicer_to_server
from warmroute_workers.config import EngineConfig, WorkerConfig
from warmroute_workers.loading import LoadedEngine, load_engine
from warmroute_workers.service import WorkerService

_WILDCARD_HOSTS = ("0.0.0.0", "::", "")


@dataclass(frozen=True)
class RunningWorker:
    member: Member
    service: WorkerService

    async def watch(self) -> None:
        """Waits for as long as all is well, and raises if the engine's thread crashes or hangs."""
        await asyncio.shield(self.service.engine.ended)

    async def drain(self, seconds: float) -> None:
        """Take no new job, and wait for the others to end or move, for at most this long."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.service.drain()


@asynccontextmanager
async def run_worker(
    config: WorkerConfig,
    *,
    load: Callable[[EngineConfig], LoadedEngine] = load_engine,
    progress: Callable[[str], None] = lambda _: None,
) -> AsyncIterator[RunningWorker]:
    """Serve until the block is left. Raises StartError; the quick checks come before the slow load."""
    if config.host in _WILDCARD_HOSTS:
        raise StartError(f"a worker's --host is the address that routers call, so it cannot be {config.host!r}")
    if not config.cluster_secret and not is_loopback(join_address(config.host, config.port)):
        raise StartError(f"a worker on {config.host} needs --cluster-secret, or anyone who can connect could use it")
    async with AsyncExitStack() as stack:
        try:
            store = IndexStore(config.redis_url, config.cluster)
            stack.push_async_callback(store.close)
            await store.roster()
            server, port = grpc_server(config.host, config.port, "routers (--port)")
            stack.push_async_callback(server.stop, None)

            await in_background(lambda: Checkpoint.open(config.engine.model))
            progress(f"Loading {config.engine.model}")
            engine = await in_background(lambda: load(config.engine))
            member = _describe(config, engine, port)
            service = WorkerService(engine.core, member, store, config.cluster_secret)
            stack.push_async_callback(service.engine.stop)
            add_WorkerServicer_to_server(service, server)
            stack.push_async_callback(service.publisher.stop)
            await service.publisher.start()
        except IndexStoreError as error:
            raise StartError(str(error)) from None
        await server.start()
        stack.push_async_callback(server.stop, None)  # Routers must hear first that the worker is going.
        yield RunningWorker(member, service)


def _describe(config: WorkerConfig, engine: LoadedEngine, port: int) -> Member:
    return Member(
        name=config.name or f"{socket.gethostname()}-{port}",
        address=join_address(config.host, port),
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
    )
