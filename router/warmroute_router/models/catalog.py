"""The models of one router: that of its MODEL, and those that it finds through Redis.

Rules:

- Each model is a cluster of its own. The router serves those within its --cluster, or all if it has none.
- Which files to read for a model is taken from a worker that has proved itself, never from Redis.
- Each model loads by itself, so one that is slow or broken holds up no other.
- A model that has lost its workers stays for a while, and its callers hear that it is unavailable, not unknown.
"""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NoReturn

from warmroute_host.background import in_background
from warmroute_host.checkpoint import Checkpoint
from warmroute_host.chores import keep_running
from warmroute_host.model_sources import open_source
from warmroute_host.settings import Settings
from warmroute_host.vocabulary import ByTokenizerFile
from warmroute_index.errors import IndexStoreError
from warmroute_index.members import Member, ModelSource, cluster_within
from warmroute_index.store import IndexStore
from warmroute_proto.errors import StartError
from warmroute_proto.link.channel import LinkError
from warmroute_proto.link.wire import ServerAddress
from warmroute_router.config import RouterConfig
from warmroute_router.dispatch.fleet import DISCOVERY_SECONDS, Surroundings
from warmroute_router.dispatch.link import open_link
from warmroute_router.models.names import Names
from warmroute_router.models.served_model import ServedModel
from warmroute_router.observing.metrics import Metrics
from warmroute_router.text.tokenizer import TextTokenizer

logger = logging.getLogger(__name__)

_START_SECONDS = 5.0
_FIRST_LOADS_SECONDS = 60.0
"""For which a router that serves is not called ready, so that an upgrade keeps callers on the one before it."""
_RELOAD_SECONDS = 10.0
_DESERTED_SECONDS = 600.0
_ROSTERS_PER_SECOND = 10
"""For all models together."""


