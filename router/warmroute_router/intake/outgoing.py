"""What a server is sent of a forwarded request, and the few of its fields that the router acts on."""

from collections.abc import Sequence

import msgspec

from warmroute_index.members import Member
from warmroute_proto.errors import InvalidRequestError
from warmroute_router.apis.bodies import StreamOptions
from warmroute_router.apis.chats import Fields
from warmroute_router.apis.fields import typed_fields
from warmroute_router.apis.forwarded import CHAT, Api
from warmroute_router.intake.sampling import MAX_SAMPLES
from warmroute_router.request import Relaying


class Settings(msgspec.Struct):
    cache_salt: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = None
    priority: int | None = None
    max_completion_tokens: int | None = None
    max_output_tokens: int | None = None
    max_tokens: int | None = None

    @property
    def output_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_output_tokens or self.max_tokens


def read_settings(fields: Fields) -> Settings:
    """Raises ServingError."""
    with typed_fields():
        settings = msgspec.convert(fields, Settings, strict=False)  # Like vLLM, which takes 3.0 and "3" for 3.
    if (settings.n or 1) > MAX_SAMPLES:
        raise InvalidRequestError(f"must be from 1 to {MAX_SAMPLES}, not {settings.n}", field="n")
    return settings


def write_body(
    api: Api, given: bytes, fields: Fields, settings: Settings, key: str, members: Sequence[Member]
) -> tuple[bytes, Relaying]:
    """The caller's salt stays here, and the cache key goes in its place. Skimmed items are only copied."""
    is_streamed = bool(settings.stream)
    hides_usage = api is CHAT and is_streamed and not (settings.stream_options or StreamOptions()).include_usage
    relaying = Relaying(is_streamed, hides_usage)
    if not (key or hides_usage or "cache_salt" in fields) and given.startswith(b"{"):
        return given, relaying
    sent = {name: value for name, value in fields.items() if name != "cache_salt"}
    if key:
        sent["cache_salt"] = key
    if hides_usage:
        sent["stream_options"] = {"include_usage": True}
    return msgspec.json.encode(sent), relaying
