"""SGLang as a `Backend`: what a server says about itself, what it lacks, and how it is called."""

import math

import msgspec
from tokenizers import Tokenizer

from warmroute_host.text_stream import Detokenizer
from warmroute_index.members import Capability, ModelMarks, RenderingMarks
from warmroute_index.tiers import Tier
from warmroute_proto.link.jobs import Submit
from warmroute_servers import questions
from warmroute_servers.backend import (
    CacheSettings,
    EventSource,
    HttpCall,
    IdRoute,
    RankFacts,
    Reading,
    ServerFacts,
    Totals,
    Traits,
)
from warmroute_servers.completions import TokenCompletion
from warmroute_servers.event_sources import NO_EVENTS, find_source
from warmroute_servers.id_lists import IdLists
from warmroute_servers.sglang.completion_bodies import SglangBodies
from warmroute_servers.sglang.events import EventReader
from warmroute_servers.token_routes import as_it_is, read_ids
from warmroute_servers.upstream import Upstream

_LEAST_BLOCK_TOKENS = 16
_ASSUMED_CACHE_CONTEXTS = 8
_EVENTS_FLAG = (
    """--kv-events-config '{"publisher": "zmq", "endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5657"}'"""
)
_TIER_HINTS = {Tier.HOST: "to keep evicted blocks in host memory, start SGLang with --enable-hierarchical-cache"}
_TOKENIZE = (IdRoute("/tokenize", as_it_is, read_ids, "let that route through to SGLang"),)
_REFUSED = {
    "extra_key": "it splits the cache in a way that events do not show; use cache_salt",
    "lora_path": "an adapter is chosen by its name in `model`",
    "input_ids": "it replaces the prompt",
    "session_params": "a session is stored on one server only",
    "rid": "it can name another caller's request",
    "request_id": "it can name another caller's request, or replace its stored response",
    "bootstrap_host": "it can name a host for the server to dial",
    "custom_params": "it can name a peer for the server to fetch KV from",
    "custom_logit_processor": "the server would run it as code",
}


class _Publisher(msgspec.Struct):
    endpoint_host: str
    endpoint_port_base: int
    block_size: int
    replay_endpoint_port_base: int | None = None


class _Memory(msgspec.Struct):
    token_capacity_swa: int | None = None


class _State(msgspec.Struct):
    memory_usage: _Memory = msgspec.field(default_factory=_Memory)


class _Info(msgspec.Struct):
    """Of /server_info."""

    model_path: str = ""
    page_size: int | None = None
    dp_size: int = 1
    attn_dp_size: int | None = None
    max_total_num_tokens: int | None = None
    max_req_len: int | None = None
    disable_radix_cache: bool = False
    enable_cache_report: bool = False
    enable_hierarchical_cache: bool = False
    enable_flexkv: bool = False
    radix_cache_backend: str | None = None
    uses_mamba_radix_cache: bool | None = None
    kv_events: _Publisher | None = None
    internal_states: list[_State] = []

    @property
    def is_hybrid(self) -> bool:
        has_windows = any(state.memory_usage.token_capacity_swa for state in self.internal_states)
        return has_windows or bool(self.uses_mamba_radix_cache)


class _Load(msgspec.Struct):
    dp_rank: int = 0
    num_running_reqs: int = 0
    num_waiting_reqs: int = 0
    token_usage: float = 0.0
    total_prefill_steps: int = 0
    total_prefill_uncached_tokens: int = 0
    total_prefill_busy_us: int = 0


class _Loads(msgspec.Struct):
    loads: list[_Load]


