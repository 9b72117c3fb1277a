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
from warmroute_router.apis.chats import Fields
from warmroute_router.apis.fields import HttpError
from warmroute_router.apis.forwarded import Api
from warmroute_router.apis.known_items import read_each
from warmroute_router.intake.outgoing import read_settings, write_body
from warmroute_router.intake.prompts import Intake, cache_key
from warmroute_router.intake.refusals import least_version_for, refuse_what_is_unsafe
from warmroute_router.loop_budget import SMALL_CHARACTERS
from warmroute_router.request import ForwardedPrompt, Prompt
from warmroute_router.tenants import Tenant

_MAX_JOB_BYTES = MAX_MESSAGE_BYTES - 2 * 2**20
"""A job shares its message to the worker with others."""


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
    known = read_settings(request.fields)
    key = cache_key(request.tenant, known.cache_salt or "")
    refuse_what_is_unsafe(api, request.fields, key, members)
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

    body, relaying = write_body(api, request.body, request.fields, known, key, members)
    other_ids = None if is_placed_by_ids else token_ids
    other_outline = outline if is_placed_by_ids else None
    if len(body) + len(token_ids) + len(outline) > _MAX_JOB_BYTES:
        problem = f"with its prompt, the body exceeds {_MAX_JOB_BYTES} bytes"
        raise HttpError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, problem)

    target = f"{api.path}?{request.query}" if request.query else api.path
    wanted_tokens = known.output_limit or room_tokens
    prompt = Prompt(
        placed_by,
        Sampling(max_tokens=max(1, min(wanted_tokens, room_tokens)) if api.to_chat else 0),
        samples=max(known.n or 1, 1),
        cache_key=key,
        least_version=least_version_for(api, key),
        adapter=intake.adapter_of(request.model, members),
        priority=known.priority or 0,
        forward=Forward(target, body, request.headers, request.model, shape, other_ids, outline_tokens, other_outline),
    )
    return ForwardedPrompt(prompt, bool(outline_tokens) and not is_placed_by_ids, relaying)


def _render(api: Api, fields: Fields, key: str, intake: Intake) -> bytes:
    """Empty if we cannot. That is no fault of the request, which the server may well take."""
    if api.to_chat:
        with suppress(InvalidRequestError, msgspec.ValidationError):
            chat = api.to_chat({name: value for name, value in fields.items() if value is not None})
            return intake.pack(0, chat, key, add_special_tokens=False, fits=False)
    return b""