class Catalog:
    def __init__(self, config: RouterConfig, metrics: Metrics) -> None:
        """Raises IndexStoreError."""
        self.config = config
        self.models: dict[str, ServedModel] = {}
        """By cluster."""
        self.totals: defaultdict[str, defaultdict[str, Counter[str]]] = defaultdict(partial(defaultdict, Counter))
        """By the model's name and the tenant's. They outlast the model."""
        self.has_first_models = False
        """Whether those that had workers at the start have been loaded, or have had their time."""
        self._metrics = metrics
        self._store = IndexStore(config.redis_url, config.cluster)
        self._tokenizers = ByTokenizerFile(TextTokenizer.load)
        self._given: ServedModel | None = None
        self._is_directory_reachable = True
        self._keepers: dict[str, asyncio.Task[None]] = {}
        self._loading: dict[str, str] = {}  # By the model's name, what it waits for.
        self._problems: dict[str, str] = {}  # By cluster, why it is not served.
        self._names: Names[ServedModel] | None = None
        self._former_names: set[str] = set()
        self._change = asyncio.Event()
        self._stack = AsyncExitStack()

    @property
    def names(self) -> Names[ServedModel]:
        if self._names is None:
            entries = self.config.settings.models
            self._names = Names(self.models.values(), self._given, entries, dict(self._loading), self._former_names)
            self._former_names.update(self._names.models)
        return self._names

    @property
    def index_reachable(self) -> bool:
        fleets = [model.fleet for model in self.models.values()]
        return all(fleet.index_reachable for fleet in fleets) if fleets else self._is_directory_reachable

    async def check(self) -> None:
        """Raises IndexStoreError."""
        await self._store.check()

    async def start(self, checkpoint: Checkpoint | None) -> None:
        """`checkpoint` is that of the config's model. Raises IndexStoreError and StartError."""
        if checkpoint:
            self._given = await self._stack.enter_async_context(self._run(self.config, checkpoint, self._store))
            with suppress(IndexStoreError):
                self._keep_each(await self._store.clusters())
        else:
            self._keep_each(await self._store.clusters())
        self._keepers[""] = asyncio.create_task(keep_running("the search for models", self._search_forever))
        first_loads = asyncio.create_task(self._await_first_loads(set(self._keepers) - {""}))
        self._stack.callback(first_loads.cancel)
        await asyncio.wait([first_loads], timeout=_START_SECONDS)

    async def aclose(self) -> None:
        keepers = list(self._keepers.values())
        for keeper in keepers:
            keeper.cancel()
        await asyncio.gather(*keepers, return_exceptions=True)
        await self._stack.aclose()
        await self._store.close()

    def configure(self, settings: Settings) -> None:
        self.config = replace(self.config, settings=settings)
        self.announce_change()

    async def changed(self) -> None:
        """Wait until a model or a worker next comes or goes."""
        await self._change.wait()

    def announce_change(self) -> None:
        self._names = None
        self._change.set()
        self._change = asyncio.Event()

    def describe_lack_of_workers(self) -> str:
        if not self.has_first_models:
            return "its models are still loading"
        reasons = [model.fleet.describe_lack_of_workers() for model in self.models.values()]
        return "; ".join([*reasons, *self._problems.values()]) or "no model has a worker yet"

    async def _await_first_loads(self, clusters: set[str]) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_LOADS_SECONDS):
                while (clusters & self._keepers.keys()) - {*self.models, *self._problems}:
                    await self.changed()
        self.has_first_models = True
        self.announce_change()

    async def _search_forever(self) -> NoReturn:
        while True:
            await asyncio.sleep(DISCOVERY_SECONDS * (4 if self._given else 1))
            try:
                self._keep_each(await self._store.clusters())
            except IndexStoreError:
                self._is_directory_reachable = False
            else:
                self._is_directory_reachable = True

    def _keep_each(self, clusters: Iterable[str]) -> None:
        own = self.config.cluster
        for cluster in clusters:
            is_within = cluster.startswith(cluster_within(own, "")) or (cluster == own and not self._given)
            if cluster and is_within and cluster not in self._keepers:
                keeper = keep_running(f"serving cluster {cluster!r}", partial(self._keep, cluster))
                self._keepers[cluster] = asyncio.create_task(keeper)
                self._keepers[cluster].add_done_callback(partial(self._forget, cluster))

    def _forget(self, cluster: str, _keeper: asyncio.Task[None]) -> None:
        del self._keepers[cluster]
        self._problems.pop(cluster, None)
        self.announce_change()

    def _drop_unlisted(self, offered: ServerAddress, mirror_address: str) -> None:
        for model in self.models.values():
            model.fleet.drop_unlisted(offered, mirror_address)

    def _pause_seconds(self) -> float:
        return max(DISCOVERY_SECONDS, len(self.models) / _ROSTERS_PER_SECOND)

    async def _keep(self, cluster: str) -> None:
        """Serve a cluster's model until it has long been deserted. Load it anew when its workers have other files."""
        store = IndexStore(self.config.redis_url, cluster, beside=self._store)
        async with AsyncExitStack() as serving:
            used_at = time.monotonic()
            while True:
                model = self.models.get(cluster)
                if model and model.is_present:
                    used_at = time.monotonic()
                elif model and time.monotonic() - used_at > _DESERTED_SECONDS:
                    return
                if not model or model.fleet.needs_other_files:
                    with suppress(IndexStoreError):
                        listed = (await store.roster()).values()
                        if not listed and not model:
                            return
                        if member := await self._meet(cluster, listed):
                            await self._load(member, store, serving)
                await asyncio.sleep(self._pause_seconds())

    async def _meet(self, cluster: str, listed: Iterable[Member]) -> Member | None:
        """What the first worker that answers says of itself."""
        for record in listed:
            try:
                async with open_link(
                    record.address, self.config.cluster_secret, self.config.cluster_authorities
                ) as link:
                    if link.member.cluster == cluster:
                        return link.member
            except LinkError as error:
                self._note_problem(cluster, f"worker {record.name!r} of cluster {cluster!r}: {error}")
        return None

    async def _load(self, member: Member, store: IndexStore, serving: AsyncExitStack) -> None:
        """In place of what `serving` holds."""
        names = _source_of(member).names
        config = replace(self.config, cluster=member.cluster, served_names=names, model=member.model)
        self._loading[names[0]] = "its tokenizer is still loading"
        self.announce_change()
        try:
            checkpoint = await in_background(partial(_open_files, member, config.settings))
            former = self.models.get(member.cluster)
            async with AsyncExitStack() as stack:
                await stack.enter_async_context(self._run(config, checkpoint, store, member))
                if former:
                    await self._let_finish(former)
                await serving.aclose()
                serving.push_async_exit(stack.pop_all())
        except StartError as error:
            self._loading[names[0]] = str(error)
            self._note_problem(member.cluster, f"model {names[0]!r}: {error}")
            await asyncio.sleep(_RELOAD_SECONDS)
        else:
            self._problems.pop(member.cluster, None)
        finally:
            self._loading.pop(names[0], None)
            self.announce_change()

    async def _let_finish(self, model: ServedModel) -> None:
        """Its servers may still run requests, if only its files have changed."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self.config.drain_seconds):
                while True:
                    await asyncio.sleep(DISCOVERY_SECONDS)  # Also for those that are still being prepared.
                    if model.is_idle:
                        return

    @asynccontextmanager
    async def _run(
        self, config: RouterConfig, checkpoint: Checkpoint, store: IndexStore, founder: Member | None = None
    ) -> AsyncIterator[ServedModel]:
        around = Surroundings(
            store,
            self._metrics,
            self.announce_change,
            self._pause_seconds,
            self._drop_unlisted,
            founder,
            self._tokenizers.load,
        )
        totals = self.totals[config.served_names[0]]
        async with aclosing(await in_background(lambda: ServedModel(config, checkpoint, around, totals))) as model:
            await model.start()
            self.models[config.cluster] = model
            self.announce_change()
            try:
                yield model
            finally:
                if self.models.get(config.cluster) is model:
                    del self.models[config.cluster]
                self.announce_change()

    def _note_problem(self, cluster: str, problem: str) -> None:
        if cluster not in self._problems:
            logger.warning("not serving %s", problem)
        self._problems[cluster] = problem
        self.announce_change()


def _source_of(member: Member) -> ModelSource:
    """A worker of the first release gives none. Its cluster is mostly named for its model."""
    return member.source if member.source.names else ModelSource((member.cluster,), member.model)


def _open_files(member: Member, settings: Settings) -> Checkpoint:
    """Raises StartError. Outside servers can tokenize for a router that lacks their mirror's files."""
    source = _source_of(member)
    entry = settings.models.get(source.names[0])
    try:
        return open_source(source)
    except StartError as error:
        if entry and entry.tokenizer:  # This machine may have them elsewhere.
            with suppress(StartError):
                return open_source(replace(source, tokenizer=entry.tokenizer))
        if not member.forwards:
            raise
        logger.warning("%s; so the servers of cluster %r tokenize its prompts", error, member.cluster)
        return Checkpoint.blank()
