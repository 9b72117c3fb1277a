"""A server of no known kind as a `Backend`. It gets whole requests, and its cache is guessed from those."""

import secrets
from contextlib import suppress

import msgspec
from tokenizers import Tokenizer

from warmroute_host.text_stream import Detokenizer
from warmroute_index.members import Capability, ModelMarks, RenderingMarks
from warmroute_proto.errors import InvalidRequestError
from warmroute_proto.link.jobs import Submit
from warmroute_servers import questions
from warmroute_servers.backend import (
    CacheSettings,
    Completion,
    Event,
    HttpCall,
    RankFacts,
    Reading,
    ServerFacts,
    Traits,
)
from warmroute_servers.upstream import Upstream
from warmroute_servers.usage import ServerUsage

_BLOCK_TOKENS = 16
_ASSUMED_CACHE_CONTEXTS = 32
_MOST_ASSUMED_TOKENS = 2**21
_PROBED_WORDS = 160
"""Enough to fill the blocks of any usual size."""

_ESTIMATES = "it is of no known kind, so prompts are routed by what has been sent to it, and predictions are estimates"
_RISK = "so one tenant may hit another's prompts, and tell that by the time; give each tenant servers of its own"


class _Reply(msgspec.Struct):
    usage: ServerUsage


class OpenAiBackend:
    traits = Traits("an OpenAI server", "openai", frozenset({Capability.FORWARD}), runs_token_ids=False)

    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self._model = ""
        self._salt_notes: list[str] | None = None

    async def recognizes(self, owner: str | None) -> bool:
        return True

    async def discover(self, usual_context_tokens: int) -> ServerFacts:
        """Other names that it lists may be other models, so only one is used."""
        bases = (await questions.list_models(self._upstream)).bases
        card = next((card for card in bases if card.id == self._model), bases[0])
        self._model = card.id
        slot_tokens = (card.meta or {}).get("n_ctx")  # As llama.cpp tells it.
        context_tokens = card.max_model_len or (slot_tokens if isinstance(slot_tokens, int) else 0)
        context_tokens = context_tokens or usual_context_tokens
        cache_tokens = max(context_tokens, min(_ASSUMED_CACHE_CONTEXTS * context_tokens, _MOST_ASSUMED_TOKENS))
        rank = RankFacts(CacheSettings(_BLOCK_TOKENS), cache_tokens, prefix_caching=True, source=None)
        notes = [_ESTIMATES]
        if len(bases) > 1:
            notes.append(f"it lists {len(bases)} models, and only {card.id!r} is used")
        return ServerFacts((card.id,), questions.label_model((card.id,), None), (), context_tokens, {0: rank}, notes)

    async def probe(self, facts: ServerFacts, tokenizer: Tokenizer, ids: list[int]) -> tuple[list[str], ModelMarks]:
        """This one does store blocks, so it is done only until it has an answer."""
        if self._salt_notes is None:
            with suppress(*questions.PROBE_FAULTS):
                self._salt_notes = await self._try_salts(facts.names[0])
        unknown = [f"it did not answer a chat with a cache_salt, {_RISK}"]
        return unknown if self._salt_notes is None else self._salt_notes, ModelMarks(facts.model_label)

    async def mark_rendering(self, model: str, tokenizer: Tokenizer) -> RenderingMarks:
        return RenderingMarks(self.traits.engine)

    async def find_bar_to_resuming(self, facts: ServerFacts) -> str | None:
        return None

    async def check_health(self) -> None:
        await questions.check_health(self._upstream, "/health")

    async def read_ranks(self) -> dict[int, Reading]:
        return {}

    async def try_engine(self, model: str, rank: int | None) -> None:
        """A server with a few slots makes a trial wait for a whole reply, and would then be taken for hung."""
        await self.check_health()

    def decode_events(self, payload: bytes) -> list[Event]:
        return []

    def name_adapter(self, model: str, adapter: str) -> str:
        return adapter

    def completion(
        self, submit: Submit, model: str, rank: int | None, context_tokens: int, detokenizer: Detokenizer
    ) -> Completion:
        raise InvalidRequestError("this server takes only whole requests over HTTP")

    def forward(self, submit: Submit, model: str, rank: int | None) -> HttpCall:
        return questions.forward_as(submit, model, rank)

    async def _try_salts(self, model: str) -> list[str]:
        """A new prompt is sent twice under one salt, and then under another."""
        text = secrets.token_hex(4) + " ferry" * _PROBED_WORDS
        first, second = secrets.token_hex(8), secrets.token_hex(8)
        counts = []
        for salt in (first, first, second):
            fields = {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": 1}
            reply = await self._upstream.ask("/v1/chat/completions", fields | {"cache_salt": salt})
            counts.append(msgspec.json.decode(reply, type=_Reply).usage.cached_tokens)
        _, own_hit, other_hit = counts
        if other_hit:
            return [f"it ignores cache_salt, {_RISK}"]
        return [] if own_hit else [f"it shows no cache hits, and may ignore cache_salt, {_RISK}"]
