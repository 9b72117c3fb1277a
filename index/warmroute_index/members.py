"""What a worker says about itself when it joins a cluster."""

import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property, lru_cache
from statistics import fmean
from typing import NewType, Self

import msgspec

from warmroute_index.layout import Layout
from warmroute_index.tiers import Tier, TierSpace, View, Views, views_of

WorkerId = NewType("WorkerId", bytes)
"""Stands for one unbroken history of index writes. A worker draws a new one whenever it must start over."""

WORKER_ID_BYTES = 6
"""The most that Lua's numbers, which are doubles, can sort exactly."""

_SAME_MODEL_NATS = 0.2
"""The most that one model's logprobs differ on average. bfloat16 moves them by 0.07, and a chat fine-tune by 0.9."""

_SAME_OUTPUT_SHARE = 0.1
"""The most that one model's embeddings or scores differ, as a share of their length."""


def new_worker_id() -> WorkerId:
    return WorkerId(secrets.token_bytes(WORKER_ID_BYTES))


def cluster_within(group: str, model_name: str) -> str:
    """Each model is a cluster. One that was found on a server is named for the model, within the user's --cluster."""
    return f"{group}::{model_name}" if group else model_name


class Capability(StrEnum):
    """What not every kind of worker can do."""

    LOGPROBS = "logprobs"
    GRAMMAR = "grammar"
    FORWARD = "forward"
    SERVER_FIELDS = "server_fields"
    PULL = "pull"
    """It can take a prompt's KV from the peer that a job names."""


@dataclass(frozen=True)
class Adapter:
    name: str
    digest: str
    """Of its weights and settings. This, and not the name, enters the block hashes."""


@dataclass(frozen=True)
class ModelSource:
    """What a worker's process calls its model, and where it has read the tokenizer and configs."""

    names: tuple[str, ...] = ()
    model: str = ""
    """A folder or a hub name. Empty if it has no files."""
    tokenizer: str | None = None
    revision: str | None = None


@dataclass(frozen=True)
class ModelMarks:
    """What tells the model of an outside server, whose weights we cannot read, from others."""

    label: str = ""
    """For people: its served names, and the folder or hub name that it was loaded from."""
    logprobs: tuple[float, ...] = ()
    """Of the tokens of a fixed prompt. Like `token_ids`, they tell nothing if the server gave none."""
    token_ids: tuple[int, ...] = ()
    """Of a fixed text. A model with a small vocabulary may refuse the fixed prompt."""
    outputs: tuple[float, ...] = ()
    """What a model that does not generate gives for fixed texts: part of an embedding, or scores."""

    @property
    def are_telling(self) -> bool:
        return bool(self.logprobs or self.outputs)

    def differs_from(self, other: Self) -> bool:
        if self.token_ids and other.token_ids and self.token_ids != other.token_ids:
            return True
        if self.are_telling and other.are_telling and len(self.outputs) != len(other.outputs):
            return True
        if self.outputs and other.outputs:
            return math.dist(self.outputs, other.outputs) > _SAME_OUTPUT_SHARE * math.hypot(*self.outputs)
        gaps = [abs(ours - theirs) for ours, theirs in zip(self.logprobs, other.logprobs, strict=False)]
        return bool(gaps) and fmean(gaps) > _SAME_MODEL_NATS

    def find_conflict(self, others: Mapping[str, Self]) -> str | None:
        """Why it cannot be pooled with these, which are keyed by who runs them."""
        for who, other in others.items():
            if self.differs_from(other):
                return f"it runs {self.label}, and {who} runs {other.label}, which scores or tokenizes differently"
        return None


@dataclass(frozen=True)
class RenderingMarks:
    """What an outside server has shown of how it makes token ids."""

    digest: str = ""
    """Of those that it gives some fixed chats and a fixed text."""
    shares_tokenizer: bool = True
    """False if it cuts that text in another way than the model's tokenizer.json."""


class ChainKind(msgspec.Struct, frozen=True, cache_hash=True):
    """All that workers may differ in when they hash one prompt."""

    layout: Layout
    adapter_digest: str = ""


_shared_kind = lru_cache(maxsize=1024)(ChainKind)
"""Equal kinds are then one object, and a table finds that without comparing layouts."""


