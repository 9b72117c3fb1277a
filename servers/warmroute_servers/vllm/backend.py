"""vLLM as a `Backend`: what a server says about itself, what it lacks, and how it is called."""

import hashlib
import re
from contextlib import suppress
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

import msgspec
from tokenizers import Tokenizer

from warmroute_host.text_stream import Detokenizer
from warmroute_index.members import ModelMarks, RenderingMarks
from warmroute_proto.errors import UpstreamError
from warmroute_proto.link.jobs import Forward, Pull, Submit
from warmroute_proto.token_ids import pack_ids
from warmroute_servers.backend import CacheSettings, EventSource, HttpCall, RankFacts, Reading, ServerFacts
from warmroute_servers.id_lists import IdLists
from warmroute_servers.upstream import ServerLateError, ServerLostError, Upstream
from warmroute_servers.vllm.completions import VllmCompletion
from warmroute_servers.vllm.events import decode_batch
from warmroute_servers.vllm.metrics import RankMetrics, parse_metrics
from warmroute_servers.vllm.pooling import sample_outputs
from warmroute_servers.vllm.rendering import SAMPLE_CHATS, read_ids, sample_text
from warmroute_servers.vllm.tiers import TIER_HINTS, find_pulls, hint_at_pulls, order_pull
from warmroute_servers.vllm.versions import version_notes

_TOKENIZED_TEXT = "Größe: 12,345 tokens\n\n  def f(x): return x  # 서울"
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
_NO_EVENTS = "so prompts are routed by what has been sent to it"
_PROBE_FAULTS = (ServerLostError, UpstreamError, ValueError, LookupError, TypeError, AttributeError)


class _Card(msgspec.Struct):
    id: str
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Card]


class _Publisher(msgspec.Struct):
    enable_kv_cache_events: bool = True
    publisher: str | None = "zmq"
    endpoint: str | None = None
    replay_endpoint: str | None = None


