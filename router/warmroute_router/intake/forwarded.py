"""Checks a request that is to be forwarded, as far as routing and limits need, and makes the prompt that places it."""

from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus

import msgspec
from msgspec import Struct

from warmroute_index.members import Member
from warmroute_proto.errors import InvalidRequestError
from warmroute_proto.link.jobs import Forward, Sampling
from warmroute_proto.link.outline import outline_of
from warmroute_proto.link.wire import MAX_MESSAGE_BYTES
from warmroute_proto.token_ids import ID_BYTES
from warmroute_router.apis.bodies import StreamOptions
from warmroute_router.apis.chats import Fields
from warmroute_router.apis.fields import HttpError, typed_fields
from warmroute_router.apis.forwarded import CHAT, RESPONSES, Api
from warmroute_router.apis.known_items import read_each
from warmroute_router.intake.prompts import Intake, cache_key
from warmroute_router.intake.sampling import MAX_SAMPLES
from warmroute_router.loop_budget import SMALL_CHARACTERS
from warmroute_router.request import ForwardedPrompt, Prompt
from warmroute_router.tenants import Tenant

_MAX_JOB_BYTES = MAX_MESSAGE_BYTES - 2 * 2**20
"""A job shares its message to the worker with others."""

_REFUSED = {
    "previous_response_id": "a stored response is on one server only; send the whole input",
    "kv_cache_report_mode": "it makes vLLM announce cached blocks again",
    "kv_transfer_params": "it can set the billed cached_tokens, replace the prompt, or name a host to dial",
    "ec_transfer_params": "it can name a host for the server to dial",
}
"""Fields that a server would act on, and why no caller may send them. vLLM also reads some inside `vllm_xargs`."""
_REFUSED_IN_RESPONSES = {**_REFUSED, "background": "the reply would be stored on one server only, with unknown usage"}


class _Known(msgspec.Struct):
    cache_salt: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = None
    priority: int | None = None
    max_completion_tokens: int | None = None
    max_output_tokens: int | None = None
    max_tokens: int | None = None


class ForwardedRequest(Struct, frozen=True):
    """An HTTP request that is to go whole to a server."""

    api: Api
    query: str
    headers: tuple[tuple[str, str], ...]
    body: bytes
    fields: Fields
    """The body, skimmed."""
    model: str
    tenant: Tenant

    @property
    def is_small(self) -> bool:
        """By the measure of loop_budget.py."""
        has_settings = self.fields.get("tools") or self.fields.get("chat_template_kwargs")
        return len(self.body) <= SMALL_CHARACTERS and not has_settings


def prepare_forwarded(
    request: ForwardedRequest, intake: Intake, members: Sequence[Member], *, rechecks_ids: bool
) -> ForwardedPrompt:
    """Raises ServingError.

    A shape of request that a server renders in its own way is not rendered here, unless `rechecks_ids`.
    """
    api = request.api
    with typed_fields():
        known = msgspec.convert(request.fields, _Known)
    _refuse_what_breaks_routing(api, request.fields, known)
    key = cache_key(request.tenant, known.cache_salt or "")
    recalled = intake.items.recall(request.fields, key)

    shape = api.name + (" with tools" if request.fields.get("tools") else "")
    is_rendered_otherwise = any(shape in member.placed_by_messages for member in members)
    room_tokens = max(member.max_sequence_tokens for member in members) - 1
    token_ids = _render(api, recalled, key, intake) if rechecks_ids or not is_rendered_otherwise else b""
    if len(token_ids) > room_tokens * ID_BYTES:  # The server has the last word on what is too long.
        token_ids = b""
    outline_tokens = room_tokens if api.to_chat else 0
    is_placed_by_ids = bool(token_ids) and not is_rendered_otherwise
    outline = outline_of(recalled, outline_tokens, read_each)
    placed_by = token_ids if is_placed_by_ids else outline or bytes(ID_BYTES)

    is_streamed = bool(known.stream)
    hides_usage = api is CHAT and is_streamed and not (known.stream_options or StreamOptions()).include_usage
    body = _body_to_send(request.body, request.fields, key, asks_usage=hides_usage)
    other_ids = None if is_placed_by_ids else token_ids
    other_outline = outline if is_placed_by_ids else None
    if len(body) + len(token_ids) + len(outline) > _MAX_JOB_BYTES:
        problem = f"with its prompt, the body exceeds {_MAX_JOB_BYTES} bytes"
        raise HttpError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, problem)

    target = f"{api.path}?{request.query}" if request.query else api.path
    wanted_tokens = known.max_completion_tokens or known.max_output_tokens or known.max_tokens or room_tokens
    prompt = Prompt(
        placed_by,
        Sampling(max_tokens=max(1, min(wanted_tokens, room_tokens)) if api.to_chat else 0),
        samples=max(known.n or 1, 1),
        cache_key=key,
        adapter=intake.adapter_of(request.model, members),
        priority=known.priority or 0,
        forward=Forward(target, body, request.headers, request.model, shape, other_ids, outline_tokens, other_outline),
    )
    return ForwardedPrompt(prompt, is_streamed, bool(outline_tokens) and not is_placed_by_ids, hides_usage)


def _body_to_send(given: bytes, fields: Fields, key: str, *, asks_usage: bool) -> bytes:
    """The caller's salt stays here, and the cache key goes in its place. Skimmed items are only copied."""
    if not (key or asks_usage or "cache_salt" in fields) and given.startswith(b"{"):
        return given
    fields.pop("cache_salt", None)
    if key:
        fields["cache_salt"] = key
    if asks_usage:
        fields["stream_options"] = {"include_usage": True}
    return msgspec.json.encode(fields)


def _refuse_what_breaks_routing(api: Api, fields: Fields, known: _Known) -> None:
    extras = fields.get("vllm_xargs")
    for name, reason in (_REFUSED_IN_RESPONSES if api is RESPONSES else _REFUSED).items():
        if fields.get(name) or (isinstance(extras, dict) and extras.get(name)):
            raise InvalidRequestError(f"not supported, as {reason}", field=name)
    if (known.n or 1) > MAX_SAMPLES:
        raise InvalidRequestError(f"must be from 1 to {MAX_SAMPLES}, not {known.n}", field="n")


def _render(api: Api, fields: Fields, key: str, intake: Intake) -> bytes:
    """Empty if we cannot. That is no fault of the request, which the server may well take."""
    if api.to_chat:
        with suppress(InvalidRequestError, msgspec.ValidationError):
            chat = api.to_chat({name: value for name, value in fields.items() if value is not None})
            return intake.pack(0, chat, key, add_special_tokens=False, fits=False)
    return b""
