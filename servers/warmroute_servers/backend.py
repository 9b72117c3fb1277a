"""What the rest of warmroute knows of an outside server, whatever its kind: its facts, its events, and `Backend`."""

from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Annotated, Any, NamedTuple, Protocol, runtime_checkable

import msgspec
from tokenizers import Tokenizer

from warmroute_host.settings import Role
from warmroute_host.text_stream import Detokenizer
from warmroute_index.layout import DraftMode
from warmroute_index.members import ModelMarks, RenderingMarks
from warmroute_index.tiers import Tier
from warmroute_proto.link.jobs import Submit, Update


@dataclass(frozen=True)
class Server:
    """An outside server, as the user names it."""

    url: str
    """Without /v1."""
    events: str | None = None
    """The endpoint of the first rank. None takes what the server says."""
    replay: str | None = None
    api_key: str = field(default="", repr=False)
    draft_mode: DraftMode = DraftMode.NONE
    authorities: bytes = field(default=b"", repr=False)
    """The certificates to trust for an https:// URL, in DER. Empty for the system's."""
    role: Role = Role.BOTH
    p2p_port: int | None = None
    """Where peers pull its KV from. The server does not say."""


class ServerSource(Protocol):
    def watch(self) -> AsyncIterator[tuple[Server, ...]]:
        """The whole list of servers, at once and then after each change. No URL is in it twice."""


class FixedServers(NamedTuple):
    servers: tuple[Server, ...]

    async def watch(self) -> AsyncIterator[tuple[Server, ...]]:
        yield self.servers


class EventSource(NamedTuple):
    """The ZeroMQ endpoints of one rank's events."""

    events: str
    replay: str | None = None
    may_listen: bool = False
    """Whether the publisher may be waiting for us to listen at `events`."""


class CacheSettings(NamedTuple):
    block_tokens: int
    hash_unit_tokens: int | None = None
    """The step in which hits can end inside a block, if they can."""
    draft_mode: DraftMode = DraftMode.NONE
    """What the user says. Events show a lookahead, but never the drop."""
    tiers: frozenset[Tier] = frozenset()
    """Those beside the main cache that it is known to have. Events may show more."""
    page_tokens: int = 0
    """If its events are of the pages of a tree, their size. It divides the block's."""
    looks_ahead_by_pairs: bool = False
    """See `Layout.has_pairs`."""


class Pulls(NamedTuple):
    """Of a rank that can take KV from its peers."""

    kv_digest: str
    address: str = ""
    """Where peers pull from its host memory. Empty if that is not known."""


class RankFacts(NamedTuple):
    """How one data-parallel rank is set up. When this changes, all that was learned about its cache is void."""

    settings: CacheSettings
    cache_tokens: int
    prefix_caching: bool
    source: EventSource | None
    pulls: Pulls | None = None
    kv_token_bytes: int = 0


class ServerFacts(NamedTuple):
    """What a server says of itself. `notes` name what it lacks, and the cure."""

    names: tuple[str, ...]
    model_label: str
    adapters: tuple[str, ...]
    context_tokens: int
    ranks: dict[int, RankFacts]
    notes: list[str]
    version: tuple[int, ...] = ()
    unranked_paths: tuple[str, ...] = ()
    """The routes on which it chooses a rank itself, whichever it is asked for."""
    resumes_replies: bool = False
    """Only a probe shows this. See `Backend.find_bar_to_resuming`."""
    is_asleep: bool = False
    tier_hints: Mapping[Tier, str] = MappingProxyType({})
    """How to turn each tier on."""
    pull_hint: str = ""
    takes_handoffs: bool = False
    """See `Member`."""
    omits_zero_hits: bool = False
    """See `Member`."""
    root: str = ""
    """The hub name or folder that it has loaded its model from, if it says."""


