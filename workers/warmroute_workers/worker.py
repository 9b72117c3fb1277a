"""One worker, from loading its engine to leaving the cluster."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace

from warmroute_host.background import in_background
from warmroute_host.checkpoint import Checkpoint
from warmroute_host.tls import read_authorities
from warmroute_index.members import Capability, Member, ModelMarks, ModelSource
from warmroute_index.tiers import Tier, TierSpace
from warmroute_workers.cache.tiers import Tiers
from warmroute_workers.config import EngineConfig, WorkerConfig
from warmroute_workers.core.engine_thread import EngineThread
from warmroute_workers.loading import LoadedEngine, load_engine
from warmroute_workers.serving.endpoint import Endpoint, open_endpoint
from warmroute_workers.serving.peers import PeerLinks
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
        member = _describe(config, engine, endpoint)
        if loader := engine.core.loader:
            member = _with_tiers(member, loader.tiers, engine.kv_digest)
            for store in loader.tiers.stores:
                stack.push_async_callback(in_background, store.close)
            peers = PeerLinks(member, loader.tiers.block_bytes, config.cluster_secret, _peer_authorities(config))
            stack.push_async_callback(peers.close)
            loader.peers = peers
        service = WorkerService(member, endpoint.store, config.cluster_secret)
        service.on_progress(engine.core.take_progress())
        thread = EngineThread(engine.core, service.on_progress)
        stack.push_async_callback(thread.stop)
        service.on_fetch = thread.fetch
        await stack.enter_async_context(endpoint.serve(service, thread))
        yield RunningWorker(service.member, service, thread)


def _describe(config: WorkerConfig, engine: LoadedEngine, endpoint: Endpoint) -> Member:
    return Member(
        name=config.name or f"{socket.gethostname()}-{endpoint.port}",
        address=endpoint.address,
        cluster=config.cluster,
        model=config.engine.model,
        model_digest=engine.model_digest,
        config_digest=engine.config_digest,
        marks=ModelMarks(repr(config.engine.model), engine.logprobs),
        source=ModelSource(config.served_names or (config.engine.model,), config.engine.model),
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


def _with_tiers(member: Member, tiers: Tiers, kv_digest: str) -> Member:
    spaces = tuple(TierSpace(store.tier, tiers.as_tokens(store, store.capacity_bytes)) for store in tiers.stores)
    return replace(
        member,
        capabilities=member.capabilities | {Capability.PULL.value},
        tiers=spaces,
        kv_token_bytes=tiers.token_bytes,
        kv_digest=kv_digest,
        pull_address=member.address,
        offered_tiers=(Tier.DEVICE, *(space.tier for space in spaces)),
    )


def _peer_authorities(config: WorkerConfig) -> bytes:
    """Workers mostly share one certificate, and then need no other. Raises StartError."""
    return config.peer_authorities or (read_authorities(config.certificate.cert) if config.certificate else b"")
