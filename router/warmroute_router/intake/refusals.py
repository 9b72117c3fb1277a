"""The few requests that a server would answer but is not sent, since they are unsafe or need stored state."""

from collections.abc import Mapping, Sequence
from typing import Any

from warmroute_index.members import Member
from warmroute_proto.errors import InvalidRequestError
from warmroute_router.apis.chats import Fields
from warmroute_router.apis.forwarded import MESSAGES, RESPONSES, Api
from warmroute_router.apis.known_items import read_each
from warmroute_servers.kinds import traits_among
from warmroute_servers.vllm.versions import SALTS_MESSAGES, is_older, spell

_REFUSED = {
    "previous_response_id": "a stored response is on one server only; send the whole input",
    "kv_cache_report_mode": "it makes vLLM announce cached blocks again",
    "kv_transfer_params": "it can set the billed cached_tokens, replace the prompt, or name a host to dial",
    "ec_transfer_params": "it can name a host for the server to dial",
}
"""Fields that a server would act on, and why no caller may send them. vLLM also reads some inside `vllm_xargs`."""
_REFUSED_IN_RESPONSES = {**_REFUSED, "background": "the reply would be stored on one server only, with unknown usage"}


def refuse_what_is_unsafe(api: Api, fields: Fields, key: str, members: Sequence[Member]) -> None:
    """`key` is the request's cache key. Raises InvalidRequestError."""
    refuse_unsafe_fields(fields, _REFUSED_IN_RESPONSES if api is RESPONSES else _REFUSED)
    refuse_fields_of_kinds(fields, members)
    release = least_version_for(api, key)
    if release and all(is_older(member.version, release) for member in members):
        newest = spell(max(member.version for member in members))
        raise InvalidRequestError(
            f"vLLM {newest} ignores cache_salt on {api.path}, so tenants would share a cache; "
            f"upgrade the servers to {spell(release)}, or use another route"
        )


def refuse_fields_of_kinds(fields: Mapping[str, Any], members: Sequence[Member]) -> None:
    """Those that only some kinds of server act on. Raises InvalidRequestError."""
    for traits in traits_among(members):
        refuse_unsafe_fields(fields, traits.refused_fields)


def refuse_unsafe_fields(fields: Mapping[str, Any], refused: Mapping[str, str] = _REFUSED) -> None:
    """Raises InvalidRequestError. Inside `vllm_xargs`, even an empty value reaches the server's engine."""
    extras = fields.get("vllm_xargs")
    for name, reason in refused.items():
        if fields.get(name) or (isinstance(extras, dict) and name in extras):
            raise InvalidRequestError(f"not supported, as {reason}", field=name)


def refuse_named_media(recalled: Fields, key: str) -> None:
    """A server keeps media under the `uuid` that a caller gives it, whatever the salt. Raises ServingError."""
    if not key:
        return
    for name in ("messages", "input"):
        items = recalled.get(name)
        if isinstance(items, list) and any(read_each(_names_media, items)):
            problem = "a part's uuid is not supported with an API key or a salt, as all tenants would share its media"
            raise InvalidRequestError(problem, field=name)


def _names_media(item: object) -> bool:
    lists = [item.get("content"), item.get("output")] if isinstance(item, dict) else []
    parts = [part for parts in lists if isinstance(parts, list) for part in parts if isinstance(part, dict)]
    return any(part.get("uuid") is not None for part in parts)  # With one, vLLM passes over a part's type.


def least_version_for(api: Api, key: str) -> tuple[int, ...]:
    """Of the servers that may be sent such a request."""
    return SALTS_MESSAGES if key and api is MESSAGES else ()