class SglangBackend:
    traits = Traits(
        "SGLang",
        "sglang",
        frozenset({Capability.FORWARD, Capability.SERVER_FIELDS}),
        {"/v1/chat/completions": _TOKENIZE, "/v1/completions": _TOKENIZE},
        _REFUSED,
    )

    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self._id_lists = IdLists()
        self.decode_events = EventReader().decode_batch

    async def recognizes(self, owner: str | None) -> bool:
        return owner == "sglang"

    async def discover(self, usual_context_tokens: int) -> ServerFacts:
        bases, adapters = await questions.list_models(self._upstream)
        told = await questions.ask_optional(self._upstream, "/server_info", _Info)
        info = told or _Info()
        context_tokens = info.max_req_len or bases[0].max_model_len or usual_context_tokens
        page_tokens = max(1, info.kv_events.block_size if info.kv_events else info.page_size or 1)
        settings = CacheSettings(
            math.ceil(_LEAST_BLOCK_TOKENS / page_tokens) * page_tokens,
            tiers=frozenset([Tier.HOST] * info.enable_hierarchical_cache),
            page_tokens=page_tokens,
            looks_ahead_by_pairs=True,
        )
        cache_tokens = info.max_total_num_tokens or _ASSUMED_CACHE_CONTEXTS * context_tokens
        ranks = {
            rank: RankFacts(settings, cache_tokens, not info.disable_radix_cache, self._find_source(info, rank))
            for rank in range(max(1, info.dp_size * (info.attn_dp_size or 1)))
        }
        names = tuple(card.id for card in bases)
        notes = _notes_on(info, ranks[0]) if told else [f"it has no readable /server_info, {NO_EVENTS}"]
        return ServerFacts(
            names,
            questions.label_model(names, info.model_path),
            adapters,
            context_tokens,
            ranks,
            notes,
            omits_zero_hits=info.enable_cache_report,
            root=info.model_path,
            tier_hints=_TIER_HINTS,
        )

    async def probe(self, facts: ServerFacts, tokenizer: Tokenizer, ids: list[int]) -> tuple[list[str], ModelMarks]:
        model = facts.names[0]
        notes, their_ids, ids = await questions.check_tokenizer(self._upstream, model, tokenizer, ids)
        logprobs = await questions.score_prompt(self._upstream, model, ids, listed=1)  # With none, it scores no prompt.
        return notes, ModelMarks(facts.model_label, logprobs, their_ids)

    async def mark_rendering(self, model: str, tokenizer: Tokenizer) -> RenderingMarks:
        return await questions.mark_rendering(self._upstream, model, tokenizer)

    async def find_bar_to_resuming(self, facts: ServerFacts) -> str | None:
        return None

    async def check_health(self) -> None:
        await questions.check_health(self._upstream, "/ready")  # Its /health generates a token.

    async def read_ranks(self) -> dict[int, Reading]:
        shown = await questions.ask_optional(self._upstream, "/v1/loads?include=core", _Loads)
        return {load.dp_rank: _reading_of(load) for load in shown.loads} if shown else {}

    async def try_engine(self, model: str, rank: int | None) -> None:
        await questions.try_engine(self._upstream, model, rank)

    def name_adapter(self, model: str, adapter: str) -> str:
        return f"{model}:{adapter}"

    def completion(
        self, submit: Submit, model: str, rank: int | None, context_tokens: int, detokenizer: Detokenizer
    ) -> TokenCompletion:
        bodies = SglangBodies(submit, model, context_tokens, self._id_lists)
        return TokenCompletion(bodies, questions.rank_headers(rank), detokenizer)

    def forward(self, submit: Submit, model: str, rank: int | None) -> HttpCall:
        return questions.forward_as(submit, model, rank)

    def _find_source(self, info: _Info, rank: int) -> EventSource | None:
        told = info.kv_events
        events = replay = None
        if told:
            events = f"tcp://{told.endpoint_host}:{told.endpoint_port_base + rank}"
        if told and told.replay_endpoint_port_base:
            replay = f"tcp://{told.endpoint_host}:{told.replay_endpoint_port_base + rank}"
        return find_source(self._upstream.server, rank, events, replay)


def _notes_on(info: _Info, first: RankFacts) -> list[str]:
    notes = []
    if not first.prefix_caching:
        notes.append("prefix caching is off; start SGLang without --disable-radix-cache")
    elif first.source is None:
        notes.append(f"it sends no KV events, {NO_EVENTS}; start SGLang with {_EVENTS_FLAG}")
    elif first.source.replay is None:
        notes.append('missed events cannot be replayed; add "replay_endpoint": "tcp://*:5657" to --kv-events-config')
    if not info.enable_cache_report:
        notes.append("it does not report cached_tokens; start SGLang with --enable-cache-report")
    if info.enable_flexkv or info.radix_cache_backend == "flexkv":
        notes.append("FlexKV ignores cache_salt, so one tenant may hit another's prompts; start SGLang without it")
    if info.is_hybrid:
        notes.append("its events do not show windows or recurrent states, so predictions are only an upper bound")
    return notes


def _reading_of(load: _Load) -> Reading:
    """It times steps of prefill, and not prompts."""
    tokens = load.total_prefill_uncached_tokens
    totals = Totals(load.total_prefill_steps, tokens, tokens, load.total_prefill_busy_us / 1e6)
    return Reading(totals, load.token_usage, running=load.num_running_reqs, waiting=load.num_waiting_reqs)
