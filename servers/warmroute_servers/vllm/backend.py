"""vLLM as a `Backend`: what a server says about itself, what it lacks, and how it is called."""

import re
from contextlib import suppress
from typing import Any

import msgspec
from tokenizers import Tokenizer

from warmroute_host.text_stream import Detokenizer
from warmroute_index.members import Capability, ModelMarks, RenderingMarks
from warmroute_proto.errors import UpstreamError
from warmroute_proto.link.jobs import Submit
from warmroute_servers import questions
from warmroute_servers.backend import CacheSettings, EventSource, HttpCall, RankFacts, Reading, ServerFacts, Traits
from warmroute_servers.completions import TokenCompletion
from warmroute_servers.event_sources import NO_EVENTS, find_source
from warmroute_servers.id_lists import IdLists
from warmroute_servers.questions import ask_optional
from warmroute_servers.upstream import Upstream
from warmroute_servers.vllm.completion_bodies import VllmBodies
from warmroute_servers.vllm.events import decode_batch
from warmroute_servers.vllm.handoffs import as_prefill_leg, find_bar_to_splitting, read_handoff
from warmroute_servers.vllm.metrics import RankMetrics, parse_metrics
from warmroute_servers.vllm.pooling import sample_outputs
from warmroute_servers.vllm.rendering import VLLM_ID_ROUTES
from warmroute_servers.vllm.tiers import TIER_HINTS, find_pulls, hint_at_pulls, transfer_for, with_transfer
from warmroute_servers.vllm.versions import version_notes

_OLDEST_VERSION = (0, 24)
_RESUMING_VERSION = (0, 32)
_LAST_UNRANKED_VERSION = (0, 32)
"""Up to this one, /v1/responses passes over the header that names a rank."""
_USUAL_BLOCK_TOKENS = 16
_ASSUMED_CACHE_CONTEXTS = 8
_EVENTS_FLAG = (
    """--kv-events-config '{"enable_kv_cache_events": true, "endpoint": "tcp://*:5557", """
    """"replay_endpoint": "tcp://*:5657"}'"""
)


class _Publisher(msgspec.Struct):
    enable_kv_cache_events: bool = True
    publisher: str | None = "zmq"
    endpoint: str | None = None
    replay_endpoint: str | None = None


