"""One outside server as workers, one for each data-parallel rank, from discovering it to leaving the cluster."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from enum import Enum
from functools import partial
from http import HTTPStatus
from typing import NamedTuple, NoReturn
from urllib.parse import urlsplit

from warmroute_host.settings import Role
from warmroute_index.members import Member
from warmroute_proto.errors import StartError, UpstreamError, one_line
from warmroute_proto.link.wire import ServerAddress
from warmroute_servers.backend import Backend, Reading, ServerFacts
from warmroute_servers.caller import Caller
from warmroute_servers.upstream import ServerLateError, ServerLostError, Upstream
from warmroute_servers.watch import RankWatch
from warmroute_workers.bridge.commons import Commons
from warmroute_workers.bridge.identity import Identity, MovedError
from warmroute_workers.bridge.jobs import RankJobs
from warmroute_workers.bridge.mirror.groups import Groups
from warmroute_workers.bridge.mirror.rank_cache import RankCache
from warmroute_workers.bridge.pace import Pace
from warmroute_workers.serving.endpoint import open_endpoint
from warmroute_workers.serving.service import WorkerService

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_CALM_POLL_SHARE = 0.8
"""Stretched in full, polls are then 4 s apart. A second more, and each would need a new connection."""
_DISCOVERY_POLLS = 10
"""Adapters may be loaded while the server runs."""
_FAULTS = (ServerLostError, UpstreamError, ValueError, StartError)
_DOWN_BEHIND_PROXY = (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT)

FindBackend = Callable[[Upstream], Awaitable[Backend]]


class ServerDownError(StartError):
    """A bridge cannot start yet, because its server is out of reach."""


class _ServerState(Enum):
    UP = "it answers"
    MAYBE_RESTARTED = "it answers, but its events broke off, so the next poll probes it again"
    DOWN = "it does not answer, and is probed again once it does"
    OTHER_MODEL = "it answers with another model, and is probed again at each poll"


class RankWorker(NamedTuple):
    service: WorkerService
    cache: RankCache
    jobs: RankJobs


class Bridge:
    """A server's workers. While the server is down they turn routers away, so that their jobs move to others."""

    _backend: Backend
    _identity: Identity

    def __init__(self, commons: Commons, upstream: Upstream, find_backend: FindBackend) -> None:
        self.workers: dict[int, RankWorker] = {}
        self._commons = commons
        self._config = commons.config
        self._pace = Pace(lambda: len(commons.listed_urls))
        self._moved: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._upstream = upstream
        self._find_backend = find_backend
        self._url = upstream.server.url
        self._label = f"the server at {self._url}"
        self._state = _ServerState.UP

    async def start(self, stack: AsyncExitStack) -> None:
        """Serve until `stack` is closed. Raises StartError and MovedError."""
        try:
            self._backend = await self._find_backend(self._upstream)
            self._label = f"{self._backend.traits.name} at {self._url}"
            self._identity = Identity(self._commons, self._upstream.server, self._backend, self._label, self._suspend)
            facts = await self._identity.establish(stack)
        except _FAULTS as error:
            is_down = isinstance(error, ServerLostError) or getattr(error, "status", 0) in _DOWN_BEHIND_PROXY
            raise (ServerDownError if is_down else StartError)(self._describe_fault(error)) from None
        for rank in facts.ranks:
            self.workers[rank] = await self._start_rank(stack, facts, rank)
        self._acquaint_ranks(facts)
        await self._poll()
        await self._read()
        chores = self._poll_forever(), self._read_forever(), self._examine_forever()
        self._chores: list[asyncio.Task[None]] = [asyncio.create_task(chore) for chore in chores]
        for chore in self._chores:
            stack.callback(chore.cancel)

    async def serve_until(self, end: asyncio.Future[None]) -> None:
        """Wait for `end` or a change of model, and then a bounded time for the jobs. Raises if the bridge crashes."""
        crashes = [worker.service.crash for worker in self.workers.values()]
        await next(asyncio.as_completed([*self._chores, end, self._moved, *crashes]))
        if self._is_handing_over:
            self._commons.incumbents.note_unsettled()
            return
        await asyncio.gather(*(worker.service.drain(self._config.drain_seconds) for worker in self.workers.values()))

    @property
    def _is_handing_over(self) -> bool:
        """Whether a new bridge will offer the server for the same model. Routers go on calling it meanwhile."""
        is_listed = not self._config.relays and self._url in self._commons.listed_urls
        return is_listed and self._state is _ServerState.UP and self._identity.stays

    async def _start_rank(self, stack: AsyncExitStack, facts: ServerFacts, rank: int) -> RankWorker:
        config = self._config
        own = facts.ranks[rank]
        place = len(self.workers)
        port = self._commons.take_port(self._url, rank)
        model = self._identity.model
        store = self._commons.store
        endpoint = await stack.enter_async_context(
            open_endpoint(
                config.redis_url, model.cluster, config.cluster_secret, config.host, port, config.certificate, store
            )
        )
        traits = self._backend.traits
        is_one_of_many = len(facts.ranks) > 1
        member = Member(
            name=(config.name or urlsplit(self._url).netloc) + f"/rank-{rank}" * is_one_of_many,
            address=endpoint.address,
            cluster=model.cluster,
            model=model.source.model or model.source.names[0],
            model_digest=f"{traits.engine}-{model.config_digest}",
            config_digest=model.config_digest,
            tokenizer_digest=model.vocabulary.digest,
            source=model.source,
            layout=Groups(own.settings).layout,
            context_tokens=facts.context_tokens,
            cache_tokens=own.cache_tokens,
            prefix_caching=own.prefix_caching,
            engine=traits.engine,
            engine_name=traits.name,
            runs_token_ids=traits.runs_token_ids,
            only_prefills=self._upstream.server.role is Role.PREFILL,
            device=self._url,
            capabilities=traits.capabilities,
            uses_tls=bool(endpoint.identity),
        )
        service = WorkerService(member, endpoint.store, config.cluster_secret)
        service.publisher.stretch = self._pace.stretch
        cache = RankCache(service, own, self._backend, self._note_break, self._pace.stretch)
        stack.push_async_callback(cache.stop)
        called_rank = place if is_one_of_many else None
        caller = Caller(self._upstream, self._backend, called_rank, model.vocabulary.detokenizer, self._check_health)
        watch = RankWatch(
            lambda: self._backend.try_engine(service.member.served_names[0], called_rank), model.find_slowest_rate
        )
        model.watches.add(watch)
        stack.callback(watch.stop)
        jobs = RankJobs(service, cache, caller, watch, self._pace)
        if not config.relays:
            service.offer_server = partial(self._offer, called_rank)
        stack.push_async_callback(jobs.stop)
        await cache.adopt(facts, own, self._identity.marks, self._identity.rendering, facts.notes)
        await cache.caught_up()
        await stack.enter_async_context(endpoint.serve(service, jobs, is_beside_router=config.is_beside_router))
        return RankWorker(service, cache, jobs)

    def _acquaint_ranks(self, facts: ServerFacts) -> None:
        ranks = [worker.jobs for worker in self.workers.values()]
        for rank in ranks:
            rank.ranks_by_path = dict.fromkeys(facts.unranked_paths, ranks)

    def _offer(self, rank: int | None) -> ServerAddress:
        server = self._upstream.server
        return ServerAddress(server.url, server.api_key, rank, self._commons.listed_urls, server.authorities)

    async def _poll_forever(self) -> NoReturn:
        polls = random.randrange(_DISCOVERY_POLLS)  # Or a whole fleet would be discovered at the same moment.
        while True:
            await self._pace.pause(_POLL_SECONDS, self._is_in_doubt, idle_seconds=_CALM_POLL_SHARE * _POLL_SECONDS)
            polls += 1
            await self._poll(discovering=not polls % _DISCOVERY_POLLS)

    async def _poll(self, *, discovering: bool = False) -> None:
        if not self._moved.done() and not self._identity.is_home:
            self._moved.set_result(None)
        if self._moved.done():
            return
        try:
            await self._ask_for_health()
            if discovering or self._state is not _ServerState.UP:
                await self._rediscover()
        except MovedError as error:
            self._suspend(StartError(str(error)))
            self._moved.set_result(None)
        except _FAULTS as error:
            self._suspend(error)

    async def _ask_for_health(self) -> None:
        await self._backend.check_health()
        for worker in self.workers.values():
            worker.jobs.watch.note_health()

    async def _ask_for_health_forever(self) -> NoReturn:
        """Beside a discovery, which late metrics hold up. Only good health tells those from a server that hangs."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            with suppress(*_FAULTS):
                await self._ask_for_health()

    async def _rediscover(self) -> None:
        probing = self._state is not _ServerState.UP
        if self._state is _ServerState.MAYBE_RESTARTED:  # Now, so that a break during the probe calls for another.
            self._state = _ServerState.UP
        asking = asyncio.create_task(self._ask_for_health_forever())
        try:
            if probing and (await self._find_backend(self._upstream)).traits is not self._backend.traits:
                raise MovedError(f"{self._label} has given way to a server of another kind")
            await self._adopt(await self._identity.discover(probing=probing))
        except ServerLateError:  # Its health was good, so its streams go on.
            if probing:
                self._note_break()
        finally:
            asking.cancel()

    async def _read_forever(self) -> NoReturn:
        while True:
            await self._pace.pause(_POLL_SECONDS, self._is_busy, idle_seconds=2 * _POLL_SECONDS)
            await self._read()

    async def _read(self) -> None:
        with suppress(*_FAULTS):  # Only its health says whether it is up.
            readings = await self._backend.read_ranks()
            for rank, worker in self.workers.items():
                worker.jobs.take_reading(readings.get(rank, Reading()))

    async def _examine_forever(self) -> NoReturn:
        """Apart from the polls, which a hung server holds up."""
        while True:
            await self._pace.pause(_POLL_SECONDS / 2, self._is_busy, idle_seconds=2 * _POLL_SECONDS)
            for worker in self.workers.values():
                worker.jobs.examine()

    async def _adopt(self, facts: ServerFacts) -> None:
        identity = self._identity
        notes = list(facts.notes)
        if facts.ranks.keys() - self.workers.keys():
            notes.append("it has gained data-parallel ranks; restart the bridge to use them")
        if self._state in (_ServerState.DOWN, _ServerState.OTHER_MODEL):
            logger.warning("%s answers again", self._label)
            self._state = _ServerState.UP
        self._acquaint_ranks(facts)
        for rank, worker in self.workers.items():
            if rank in facts.ranks:
                await worker.cache.adopt(facts, facts.ranks[rank], identity.marks, identity.rendering, notes)
                worker.service.resume()
            else:
                worker.service.suspend(f"{self._label} has no rank {rank} any more")

    async def _check_health(self) -> None:
        try:
            await self._backend.check_health()
        except _FAULTS as error:
            self._suspend(error)

    def _suspend(self, error: Exception) -> None:
        reason = self._describe_fault(error)
        state = _ServerState.OTHER_MODEL if isinstance(error, StartError) else _ServerState.DOWN
        if self._state is not state:
            logger.warning("%s", reason)
        self._state = state
        self._pace.wake()
        for worker in self.workers.values():
            worker.cache.forget_sent()
            worker.service.suspend(reason)

    def _is_in_doubt(self) -> bool:
        return self._state is not _ServerState.UP

    def _is_busy(self) -> bool:
        return any(worker.jobs.is_busy for worker in self.workers.values())

    def _note_break(self) -> None:
        if self._state is _ServerState.UP:
            self._state = _ServerState.MAYBE_RESTARTED
        self._pace.wake()

    def _describe_fault(self, error: Exception) -> str:
        if isinstance(error, StartError):
            return str(error)
        if isinstance(error, ServerLostError):
            return f"cannot reach {self._label}: {error}"
        if not isinstance(error, UpstreamError):
            return f"{self._url} does not answer like an OpenAI server: {one_line(error)}"
        if error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return f"{self._label} wants {'another' if self._upstream.server.api_key else 'a'} --vllm-api-key"
        return f"{self._label} answers with status {error.status}: {str(error)[:200]}"
