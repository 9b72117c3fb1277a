"""The models that the servers of one process run, and which of them a server belongs to.

Rules:

- A server belongs to the model of its first name. That model's files come from where the server says that it loaded
  them, unless the config gives a tokenizer. Where they cannot be had, the servers tokenize.
- If the command names a MODEL, the servers that list it belong to that.
- Until some server has listed MODEL, it is only a label: all servers that run what the first one does belong to it.
  While a server that might list it has yet to answer, those that evidently run something else do not.
"""

import asyncio
import logging
import os
import re
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from weakref import WeakSet

from warmroute_host.background import in_background
from warmroute_host.checkpoint import Checkpoint
from warmroute_host.model_sources import open_source, scored_ids
from warmroute_host.vocabulary import load_vocabulary
from warmroute_index.members import ModelMarks, ModelSource, cluster_within
from warmroute_proto.errors import StartError
from warmroute_servers.backend import ServerFacts
from warmroute_servers.watch import RankWatch
from warmroute_workers.bridge.config import BridgeConfig

logger = logging.getLogger(__name__)

_UNUSED_SECONDS = 30.0
"""For which a model's files, or the failure to read them, outlast its last server. One that fails is tried often."""
_HUB_SNAPSHOT = re.compile(r"/models--(?P<name>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})/?$")
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+", re.ASCII)


class SharedModel:
    """One model, for all bridges of its servers. Reading its files may be slow, and raises StartError."""

    def __init__(self, cluster: str, source: ModelSource) -> None:
        self.cluster = cluster
        self.source = source
        self.notes: tuple[str, ...] = ()
        checkpoint = open_source(source)
        self.context_tokens = checkpoint.context_tokens
        self.config_digest = checkpoint.config_digest()
        self.vocabulary = load_vocabulary(checkpoint)
        self.scored_prompt = scored_ids(self.vocabulary.tokenizer)
        self.marks: dict[str, ModelMarks] = {}
        """By each pooled server. One that is down stays here, so that an outage lets no other model in."""
        self.server_names: set[str] = set()
        """All that its servers have called it."""
        self.watches: WeakSet[RankWatch] = WeakSet()

    def find_slowest_rate(self) -> float:
        """Of the servers that have timed a prefill. 0 if none has."""
        return min(filter(None, (watch.meter.prefill_tokens_per_second for watch in self.watches)), default=0.0)


class _Found:
    """A model that servers have named."""

    def __init__(self, root: str, tokenizer: str | None, loading: asyncio.Task[SharedModel]) -> None:
        self.root = root
        self.tokenizer = tokenizer
        self.loading = loading
        self.roots = Counter[str]()
        """Of the servers that belong to it now."""
        self.expiry: asyncio.TimerHandle | None = None


