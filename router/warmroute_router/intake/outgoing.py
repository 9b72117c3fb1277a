"""What a server is sent of a forwarded request, and the few of its fields that the router acts on."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from warmroute_index.members import Member
from warmroute_proto.errors import InvalidRequestError
from warmroute_router.apis.bodies import Priority
from warmroute_router.apis.chats import Fields
from warmroute_router.apis.fields import typed_fields
from warmroute_router.apis.forwarded import CHAT, COMPLETIONS, Api
from warmroute_router.apis.large_encoding import encode_in_pieces
from warmroute_router.intake.sampling import MAX_SAMPLES
from warmroute_router.limits import LARGE_BYTES
from warmroute_router.request import Relaying
from warmroute_router.tenants import Tenant
from warmroute_servers.kinds import traits_among

_RUNNING_CACHED_VERSION = (0, 35)
"""From this vLLM on, a stream's running usage has the cached count."""


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Settings(msgspec.Struct):
    cache_salt: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    return_token_ids: bool | None = None
    n: int | None = None
    priority: Priority | None = None
    max_completion_tokens: int | None = None
    max_output_tokens: int | None = None
    max_tokens: int | None = None

    @property
    def output_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_output_tokens or self.max_tokens


def read_settings(fields: Fields, tenant: Tenant) -> Settings:
    """Raises ServingError."""
    with typed_fields():
        settings = msgspec.convert(fields, Settings, strict=False)  # Like vLLM, which takes 3.0 and "3" for 3.
    if (settings.n or 1) > MAX_SAMPLES:
        raise InvalidRequestError(f"must be from 1 to {MAX_SAMPLES}, not {settings.n}", field="n")
    priority = tenant.allowed_priority(settings.priority or 0)
    if priority or settings.priority is not None:
        settings.priority = priority
    return settings


def name_on_servers(given: str, members: Sequence[Member]) -> str:
    """For the base model. A server with yet another name gets the body rewritten once more, on the event loop."""
    names = [name for member in members for name in member.served_names]
    return names[0] if names and given not in names else given


def write_body(
    api: Api, given: bytes, fields: Fields, settings: Settings, key: str, members: Sequence[Member], model: str = ""
) -> tuple[bytes, Relaying]:
    """The caller's salt stays here, and the cache key goes in its place. Skimmed items are only copied."""
    relaying = Relaying(api.name, bool(settings.stream), max(settings.n or 1, 1))
    added: dict[str, object] = {"cache_salt": key} if key else {}
    if model and model != fields.get("model"):
        added["model"] = model
    if settings.priority != fields.get("priority"):
        added["priority"] = settings.priority
    if api in (CHAT, COMPLETIONS) and settings.stream:
        relaying, added = _ask_for_counts(relaying, added, settings, members)
    if not (added or "cache_salt" in fields) and given.startswith(b"{"):
        return given, relaying
    sent = {name: value for name, value in fields.items() if name != "cache_salt"}
    encode = encode_in_pieces if len(given) > LARGE_BYTES else msgspec.json.encode
    return encode(sent | added), relaying


def _ask_for_counts(
    relaying: Relaying, added: dict[str, object], settings: Settings, members: Sequence[Member]
) -> tuple[Relaying, dict[str, object]]:
    """A streamed chat must bring its ids and its usage, so that it can be moved and billed wherever it is cut."""
    asked = settings.stream_options or _StreamOptions()
    wants_running = bool(asked.include_usage and asked.continuous_usage_stats)
    wants_ids = all(traits.resumes_chats for traits in traits_among(members))
    gains_by_running = wants_ids and any(member.version >= _RUNNING_CACHED_VERSION for member in members)
    options = {"include_usage": True, "continuous_usage_stats": wants_running or gains_by_running}
    if not wants_ids:  # Other kinds of server may refuse to be asked.
        options = {name: True for name, is_wanted in options.items() if is_wanted}
        relaying = replace(relaying, hides_usage=not asked.include_usage)
        return relaying, added | {"stream_options": options}
    relaying = replace(
        relaying,
        hides_usage=not asked.include_usage,
        hides_running_usage=gains_by_running and not wants_running,
        hides_ids=not settings.return_token_ids,
    )
    return relaying, added | {"stream_options": options, "return_token_ids": True}
