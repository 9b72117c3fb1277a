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
from warmroute_router.apis.fields import HttpError, decode_object, typed_fields
from warmroute_router.apis.forwarded import CHAT, Api
from warmroute_router.intake.prompts import Intake, cache_key
from warmroute_router.intake.sampling import MAX_SAMPLES
from warmroute_router.limits import count_up_to
from warmroute_router.loop_budget import spend
from warmroute_router.request import Prompt
from warmroute_router.tenants import Tenant

_MAX_JOB_BYTES = MAX_MESSAGE_BYTES - 2 * 2**20
"""A job shares its message to the worker with others."""

_REPORT_MODE = "kv_cache_report_mode"


class _Known(msgspec.Struct):
    model: str | None = None
    cache_salt: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = None
    priority: int | None = None
    max_completion_tokens: int | None = None
    max_output_tokens: int | None = None
    max_tokens: int | None = None


class Call(Struct, frozen=True):
    api: Api
    query: str
    headers: tuple[tuple[str, str], ...]
    body: bytes
    tenant: Tenant


class PreparedCall(Struct, frozen=True):
    prompt: Prompt
    is_streamed: bool
    is_placed_by_messages: bool
    hides_usage: bool
    """Whether the stream has a chunk of usage only because we asked for one."""


def prepare_call(call: Call, intake: Intake, members: Sequence[Member], *, rechecks_ids: bool) -> PreparedCall:
    """Raises ServingError and HttpError.

    A shape of request that a server renders in its own way is not rendered here, unless `rechecks_ids`.
    """
    spend(0.01 * len(call.body) + 10 * count_up_to(call.body, b"{", 1000))
    fields = decode_object(call.body)
    with typed_fields():
        known = msgspec.convert(fields, _Known)
    _refuse_what_breaks_routing(fields, known)
    adapter, key = intake.find_adapter(known.model or "", members), cache_key(call.tenant, known.cache_salt or "")

    shape = call.api.name + (" with tools" if fields.get("tools") else "")
    is_doubted = any(shape in member.placed_by_messages for member in members)
    room_tokens = max(member.max_sequence_tokens for member in members) - 1
    token_ids = _render(call.api, fields, key, intake) if rechecks_ids or not is_doubted else b""
    if len(token_ids) > room_tokens * ID_BYTES:  # The server has the last word on what is too long.
        token_ids = b""
    outline_tokens = room_tokens if call.api.to_chat else 0
    is_placed_by_ids = bool(token_ids) and not is_doubted
    placed_by = token_ids if is_placed_by_ids else outline_of(fields, outline_tokens) or bytes(ID_BYTES)

    hides_usage = (
        call.api is CHAT and bool(known.stream) and not (known.stream_options or StreamOptions()).include_usage
    )
    body = _body_to_send(call.body, fields, key, asks_usage=hides_usage)
    target = f"{call.api.path}?{call.query}" if call.query else call.api.path
    other_ids = None if is_placed_by_ids else token_ids
    forward = Forward(target, body, call.headers, known.model or "", shape, other_ids, outline_tokens)
    if len(body) + len(placed_by) + len(other_ids or b"") > _MAX_JOB_BYTES:
        raise HttpError(
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"with its prompt, the body exceeds {_MAX_JOB_BYTES} bytes"
        )

    wanted_tokens = known.max_completion_tokens or known.max_output_tokens or known.max_tokens or room_tokens
    sampling = Sampling(max_tokens=max(1, min(wanted_tokens, room_tokens)) if call.api.to_chat else 0)
    samples, priority = max(known.n or 1, 1), known.priority or 0
    prompt = Prompt(
        placed_by, sampling, samples, key, adapter, tenant_name=call.tenant.name, priority=priority, forward=forward
    )
    return PreparedCall(prompt, bool(known.stream), bool(outline_tokens) and not is_placed_by_ids, hides_usage)


def _body_to_send(given: bytes, fields: Fields, key: str, *, asks_usage: bool) -> bytes:
    """The caller's salt stays here, and the cache key goes in its place."""
    if not (key or asks_usage or "cache_salt" in fields) and given.startswith(b"{"):
        return given
    fields.pop("cache_salt", None)
    if key:
        fields["cache_salt"] = key
    if asks_usage:
        fields["stream_options"] = {"include_usage": True}
    return msgspec.json.encode(fields)


def _refuse_what_breaks_routing(fields: Fields, known: _Known) -> None:
    if fields.get("previous_response_id"):
        raise InvalidRequestError(
            "previous_response_id: not supported, as a stored response is on one server only; send the whole input"
        )
    extras = fields.get("vllm_xargs")
    if _REPORT_MODE in fields or (isinstance(extras, dict) and _REPORT_MODE in extras):
        raise InvalidRequestError(f"{_REPORT_MODE}: not supported, as it makes vLLM announce cached blocks again")
    if (known.n or 1) > MAX_SAMPLES:
        raise InvalidRequestError(f"n: must be from 1 to {MAX_SAMPLES}, not {known.n}")


def _render(api: Api, fields: Fields, key: str, intake: Intake) -> bytes:
    """Empty if we cannot. That is no fault of the request, which the server may well take."""
    if api.to_chat:
        with suppress(InvalidRequestError, msgspec.ValidationError):
            chat = api.to_chat({name: value for name, value in fields.items() if value is not None})
            return intake.pack(0, chat, key, add_special_tokens=False, fits=False)
    return b""