class Totals(NamedTuple):
    """What a rank has done since it started. The first four are of requests that have ended."""

    prompts: float = 0.0
    prompt_tokens: float = 0.0
    computed_tokens: float = 0.0
    prefill_seconds: float = 0.0
    token_gaps: float = 0.0
    """How often a sequence has gone from one output to the next."""
    token_gap_seconds: float = 0.0
    host_tokens: float = 0.0
    """Loaded from host memory. The next two pass through it, but do not count here."""
    disk_tokens: float = 0.0
    peer_tokens: float = 0.0
    load_seconds: float = 0.0
    """From host memory to the main cache, for all three."""
    disk_seconds: float = 0.0
    """From the disk to host memory."""

    def since(self, earlier: "Totals") -> "Totals | None":
        """None if the counting has started again."""
        gained = Totals(*(now - then for now, then in zip(self, earlier, strict=True)))
        return gained if min(gained) >= 0 else None


class Reading(NamedTuple):
    """One rank's metrics."""

    totals: Totals = Totals()
    pinned_share: float = 0.0
    preemptions: int = 0
    running: int = 0
    waiting: int | None = None
    """Requests in its queue. None if it does not say."""
    is_asleep: bool = False
    deferred: int = 0
    """Those in its queue that wait for something else than room, such as a pull."""


BlockName = int | bytes
"""A server's hash of a block. Its algorithm, seed and inputs vary by deployment, so it only serves as a name."""
_GroupIndex = Annotated[int, msgspec.Meta(ge=0, lt=256)]
_TIERS = {"CPU": Tier.HOST, "STORAGE": Tier.DISK}
"""Mooncake's "cpu" is not among them. Its pool evicts without a word, and serves all servers alike."""


class _Event(msgspec.Struct, gc=False, kw_only=True):
    """A change to a cache. Tags and fields are named as vLLM sends them, so that decoding copies nothing."""

    medium: str | None = None
    locality: str | None = None
    ownership: str | None = None

    @property
    def is_in_main_cache(self) -> bool:
        return self.medium in ("GPU", None) and self.locality != "REMOTE" and self.ownership is None

    @property
    def tier(self) -> Tier | None:
        """Of an event beside the main cache. None if its copies cannot be followed."""
        tier = _TIERS.get(self.medium or "")
        is_anothers = self.ownership is not None or (self.locality == "REMOTE" and tier is Tier.HOST)
        return None if is_anothers else tier


class Stored(_Event, tag="BlockStored"):
    block_hashes: list[BlockName]
    parent_block_hash: BlockName | None
    token_ids: list[int]
    block_size: int
    lora_name: str | None = None
    extra_keys: list[list[Any] | None] | None = None
    group_idx: _GroupIndex | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: int | None = None
    lookahead_token_ids: list[list[int]] | None = None

    @property
    def is_sparse(self) -> bool:
        return len(self.block_hashes) * self.block_size < len(self.token_ids)

    @property
    def has_names_of_its_own(self) -> bool:
        """Of a tier's store, such as LMCache's. vLLM's own have either no tokens, or their group's kind."""
        return bool(self.token_ids) and self.kv_cache_spec_kind is None


class Removed(_Event, tag="BlockRemoved"):
    block_hashes: list[BlockName]
    group_idx: _GroupIndex | None = None


class Cleared(_Event, tag="AllBlocksCleared"):
    pass


@dataclass(frozen=True)
class Malformed:
    problem: str
    may_remove: bool
    """False only if it is known to be a store, whose loss makes no claim untrue."""


Event = Stored | Removed | Cleared | Malformed


class HttpCall(NamedTuple):
    target: str
    body: bytes
    headers: Mapping[str, str]


COMPLETION_WITH_SUFFIX = "/v1/completions with a suffix"
"""Stands for a path where `IdRoute`s are listed, since other routes give the ids of such a request."""


class IdQuestion(NamedTuple):
    body: bytes
    is_sure: bool
    """Whether the answer will be what the request runs. If not, it is likely to be."""