@dataclass(frozen=True)
class Member:
    name: str
    """A label for people. It need not be unique."""
    address: str
    cluster: str
    model: str
    model_digest: str
    """Tells models apart among the workers of one `engine`."""
    tokenizer_digest: str
    layout: Layout
    context_tokens: int
    cache_tokens: int
    prefix_caching: bool
    engine: str
    device: str
    adapters: tuple[Adapter, ...] = ()
    capabilities: frozenset[str] = frozenset()
    """Values of `Capability`, kept as strings so that a newer worker's record stays readable."""
    served_names: tuple[str, ...] = ()
    """What a vLLM server calls the model."""
    config_digest: str = ""
    """Tells them apart among engines, as far as that can be done. Empty if it must meet no other engine."""
    source: ModelSource = ModelSource()
    marks: ModelMarks = ModelMarks()
    follows_events: bool = True
    """False if what it holds is only guessed from what was sent to it."""
    rendering: RenderingMarks = RenderingMarks()
    notes: tuple[str, ...] = ()
    """What its server lacks, and the cure."""
    hints: tuple[str, ...] = ()
    """How its server could be given a larger cache."""
    version: tuple[int, ...] = ()
    """Its server's major and minor version. Empty if that is unknown."""
    resumes_replies: bool = False
    """Whether its server runs a chat from given token ids, and so can carry on another server's reply."""
    runs_token_ids: bool = True
    """False for a server that takes only forwarded requests."""
    only_prefills: bool = False
    """Whether it gets nothing but the first legs of split prompts."""
    takes_handoffs: bool = False
    """Whether its server can run a leg of a split prompt."""
    omits_zero_hits: bool = False
    """Whether its server counts hits, but leaves a count of 0 out of a reply on /v1/messages."""
    engine_name: str = ""
    """Of an outside server's kind, for people."""
    uses_tls: bool = False
    """This only explains a mismatch. A router's own settings decide how it calls."""
    tiers: tuple[TierSpace, ...] = ()
    """Those beside its device. Events of any other tier are ignored."""
    kv_token_bytes: int = 0
    """What the KV of one token takes, in all layers. 0 if that is not known."""
    kv_digest: str = ""
    """Workers can exchange KV only if this and their layouts are equal. Empty if it can exchange none."""
    pull_address: str = ""
    """Where peers pull from it, as HOST:PORT. Empty if they cannot."""
    offered_tiers: tuple[Tier, ...] = ()
    """Those that it serves pulls from."""
    loads_whole_prompts: bool = False
    """Whether a hit that ends in a tier or on a peer may count the prompt's last token too, as on vLLM."""

    @cached_property
    def views(self) -> Views:
        """The unions of its tiers that the index holds."""
        return views_of(self.tiers, self.offered_tiers)

    @cached_property
    def whole_view(self) -> View:
        """The view that has all its tiers."""
        return max(self.views.keys() - {View.OFFERED})

    @cached_property
    def offered_view(self) -> View | None:
        """The view that tells what a peer can pull from it."""
        offered = set(self.offered_tiers) & set().union(*self.views.values())
        return next((view for view, tiers in self.views.items() if tiers == offered), None)

    def can_pull_from(self, peer: Self) -> bool:
        if Capability.PULL not in self.capabilities or not peer.pull_address or peer.offered_view is None:
            return False
        return bool(self.kv_digest) and self.kv_digest == peer.kv_digest and self.layout == peer.layout

    @cached_property
    def max_sequence_tokens(self) -> int:
        """The longest prompt plus output that the worker can run."""
        return min(self.context_tokens, self.cache_tokens)

    @cached_property
    def kind(self) -> Self:
        """This record, less all that only tells one worker from another."""
        return replace(self, name="", address="", device="", pull_address="", notes=(), hints=(), marks=ModelMarks())

    @cached_property
    def way_of_rendering(self) -> tuple[str, tuple[int, ...], RenderingMarks]:
        """Servers for which this is equal are taken to give any request the same token ids."""
        return self.engine, self.version, self.rendering

    @cached_property
    def forwards(self) -> bool:
        return Capability.FORWARD in self.capabilities

    @cached_property
    def chain_kinds(self) -> dict[str, ChainKind]:
        """By the name of each adapter for which the worker can hold blocks."""
        digests = {"": "", **{adapter.name: adapter.digest for adapter in self.adapters}} if self.prefix_caching else {}
        return {name: _shared_kind(self.layout, digest) for name, digest in digests.items()}

    def may_run_model_of(self, other: Self) -> bool:
        """As far as their digests tell. `marks` tell more."""
        if self.engine != other.engine and self.config_digest:
            return self.config_digest == other.config_digest
        return self.model_digest == other.model_digest

    def adapter_digest(self, name: str) -> str | None:
        """Empty for the base model, whose name here is empty too, and None for an adapter that the worker lacks."""
        return next((adapter.digest for adapter in self.adapters if adapter.name == name), None) if name else ""

    def describe(self) -> str:
        where = "simulated, so its output means nothing" if self.engine == "simulated" else f"on {self.device}"
        if self.forwards:
            where = f"{self.engine_name}, in blocks of {self.layout.scheduler_block_tokens}"
        where += ", for prefill only" * self.only_prefills
        ready = f"{self.name} is ready: {where}, with {self.cache_tokens:,} tokens of KV cache"
        if not self.runs_token_ids:
            ready = f"{self.name} is ready: {self.engine_name}"
        if self.marks.outputs:
            ready = f"{self.name} is ready: {self.engine_name}, for embeddings or scores"
        return "\n".join([ready, *(f"{self.name}: {note}" for note in self.notes)])

    def to_json(self) -> bytes:
        return msgspec.json.encode(self)

    @classmethod
    def from_json(cls, record: bytes) -> Self:
        """Raises ValueError if `record` is no member record."""
        return msgspec.json.decode(record, type=cls)
