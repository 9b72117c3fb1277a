"""What is asked alike of several kinds of server. Unless they say otherwise, these raise as a `Backend` does."""

import hashlib
from contextlib import suppress
from http import HTTPStatus
from typing import Any, NamedTuple

import msgspec
from tokenizers import Tokenizer

from warmroute_index.members import ModelMarks, RenderingMarks
from warmroute_proto.errors import UpstreamError
from warmroute_proto.link.jobs import Submit
from warmroute_proto.token_ids import pack_ids
from warmroute_servers.backend import HttpCall
from warmroute_servers.token_routes import SAMPLE_CHATS, read_ids, sample_text
from warmroute_servers.upstream import ServerLateError, ServerLostError, Upstream

PROBE_FAULTS = (ServerLostError, UpstreamError, ValueError, LookupError, TypeError, AttributeError)
TOKENIZED_TEXT = "Größe: 12,345 tokens\n\n  def f(x): return x  # 서울"
_SHORT_TOKENS = 15
"""Too few to fill a block."""


class Card(msgspec.Struct):
    id: str
    owned_by: str | None = None
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None
    meta: dict[str, Any] | None = None


class _Cards(msgspec.Struct):
    data: list[Card]


class Listing(NamedTuple):
    bases: list[Card]
    """There is at least one."""
    adapters: tuple[str, ...]


class TokenizerCheck(NamedTuple):
    notes: list[str]
    their_ids: tuple[int, ...]
    """Of a fixed text. Empty if the server does not tell."""
    ids: list[int]
    """A short prompt that the server can run. Empty if none is known."""


async def list_models(upstream: Upstream) -> Listing:
    cards = msgspec.json.decode(await upstream.ask("/v1/models"), type=_Cards).data
    bases = [card for card in cards if not card.parent]
    if not bases:
        raise ValueError("/v1/models lists no model")
    return Listing(bases, tuple(card.id for card in cards if card.parent))


def label_model(names: tuple[str, ...], root: str | None) -> str:
    return f"{', '.join(map(repr, names))} (from {root or 'an unknown place'})"


async def ask_optional(upstream: Upstream, path: str, kind: Any) -> Any:
    """None if the server lacks the route, or answers in another form."""
    try:
        return msgspec.json.decode(await upstream.ask(path), type=kind)
    except (UpstreamError, ValueError):
        return None


async def check_health(upstream: Upstream, path: str) -> None:
    """A proxy in front may not pass the route on, and one slow answer must not end the server's streams."""
    try:
        try:
            await upstream.ask(path)
        except ServerLateError:
            await upstream.ask(path)
    except UpstreamError as error:
        if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR and error.status != HTTPStatus.NOT_IMPLEMENTED:
            raise


def has_other_tokenizer(marks: ModelMarks, tokenizer: Tokenizer) -> bool:
    """Of a server whose probe gave these marks."""
    own_ids = tuple(tokenizer.encode(TOKENIZED_TEXT, add_special_tokens=False).ids)
    return bool(own_ids and marks.token_ids) and own_ids != marks.token_ids


async def check_tokenizer(upstream: Upstream, model: str, tokenizer: Tokenizer, ids: list[int]) -> TokenizerCheck:
    """`ids` are a short prompt by our tokenizer. This does not raise."""
    own_ids = tokenizer.encode(TOKENIZED_TEXT, add_special_tokens=False).ids
    try:
        fields = {"model": model, "prompt": TOKENIZED_TEXT, "add_special_tokens": False}
        their_ids = tuple(map(int, msgspec.json.decode(await upstream.ask("/tokenize", fields))["tokens"]))
    except PROBE_FAULTS:
        return TokenizerCheck([], (), ids)
    if not own_ids:
        note = (
            "the model has no tokenizer.json, so every prompt is first sent to be tokenized, "
            "and a chat cannot move in mid-stream; if one exists, give it as --tokenizer or in the --config file"
        )
        return TokenizerCheck([note], their_ids, list(their_ids[:_SHORT_TOKENS]))
    note = "its tokenizer is not ours, so text completions go wrong; give its own as --tokenizer"
    return TokenizerCheck([note] * (their_ids != tuple(own_ids)), their_ids, ids)


async def score_prompt(upstream: Upstream, model: str, ids: list[int], *, listed: int) -> tuple[float, ...]:
    """The logprobs of all tokens but the first, with so many `listed` beside each. This does not raise."""
    with suppress(*PROBE_FAULTS):
        fields = {"model": model, "prompt": ids, "max_tokens": 1, "echo": True, "logprobs": listed}
        choice = msgspec.json.decode(await upstream.ask("/v1/completions", fields))["choices"][0]
        return tuple(map(float, choice["logprobs"]["token_logprobs"][1 : len(ids)]))
    return ()


async def mark_rendering(upstream: Upstream, model: str, tokenizer: Tokenizer) -> RenderingMarks:
    text = sample_text(tokenizer)
    text_ids = await _tokenize(upstream, {"model": model, "prompt": text, "add_special_tokens": False})
    chat_ids = [await _tokenize(upstream, {"model": model, **chat}) for chat in SAMPLE_CHATS]
    own_ids = pack_ids(tokenizer.encode(text, add_special_tokens=False).ids)
    digest = hashlib.sha256(b"".join([text_ids, *chat_ids])).hexdigest()[:16]
    return RenderingMarks(digest, shares_tokenizer=text_ids in (own_ids, b""))


async def try_engine(upstream: Upstream, model: str, rank: int | None) -> None:
    await upstream.ask("/v1/completions", {"model": model, "prompt": [0], "max_tokens": 1}, rank_headers(rank))


def rank_headers(rank: int | None) -> dict[str, str]:
    return {} if rank is None else {"X-data-parallel-rank": str(rank)}


def forward_as(submit: Submit, model: str, rank: int | None) -> HttpCall:
    """A job's forwarded request, under the server's name for the model."""
    forward = submit.forward
    assert forward is not None
    body = forward.body
    if forward.model != model:
        body = msgspec.json.encode({**msgspec.json.decode(body, type=dict[str, msgspec.Raw]), "model": model})
    return HttpCall(forward.target, body, dict(forward.headers) | rank_headers(rank))


async def _tokenize(upstream: Upstream, fields: dict[str, Any]) -> bytes:
    """Empty if it is refused, as a chat may be by its template."""
    try:
        return read_ids(await upstream.ask("/tokenize", fields))
    except (UpstreamError, ValueError):
        return b""