class Models:
    def __init__(self, config: BridgeConfig, given: SharedModel | None) -> None:
        self.given = given
        """That of the command's MODEL."""
        self.tokenizers: Mapping[str, str] = config.tokenizers
        self.unheard_urls: set[str] = set()
        """Of the servers of the first list that have not said yet what they run."""
        self._cluster = config.cluster
        self._is_given_listed = False
        self._found: dict[str, _Found] = {}
        self._strangers: set[str] = set()  # The labels of servers that proved not to run the given model.
        self._misleading_roots: set[str] = set()

    def hear_of(self, url: str, facts: ServerFacts) -> None:
        self.unheard_urls.discard(url)
        self._is_given_listed |= self._lists_given(facts)

    @asynccontextmanager
    async def enter(self, facts: ServerFacts) -> AsyncIterator[SharedModel]:
        """The model of a server, for as long as its bridge runs. Raises StartError."""
        if self.given and self._belongs_to_given(facts):
            yield self.given
            return
        name = facts.names[0]
        found = self._found.get(name)
        if found is None or not self._suits(found, name, facts.root):
            found = self._found[name] = self._start_loading(name, facts.root)
        if found.expiry:
            found.expiry.cancel()
        found.roots[facts.root] += 1
        try:
            yield await asyncio.shield(found.loading)
        finally:
            found.roots[facts.root] -= 1
            if not found.roots.total():
                found.expiry = asyncio.get_running_loop().call_later(_UNUSED_SECONDS, self._forget, name, found)

    def stays(self, model: SharedModel, facts: ServerFacts) -> bool:
        """Whether a server still belongs to the model that it has entered, be it with other files."""
        if model is self.given or self._belongs_to_given(facts):
            return model is self.given and self._belongs_to_given(facts)
        return model.source.names[0] == facts.names[0]

    def is_home(self, model: SharedModel, facts: ServerFacts) -> bool:
        """Whether it stays, and the files are still the right ones."""
        if not self.stays(model, facts):
            return False
        if model is self.given:
            return True
        found = self._find(model)
        return found is not None and self._suits(found, facts.names[0], facts.root)

    async def take_tokenizers(self, wanted: Mapping[str, str]) -> None:
        """One that cannot be read is logged, and its model keeps what it has."""
        taken = dict(wanted)
        for name, source in wanted.items():
            try:
                if source != self.tokenizers.get(name):
                    await in_background(partial(Checkpoint.find_tokenizer, source))
            except StartError as error:
                logger.error("keeping the last good version of models.%s.tokenizer: %s", name, error)
                del taken[name]
        self.tokenizers = {name: source for name, source in self.tokenizers.items() if name in wanted} | taken

    def turn_away(self, model: SharedModel, facts: ServerFacts) -> bool:
        """A server differs from the model's others. Returns whether it can be a model of its own."""
        if model is not self.given or self._lists_given(facts) or model.server_names.intersection(facts.names):
            return False
        self._strangers.add(facts.model_label)
        return True

    def discard_files(self, model: SharedModel, *, are_misleading: bool) -> bool:
        """Read them anew, or do without, if they were only found through a server. Returns whether they were."""
        found = self._find(model)
        if found is None or (are_misleading and (found.tokenizer or not model.source.model)):
            return False
        if are_misleading:
            self._misleading_roots.add(found.root)
        self._forget(model.source.names[0], found)
        return True

    def _lists_given(self, facts: ServerFacts) -> bool:
        if not self.given:
            return False
        source = self.given.source
        return source.model == facts.root or not {source.model, *source.names}.isdisjoint(facts.names)

    def _belongs_to_given(self, facts: ServerFacts) -> bool:
        if not self.given or self._is_given_listed:
            return self._lists_given(facts)
        if self.unheard_urls and (_HUB_NAME.fullmatch(facts.root) or os.path.isdir(facts.root)):
            return False
        return facts.model_label not in self._strangers

    def _suits(self, found: _Found, name: str, root: str) -> bool:
        """Servers may keep one model in different places. The first one's then stands for as long as it is used."""
        return found.tokenizer == self.tokenizers.get(name) and (found.root == root or found.roots[found.root] > 0)

    def _find(self, model: SharedModel) -> _Found | None:
        found = self._found.get(model.source.names[0]) if model.source.names else None
        is_loaded = found and found.loading.done() and not found.loading.exception()
        return found if found and is_loaded and found.loading.result() is model else None

    def _forget(self, name: str, found: _Found) -> None:
        if self._found.get(name) is found:
            del self._found[name]

    def _start_loading(self, name: str, root: str) -> _Found:
        open_model = partial(SharedModel, cluster_within(self._cluster, name))
        tokenizer = self.tokenizers.get(name)
        is_misleading = root in self._misleading_roots

        def load() -> SharedModel:
            if tokenizer:
                return open_model(ModelSource((name,), root or tokenizer, tokenizer))
            return _load_or_do_without(open_model, name, root, is_misleading=is_misleading)

        return _Found(root, tokenizer, asyncio.create_task(in_background(load)))


def _guess_sources(name: str, root: str) -> Iterator[ModelSource]:
    """A server's folder is often on its machine alone. Its path, or the model's name, may still tell the hub's name."""
    if root:
        yield ModelSource((name,), root)
    if snapshot := _HUB_SNAPSHOT.search(root):
        yield ModelSource((name,), snapshot["name"].replace("--", "/"), revision=snapshot["commit"])
    elif root.startswith("/") and _HUB_NAME.fullmatch(name):
        yield ModelSource((name,), name)


def _load_or_do_without(
    open_model: Callable[[ModelSource], SharedModel], name: str, root: str, *, is_misleading: bool
) -> SharedModel:
    problems = [f"its tokenizer is not the one that was found for {root!r}"] if is_misleading else []
    for source in () if is_misleading else _guess_sources(name, root):
        try:
            return open_model(source)
        except StartError as error:
            problems.append(str(error))
    problem = problems[0] if problems else "it does not say where its model is from"
    model = open_model(ModelSource((name,)))
    model.notes = (f"{problem}; give its `tokenizer` in the --config file",)
    return model
