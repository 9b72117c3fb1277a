"""One vLLM server as workers, one for each data-parallel rank, from discovering it to leaving the cluster."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from http import HTTPStatus
from typing import NoReturn
from urllib.parse import urlsplit

from tokenizers import Tokenizer

from warmroute_host.background import in_background
from warmroute_host.checkpoint import Checkpoint, tokenizer_digest
from warmroute_host.text_stream import Detokenizer
from warmroute_index.members import Capability, Member
from warmroute_proto.errors import StartError, UpstreamError, one_line
from warmroute_servers.backend import ServerFacts
from warmroute_servers.upstream import ServerLostError, Upstream
from warmroute_servers.vllm.discovery import PROBE_TEXT, discover, probe, read_metrics
from warmroute_servers.vllm.metrics import RankMetrics
from warmroute_workers.bridge.config import BridgeConfig
from warmroute_workers.bridge.jobs import RankJobs
from warmroute_workers.bridge.mirror.groups import Groups
from warmroute_workers.bridge.mirror.rank_cache import RankCache
from warmroute_workers.serving.endpoint import open_post
from warmroute_workers.serving.service import WorkerService

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_DISCOVERY_POLLS = 10
"""Adapters may be loaded while the server runs."""
_FAULTS = (ServerLostError, UpstreamError, ValueError)


@dataclass(frozen=True)
class RankWorker:
    service: WorkerService
    cache: RankCache
    jobs: RankJobs


class Bridge:
    """While the server is down its workers turn routers away, so that their jobs move to other workers."""

    def __init__(self, config: BridgeConfig, upstream: Upstream, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        self.workers: dict[int, RankWorker] = {}
        self._config, self._upstream, self._checkpoint, self._tokenizer = config, upstream, checkpoint, tokenizer
        self._probe_ids = tokenizer.encode(PROBE_TEXT, add_special_tokens=False).ids
        self._probe_notes: tuple[str, ...] = ()
        self._may_have_restarted = self._is_down = False

    @property
    def members(self) -> list[Member]:
        return [worker.service.member for worker in self.workers.values()]

    async def start(self, stack: AsyncExitStack) -> None:
        """Raises StartError."""
        try:
            facts = await self._discover(probing=True)
        except _FAULTS as error:
            raise StartError(self._describe_fault(error)) from None
        digest = await in_background(lambda: tokenizer_digest(self._tokenizer))
        for rank in facts.ranks:
            self.workers[rank] = await self._start_rank(stack, facts, rank, digest)
        await self._poll()
        self._polling = asyncio.create_task(self._poll_forever())
        stack.callback(self._polling.cancel)

    async def watch(self) -> None:
        """Waits for as long as all is well, and raises if the bridge crashes."""
        await asyncio.shield(self._polling)

    async def drain(self, seconds: float) -> None:
        """Take no new job, and wait for the others to end or move, for at most this long."""
        await asyncio.gather(*(worker.service.drain(seconds) for worker in self.workers.values()))

    async def _start_rank(self, stack: AsyncExitStack, facts: ServerFacts, rank: int, digest: str) -> RankWorker:
        config, own, place = self._config, facts.ranks[rank], len(self.workers)
        post = await stack.enter_async_context(
            open_post(
                config.redis_url,
                config.cluster,
                config.cluster_secret,
                config.host,
                config.port and config.port + place,
            )
        )
        is_one_of_many = len(facts.ranks) > 1
        member = Member(
            name=(config.name or urlsplit(config.server.url).netloc) + f"/rank-{rank}" * is_one_of_many,
            address=post.address,
            cluster=config.cluster,
            model=config.model,
            # Requests are forwarded to all of a cluster's workers or to none, so the digest keeps other kinds out.
            model_digest=f"vllm-{self._checkpoint.config_digest()}",
            tokenizer_digest=digest,
            layout=Groups(own.settings).layout,
            context_tokens=facts.context_tokens,
            cache_tokens=own.cache_tokens,
            prefix_caching=own.prefix_caching,
            engine="vllm",
            device=config.server.url,
            capabilities=frozenset(Capability),
        )
        service = WorkerService(member, post.store, config.cluster_secret)
        cache = RankCache(service, own, on_break=self._note_break)
        stack.push_async_callback(cache.stop)
        headers = {"X-data-parallel-rank": str(place)} if is_one_of_many else {}
        jobs = RankJobs(service, cache, self._upstream, headers, Detokenizer(self._tokenizer), self._check_health)
        stack.push_async_callback(jobs.stop)
        await cache.adopt(facts, own, facts.notes + self._probe_notes)
        await cache.caught_up()
        await stack.enter_async_context(post.serve(service, jobs))
        return RankWorker(service, cache, jobs)

    async def _discover(self, *, probing: bool) -> ServerFacts:
        facts = await discover(self._upstream, self._config.server, self._checkpoint.context_tokens)
        if probing:
            self._probe_notes = await probe(self._upstream, facts.names[0], self._probe_ids)
        return facts

    async def _poll_forever(self) -> NoReturn:
        while True:
            for poll in reversed(range(_DISCOVERY_POLLS)):
                await asyncio.sleep(_POLL_SECONDS)
                await self._poll(discovering=not poll)

    async def _poll(self, *, discovering: bool = False) -> None:
        try:
            await self._ask_health()
            is_new, self._may_have_restarted = self._may_have_restarted or self._is_down, False
            if discovering or is_new:
                await self._adopt(await self._discover(probing=is_new))
            metrics = await read_metrics(self._upstream)
        except _FAULTS as error:
            self._suspend(error)
            return
        for rank, worker in self.workers.items():
            worker.cache.metrics = metrics.get(rank) or RankMetrics()
            worker.jobs.report_gauges()

    async def _adopt(self, facts: ServerFacts) -> None:
        notes = facts.notes + self._probe_notes
        if facts.ranks.keys() - self.workers.keys():
            notes += ("it has gained data-parallel ranks; restart the bridge to use them",)
        if self._is_down:
            logger.warning("vLLM at %s answers again", self._upstream.url)
        self._is_down = False
        for rank, worker in self.workers.items():
            if rank in facts.ranks:
                await worker.cache.adopt(facts, facts.ranks[rank], notes)
                worker.service.resume()
            else:
                worker.service.suspend(f"vLLM at {self._upstream.url} has no rank {rank} any more")

    async def _check_health(self) -> None:
        try:
            await self._ask_health()
        except _FAULTS as error:
            self._suspend(error)
            await asyncio.sleep(0)  # Where the caller's job is cancelled.

    async def _ask_health(self) -> None:
        try:
            await self._upstream.ask("/health")
        except UpstreamError as error:
            if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR:  # A proxy in front may not pass the route on.
                raise

    def _suspend(self, error: Exception) -> None:
        reason = self._describe_fault(error)
        if not self._is_down:
            logger.warning("%s", reason)
        self._is_down = True
        for worker in self.workers.values():
            worker.cache.forget_sent()
            worker.service.suspend(reason)

    def _note_break(self) -> None:
        self._may_have_restarted = True

    def _describe_fault(self, error: Exception) -> str:
        url = self._upstream.url
        if isinstance(error, ServerLostError):
            return f"cannot reach vLLM at {url}: {error}"
        if not isinstance(error, UpstreamError):
            return f"{url} does not answer like vLLM: {one_line(error)}"
        if error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return f"vLLM at {url} wants {'another' if self._config.server.api_key else 'a'} --vllm-api-key"
        return f"vLLM at {url} answers with status {error.status}: {str(error)[:200]}"


@asynccontextmanager
async def run_bridge(config: BridgeConfig) -> AsyncIterator[Bridge]:
    """Serve until the block is left. Raises StartError."""
    async with AsyncExitStack() as stack:
        upstream = Upstream(config.server)
        stack.push_async_callback(upstream.close)
        checkpoint = await in_background(lambda: Checkpoint.describe(config.model, config.tokenizer, config.revision))
        bridge = Bridge(config, upstream, checkpoint, await in_background(checkpoint.load_tokenizer))
        await bridge.start(stack)
        yield bridge