class IdRoute(NamedTuple):
    """One that gives a request's token ids without running it. Its functions raise ValueError."""

    target: str
    write: Callable[[bytes, tuple[int, ...], str], IdQuestion]
    """Takes the request's body, the server's version, and the `model_type` of the model's config."""
    read: Callable[[bytes], bytes]
    """Gives a reply's ids, packed."""
    cure: str
    """For a server on which the route is closed."""


class Completion(Protocol):
    """A job as numbered calls to a server. Its methods raise ServingError."""

    is_streamed: bool

    def first_calls(self) -> dict[int, HttpCall]:
        """They run at the same time."""

    def calls_after(self, call_number: int) -> dict[int, HttpCall]:
        """Those that start once this one has finished."""

    def read(self, call_number: int, data: bytes) -> Update | None:
        """Take the data of one event of a call's stream, or else its whole reply."""

    def is_finished(self, call_number: int) -> bool: ...

    @property
    def needs_no_more(self) -> bool:
        """Whether the job is whole, though its calls may still run."""

    def last_update(self) -> Update: ...


class Traits(NamedTuple):
    """What all servers of one kind have in common."""

    name: str
    """For messages."""
    engine: str
    """As a member has it."""
    capabilities: frozenset[str]
    id_routes: Mapping[str, tuple[IdRoute, ...]] = MappingProxyType({})
    """For each path that is forwarded, the routes that give a request's token ids. The best comes first."""
    refused_fields: Mapping[str, str] = MappingProxyType({})
    """Those that it would act on, and why no caller may send them."""
    runs_token_ids: bool = True
    """If not, it gets only forwarded requests."""
    resumes_chats: bool = False
    """Whether its chat streams can carry token ids, and a server may be able to go on from those."""
    loads_whole_prompts: bool = False
    """See `Member`."""
    read_handoff: Callable[[bytes], bytes] | None = None
    """For a kind that is a `SplitBackend`. From a prefill leg's reply, it gives `Submit.handoff`, or nothing."""


class Backend(Protocol):
    """All that knows one kind of server, bound to one such server.

    The coroutines raise ServerLostError, UpstreamError, and ValueError if the answers are not of that kind.
    A `rank` counts from 0 among the server's ranks, and is None where there is only one.
    """

    @property
    def traits(self) -> Traits: ...

    async def recognizes(self, owner: str | None) -> bool:
        """Whether the server is of this kind. `owner` is the `owned_by` of the first model that it lists."""

    async def discover(self, usual_context_tokens: int) -> ServerFacts: ...

    async def probe(self, facts: ServerFacts, tokenizer: Tokenizer, ids: list[int]) -> tuple[list[str], ModelMarks]:
        """What only requests show: notes, and marks that score `ids`. It stores no block, and does not raise."""

    async def mark_rendering(self, model: str, tokenizer: Tokenizer) -> RenderingMarks: ...

    async def find_bar_to_resuming(self, facts: ServerFacts) -> str | None:
        """A note on why it cannot carry on a chat that another server began, if its kind could."""

    async def check_health(self) -> None: ...

    async def read_ranks(self) -> dict[int, Reading]:
        """By the server's own numbers for its ranks."""

    async def try_engine(self, model: str, rank: int | None) -> None:
        """Have it generate one token. That stores no block."""

    def decode_events(self, payload: bytes) -> list[Event]:
        """Read one batch. What cannot be read comes back as `Malformed`."""

    def name_adapter(self, model: str, adapter: str) -> str:
        """What a request gives as its `model` to run an adapter."""

    def completion(
        self, submit: Submit, model: str, rank: int | None, context_tokens: int, detokenizer: Detokenizer
    ) -> Completion: ...

    def forward(self, submit: Submit, model: str, rank: int | None) -> HttpCall:
        """For a job that has a `forward`."""


@runtime_checkable
class SplitBackend(Protocol):
    """A `Backend` whose servers can compute a prompt for one another."""

    def prefill_leg(self, submit: Submit, model: str, rank: int | None, context_tokens: int) -> HttpCall: ...
