"""Checks a request that is to be forwarded, as far as routing and limits need, and makes the prompt that places it."""

from collections.abc import Sequence
from http import HTTPStatus
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from warmroute_index.members import Member
from warmroute_proto.errors import InvalidRequestError, ServingError
from warmroute_proto.link.jobs import Forward, Sampling
from warmroute_proto.link.outline import join_outline, outline_parts
from warmroute_proto.link.wire import MAX_MESSAGE_BYTES
from warmroute_proto.token_ids import ID_BYTES
from warmroute_router.apis.chats import Fields
from warmroute_router.apis.fields import HttpError
from warmroute_router.apis.forwarded import CHAT, RESPONSES, Api
from warmroute_router.apis.known_items import read_each
from warmroute_router.apis.skimming import skimmed_items
from warmroute_router.intake.outgoing import name_on_servers, read_settings, write_body
from warmroute_router.intake.prompts import Intake, cache_key
from warmroute_router.intake.refusals import least_version_for, refuse_named_media, refuse_what_is_unsafe
from warmroute_router.intake.rendering import Rendering, Scope
from warmroute_router.loop_budget import SMALL_CHARACTERS
from warmroute_router.request import ForwardedPrompt, Parts, Prompt
from warmroute_router.tenants import Tenant

_MAX_JOB_BYTES = MAX_MESSAGE_BYTES - 2 * 2**20
"""A job shares its message to the worker with others."""
_MAX_RENDERED_BYTES = 2**24
"""Millions of tokens. A larger body is mostly media, or else too long to run."""
_BRIEF_BYTES = 2**19
_BRIEF_ITEMS = 256
"""A turn is rendered whole, however little of it is new."""
_BRIEF_OTHER_BYTES = 2**16
"""Only messages and tools are remembered, so all else is read anew."""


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
    def target(self) -> str:
        return f"{self.api.path}?{self.query}" if self.query else self.api.path

    @property
    def is_small(self) -> bool:
        """By the measure of loop_budget.py."""
        has_settings = self.fields.get("tools") or self.fields.get("chat_template_kwargs")
        return len(self.body) <= SMALL_CHARACTERS and not has_settings

    @property
    def may_be_brief(self) -> bool:
        """As it is if most of it has been sent before. Of a template's settings, only switches cost nothing."""
        items = [item for own in skimmed_items(self.fields).values() for item in own]
        if not 0 < len(items) <= _BRIEF_ITEMS or len(self.body) > _BRIEF_BYTES:
            return False
        settings = self.fields.get("chat_template_kwargs") or {}
        has_only_switches = isinstance(settings, dict) and all(isinstance(value, bool) for value in settings.values())
        return has_only_switches and len(self.body) - sum(map(len, items)) <= _BRIEF_OTHER_BYTES


class Draft(NamedTuple):
    """A request that is ready to go, and what is known of its token ids so far."""

    by_outline: ForwardedPrompt
    rendering: Rendering
    room_tokens: int

    def find_excess(self) -> ServingError | None:
        """The server's refusal of a prompt that is sure to be too long."""
        tokens = len(self.rendering.token_ids) // ID_BYTES
        if not self.rendering.is_exact or tokens <= self.room_tokens:
            return None
        return InvalidRequestError(f"the prompt has {tokens} tokens, and the servers have room for {self.room_tokens}")

    def settle(self) -> ForwardedPrompt:
        """Placed by its ids if those are exact by now. Raises HttpError."""
        prompt = self.by_outline.prompt
        assert prompt.forward is not None
        token_ids = self.rendering.token_ids
        if len(token_ids) > self.room_tokens * ID_BYTES:  # The server has the last word on what is too long.
            token_ids = b""
        check_size(prompt.forward.body, token_ids, prompt.token_ids)
        if not (token_ids and self.rendering.is_exact):
            forward = replace(prompt.forward, token_ids=token_ids)
            return replace(self.by_outline, prompt=replace(prompt, forward=forward))
        forward = replace(prompt.forward, token_ids=None, outline=prompt.token_ids)
        by_ids = replace(prompt, token_ids=token_ids, forward=forward)
        return replace(self.by_outline, prompt=by_ids, is_placed_by_messages=False)


def prepare_forwarded(request: ForwardedRequest, intake: Intake, members: Sequence[Member]) -> Draft:
    """Raises ServingError."""
    api = request.api
    known = read_settings(request.fields, request.tenant)
    key = cache_key(request.tenant, known.cache_salt or "")
    refuse_what_is_unsafe(api, request.fields, key, members)
    recalled = intake.items.recall(request.fields, key)
    refuse_named_media(recalled, key)

    ways = frozenset([member.way_of_rendering for member in members])
    scope = Scope(request.tenant.name, key, ways, all(member.rendering.shares_tokenizer for member in members))
    rendering = Rendering(api, recalled, intake, scope, is_huge=len(request.body) > _MAX_RENDERED_BYTES)
    room_tokens = max(member.max_sequence_tokens for member in members) - 1
    outline_tokens = room_tokens if api.to_chat else 0
    texts = outline_parts(recalled, outline_tokens, read_each)
    outline = join_outline(texts, outline_tokens)

    adapter = intake.adapter_of(request.model, members)
    model = adapter or name_on_servers(request.model, members)
    body, relaying = write_body(api, request.body, request.fields, known, key, members, model)
    check_size(body, outline)
    wanted_tokens = known.output_limit or room_tokens
    prompt = Prompt(
        outline or bytes(ID_BYTES),
        Sampling(max_tokens=max(1, min(wanted_tokens, room_tokens)) if api.to_chat else 0),
        samples=max(known.n or 1, 1),
        cache_key=key,
        skips_cache=api is CHAT and _scores_its_prompt(request.fields),
        least_version=least_version_for(api, key),
        adapter=adapter,
        priority=known.priority or 0,
        stake=request.tenant.stake,
        parts=Parts.of_outline(texts, "input" if api is RESPONSES else "messages"),
        forward=Forward(request.target, body, request.headers, model, token_ids=b"", outline_tokens=outline_tokens),
    )
    return Draft(ForwardedPrompt(prompt, bool(outline_tokens), relaying), rendering, room_tokens)


def _scores_its_prompt(chat: Fields) -> bool:
    """vLLM takes a chat's `echo` for a wish for the prompt's logprobs."""
    return chat.get("prompt_logprobs") is not None or chat.get("echo") is True


def check_size(*parts: bytes) -> None:
    if sum(map(len, parts)) > _MAX_JOB_BYTES:
        problem = f"with its prompt, the body exceeds {_MAX_JOB_BYTES} bytes"
        raise HttpError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, problem)