class VllmBackend:
    name = "vLLM"
    decode_events = staticmethod(decode_batch)

    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self._id_lists = IdLists()

    async def discover(self, usual_context_tokens: int) -> ServerFacts:
        cards = msgspec.json.decode(await self._upstream.ask("/v1/models"), type=_Models).data
        bases = [card for card in cards if not card.parent]
        if not bases:
            raise ValueError("/v1/models lists no model")
        context_tokens = bases[0].max_model_len or usual_context_tokens
        metrics = await self._read_metrics()
        version = str((await self._ask_optional("/version", dict[str, Any]) or {}).get("version", ""))
        publishers = await self._ask_optional("/kv_event_sources", dict[int, _Publisher])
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
            notes.append(f"vLLM {version} is older than 0.24, {_NO_EVENTS}")
        elif first.source is None and publishers is None:
            notes.append(
                f"it does not say where its KV events are, {_NO_EVENTS}; start vLLM with {_EVENTS_FLAG}, "
                "and give those endpoints as --vllm-events and --vllm-replay"
            )
        elif first.source is None:
            notes.append(f"it sends no KV events, {_NO_EVENTS}; start vLLM with {_EVENTS_FLAG}")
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
        adapters = tuple(card.id for card in cards if card.parent)
        names = tuple(card.id for card in bases)
        label = f"{', '.join(map(repr, names))} (from {bases[0].root or 'an unknown place'})"
        facts = ServerFacts(names, label, adapters, context_tokens, ranks, notes, release, unranked_paths)
        return facts._replace(
            is_asleep=any(shown.reading.is_asleep for shown in metrics.values()),
            tier_hints=TIER_HINTS,
            pull_hint=hint_at_pulls(server, next(iter(metrics.values()), RankMetrics())),
            root=bases[0].root or "",
        )

    async def probe(self, facts: ServerFacts, tokenizer: Tokenizer, ids: list[int]) -> tuple[list[str], ModelMarks]:
        model = facts.names[0]
        probe_ids = tokenizer.encode(_TOKENIZED_TEXT, add_special_tokens=False).ids
        notes = []
        their_ids: tuple[int, ...] = ()
        logprobs: tuple[float, ...] = ()
        with suppress(*_PROBE_FAULTS):
            fields = {"model": model, "prompt": _TOKENIZED_TEXT, "add_special_tokens": False}
            their_ids = tuple(map(int, msgspec.json.decode(await self._upstream.ask("/tokenize", fields))["tokens"]))
            if not probe_ids:
                notes.append(
                    "the model has no tokenizer.json, so every prompt is first sent to be tokenized, "
                    "and a chat cannot move in mid-stream; if one exists, give it as --tokenizer"
                )
                probe_ids = ids = list(their_ids[: _USUAL_BLOCK_TOKENS - 1])
            elif their_ids != tuple(probe_ids):
                notes.append("its tokenizer is not ours, so text completions go wrong; give its own as --tokenizer")
        with suppress(*_PROBE_FAULTS):
            fields = {"model": model, "prompt": probe_ids[:1], "max_tokens": 1}
            try:
                reply = msgspec.json.decode(await self._upstream.ask("/v1/completions", fields))
            except UpstreamError:
                if outputs := await sample_outputs(self._upstream, model):
                    return [], ModelMarks(facts.model_label, (), their_ids, outputs)
                raise
            if not reply["usage"].get("prompt_tokens_details"):
                notes.append("it does not report cached_tokens; start vLLM with --enable-prompt-tokens-details")
        with suppress(*_PROBE_FAULTS):
            fields = {"model": model, "prompt": ids, "max_tokens": 1, "echo": True, "logprobs": 0}
            choice = msgspec.json.decode(await self._upstream.ask("/v1/completions", fields))["choices"][0]
            logprobs = tuple(map(float, choice["logprobs"]["token_logprobs"][1 : len(ids)]))
        return notes, ModelMarks(facts.model_label, logprobs, their_ids)

    async def mark_rendering(self, model: str, tokenizer: Tokenizer) -> RenderingMarks:
        text = sample_text(tokenizer)
        text_ids = await self._tokenize({"model": model, "prompt": text, "add_special_tokens": False})
        chat_ids = [await self._tokenize({"model": model, **chat}) for chat in SAMPLE_CHATS]
        own_ids = pack_ids(tokenizer.encode(text, add_special_tokens=False).ids)
        digest = hashlib.sha256(b"".join([text_ids, *chat_ids])).hexdigest()[:16]
        return RenderingMarks(digest, shares_tokenizer=text_ids in (own_ids, b""))

    async def find_bar_to_resuming(self, facts: ServerFacts) -> str | None:
        """A server that ignores the given ids runs the message. That is cut so short that no block is stored."""
        fields = {"model": facts.names[0], "messages": [{"role": "user", "content": _TOKENIZED_TEXT}], "max_tokens": 1}
        fields |= {"truncate_prompt_tokens": 4, "kv_transfer_params": {"prompt_token_ids": [0, 0]}}
        with suppress(UpstreamError, ValueError, LookupError, TypeError):
            reply = msgspec.json.decode(await self._upstream.ask("/v1/chat/completions", fields))
            if reply["usage"]["prompt_tokens"] == 2:
                return None
        is_old = (0, 0) < facts.version < _RESUMING_VERSION
        cure = "upgrade to vLLM 0.32 or later" if is_old else "start vLLM with --enable-prompt-token-ids"
        return f"it cannot carry on a chat whose server is lost in mid-stream; {cure}"

    async def check_health(self) -> None:
        try:
            await self._ask_health()
        except ServerLateError:  # One slow answer must not end the server's streams.
            await self._ask_health()

    async def read_ranks(self) -> dict[int, Reading]:
        return {rank: shown.reading for rank, shown in (await self._read_metrics()).items()}

    async def try_engine(self, model: str, rank: int | None) -> None:
        fields = {"model": model, "prompt": [0], "max_tokens": 1}
        await self._upstream.ask("/v1/completions", fields, _rank_headers(rank))

    def completion(
        self, submit: Submit, model: str, rank: int | None, context_tokens: int, detokenizer: Detokenizer
    ) -> VllmCompletion:
        return VllmCompletion(submit, model, _rank_headers(rank), context_tokens, detokenizer, self._id_lists)

    def forward(self, forward: Forward, model: str, rank: int | None, pull: Pull | None) -> HttpCall:
        body = forward.body
        if forward.model != model or pull:
            fields: dict[str, Any] = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
            fields["model"] = model
            if pull:  # A reply that is carried on has its ids in the same field.
                given = msgspec.json.decode(fields.get("kv_transfer_params", b"null")) or {}
                fields["kv_transfer_params"] = given | order_pull(pull)
            body = msgspec.json.encode(fields)
        return HttpCall(forward.target, body, dict(forward.headers) | _rank_headers(rank))

    async def _ask_health(self) -> None:
        try:
            await self._upstream.ask("/health")
        except UpstreamError as error:
            if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR:  # A proxy in front may not pass the route on.
                raise

    async def _tokenize(self, fields: dict[str, Any]) -> bytes:
        """Empty if it is refused, as a chat may be by its template."""
        try:
            return read_ids(await self._upstream.ask("/tokenize", fields))
        except (UpstreamError, ValueError):
            return b""

    async def _read_metrics(self) -> dict[int, RankMetrics]:
        try:
            return parse_metrics((await self._upstream.ask("/metrics")).decode(errors="replace"))
        except UpstreamError:
            return {}

    async def _ask_optional(self, path: str, kind: Any) -> Any:
        try:
            return msgspec.json.decode(await self._upstream.ask(path), type=kind)
        except (UpstreamError, ValueError):
            return None

    def _find_source(self, publisher: _Publisher | None, place: int) -> EventSource | None:
        server = self._upstream.server
        if publisher is None or not publisher.enable_kv_cache_events or publisher.publisher == "null":
            publisher = _Publisher()
        events = _for_rank(server.events, place) or publisher.endpoint
        replay = _for_rank(server.replay, place) or publisher.replay_endpoint
        if not events:
            return None
        host = urlsplit(server.url).hostname or ""
        # Unless its endpoint has one of these marks, vLLM may be connecting, and waiting for us to listen.
        server_binds = any(mark in f"{events} {publisher.endpoint}" for mark in ("*", "::", "ipc://"))
        return EventSource(_on_host(events, host), replay and _on_host(replay, host), may_listen=not server_binds)


def _rank_headers(rank: int | None) -> dict[str, str]:
    return {} if rank is None else {"X-data-parallel-rank": str(rank)}


def _for_rank(endpoint: str | None, place: int) -> str | None:
    if not endpoint or not endpoint.startswith("tcp://"):
        return endpoint
    address, _, port = endpoint.rpartition(":")
    return f"{address}:{int(port) + place}"


def _on_host(endpoint: str, host: str) -> str:
    address, _, port = endpoint.rpartition(":")
    if address not in ("tcp://*", "tcp://0.0.0.0", "tcp://[::]"):
        return endpoint
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