class VllmBackend:
    traits = Traits(
        "vLLM",
        "vllm",
        frozenset({Capability.FORWARD, Capability.SERVER_FIELDS, Capability.LOGPROBS, Capability.GRAMMAR}),
        VLLM_ID_ROUTES,
        resumes_chats=True,
        loads_whole_prompts=True,
        read_handoff=read_handoff,
    )
    decode_events = staticmethod(decode_batch)

    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self._id_lists = IdLists()

    async def recognizes(self, owner: str | None) -> bool:
        """A proxy in front may list the models in its own way."""
        if owner == "vllm" or await self._read_metrics():
            return True
        return await ask_optional(self._upstream, "/kv_event_sources", dict[int, _Publisher]) is not None

    async def discover(self, usual_context_tokens: int) -> ServerFacts:
        bases, adapters = await questions.list_models(self._upstream)
        context_tokens = bases[0].max_model_len or usual_context_tokens
        metrics = await self._read_metrics()
        version = str((await ask_optional(self._upstream, "/version", dict[str, Any]) or {}).get("version", ""))
        publishers = await ask_optional(self._upstream, "/kv_event_sources", dict[int, _Publisher])
        release = tuple(map(int, re.findall(r"\d+", version)[:2]))
        is_too_old = (0, 0) < release < _OLDEST_VERSION

        server = self._upstream.server
        ranks = {}
        numbers = sorted(publishers or metrics or [0])
        for place, rank in enumerate(numbers):
            source = None if is_too_old else self._find_source((publishers or {}).get(rank), place)
            shown = metrics.get(rank) or next(iter(metrics.values()), RankMetrics())
            cache_tokens = shown.cache_tokens(len(numbers)) or _ASSUMED_CACHE_CONTEXTS * context_tokens
            block_tokens = shown.block_tokens or _USUAL_BLOCK_TOKENS
            settings = CacheSettings(block_tokens, shown.hash_unit_tokens, server.draft_mode, shown.tiers)
            # vLLM does not start unless one whole context fits, whatever its count of tokens says on a hybrid.
            cache_tokens = max(cache_tokens, context_tokens)
            pulls = find_pulls(server, shown, version, rank)
            ranks[rank] = RankFacts(settings, cache_tokens, shown.prefix_caching, source, pulls, shown.kv_token_bytes)

        first = ranks[numbers[0]]
        notes = version_notes(release)
        if not first.prefix_caching:
            notes.append("prefix caching is off; start vLLM with --enable-prefix-caching")
        elif is_too_old:
            notes.append(f"vLLM {version} is older than 0.24, {NO_EVENTS}")
        elif first.source is None and publishers is None:
            notes.append(
                f"it does not say where its KV events are, {NO_EVENTS}; start vLLM with {_EVENTS_FLAG}, "
                "and give those endpoints as --vllm-events and --vllm-replay"
            )
        elif first.source is None:
            notes.append(f"it sends no KV events, {NO_EVENTS}; start vLLM with {_EVENTS_FLAG}")
        elif first.source.replay is None:
            notes.append(
                'missed events cannot be replayed; add "replay_endpoint": "tcp://*:5657" to vLLM\'s --kv-events-config'
                + (", and give it as --vllm-replay" if publishers is None else "")
            )
        if not any(shown.block_tokens for shown in metrics.values()):
            notes.append(
                "/metrics does not give the cache's size, so it is guessed; start vLLM without --disable-log-stats"
            )
        unranked_paths = ("/v1/responses",) if len(ranks) > 1 and (0, 0) < release <= _LAST_UNRANKED_VERSION else ()
        if unranked_paths:
            notes.append(
                "it chooses the rank for /v1/responses itself, so those requests lose their affinity; "
                "upgrade vLLM, or start each rank as a server of its own"
            )
        has_nixl = any(shown.has_nixl for shown in metrics.values())
        if bar_to_splitting := find_bar_to_splitting(server.role, release, has_nixl=has_nixl):
            notes.append(bar_to_splitting)
        names = tuple(card.id for card in bases)
        label = questions.label_model(names, bases[0].root)
        facts = ServerFacts(names, label, adapters, context_tokens, ranks, notes, release, unranked_paths)
        return facts._replace(
            is_asleep=any(shown.reading.is_asleep for shown in metrics.values()),
            takes_handoffs=bar_to_splitting is None,
            tier_hints={} if has_nixl else TIER_HINTS,
            pull_hint=hint_at_pulls(server, next(iter(metrics.values()), RankMetrics())),
            root=bases[0].root or "",
        )

    async def probe(self, facts: ServerFacts, tokenizer: Tokenizer, ids: list[int]) -> tuple[list[str], ModelMarks]:
        model = facts.names[0]
        notes, their_ids, ids = await questions.check_tokenizer(self._upstream, model, tokenizer, ids)
        with suppress(*questions.PROBE_FAULTS):
            fields = {"model": model, "prompt": ids[:1], "max_tokens": 1}
            try:
                reply = msgspec.json.decode(await self._upstream.ask("/v1/completions", fields))
            except UpstreamError:
                if outputs := await sample_outputs(self._upstream, model):
                    return [], ModelMarks(facts.model_label, (), their_ids, outputs)
                raise
            if not reply["usage"].get("prompt_tokens_details"):
                notes.append("it does not report cached_tokens; start vLLM with --enable-prompt-tokens-details")
        logprobs = await questions.score_prompt(self._upstream, model, ids, listed=0)
        return notes, ModelMarks(facts.model_label, logprobs, their_ids)

    async def mark_rendering(self, model: str, tokenizer: Tokenizer) -> RenderingMarks:
        return await questions.mark_rendering(self._upstream, model, tokenizer)

    async def find_bar_to_resuming(self, facts: ServerFacts) -> str | None:
        """A server that ignores the given ids runs the message. That is cut so short that no block is stored."""
        fields = {
            "model": facts.names[0],
            "messages": [{"role": "user", "content": questions.TOKENIZED_TEXT}],
            "max_tokens": 1,
        }
        fields |= {"truncate_prompt_tokens": 4, "kv_transfer_params": {"prompt_token_ids": [0, 0]}}
        with suppress(UpstreamError, ValueError, LookupError, TypeError):
            reply = msgspec.json.decode(await self._upstream.ask("/v1/chat/completions", fields))
            if reply["usage"]["prompt_tokens"] == 2:
                return None
        is_old = (0, 0) < facts.version < _RESUMING_VERSION
        cure = "upgrade to vLLM 0.32 or later" if is_old else "start vLLM with --enable-prompt-token-ids"
        return f"it cannot carry on a chat whose server is lost in mid-stream; {cure}"

    async def check_health(self) -> None:
        await questions.check_health(self._upstream, "/health")

    async def read_ranks(self) -> dict[int, Reading]:
        return {rank: shown.reading for rank, shown in (await self._read_metrics()).items()}

    async def try_engine(self, model: str, rank: int | None) -> None:
        await questions.try_engine(self._upstream, model, rank)

    def name_adapter(self, model: str, adapter: str) -> str:
        return adapter

    def completion(
        self, submit: Submit, model: str, rank: int | None, context_tokens: int, detokenizer: Detokenizer
    ) -> TokenCompletion:
        bodies = VllmBodies(submit, model, context_tokens, self._id_lists)
        return TokenCompletion(bodies, questions.rank_headers(rank), detokenizer)

    def forward(self, submit: Submit, model: str, rank: int | None) -> HttpCall:
        call = questions.forward_as(submit, model, rank)
        transfer = transfer_for(submit)
        return call._replace(body=with_transfer(call.body, transfer)) if transfer else call

    def prefill_leg(self, submit: Submit, model: str, rank: int | None, context_tokens: int) -> HttpCall:
        if submit.forward:
            target, body, headers = questions.forward_as(submit, model, rank)
        else:
            target, headers = "/v1/completions", questions.rank_headers(rank)
            body = VllmBodies(submit, model, context_tokens, self._id_lists).for_count()
        return HttpCall(target, as_prefill_leg(body, target), headers)

    async def _read_metrics(self) -> dict[int, RankMetrics]:
        try:
            return parse_metrics((await self._upstream.ask("/metrics")).decode(errors="replace"))
        except UpstreamError:
            return {}

    def _find_source(self, publisher: _Publisher | None, place: int) -> EventSource | None:
        if publisher is None or not publisher.enable_kv_cache_events or publisher.publisher == "null":
            publisher = _Publisher()
        return find_source(self._upstream.server, place, publisher.endpoint, publisher.replay_endpoint)
