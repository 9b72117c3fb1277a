"""The routes that are forwarded, and the little that the router has to know of each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import msgspec

from warmroute_proto.errors import InvalidRequestError
from warmroute_router.apis.chats import Fields, chat_of_completion, chat_of_message, chat_of_response
from warmroute_router.request import Chat
from warmroute_servers.usage import ServerUsage


@dataclass(frozen=True, eq=False)
class Api:
    name: str
    path: str
    to_chat: Callable[[Fields], Chat] | None
    """None if the route runs no chat."""
    field_names: Mapping[str, str]
    """What its errors call the fields of the request path. See `name_field`."""
    is_pooling: bool = False
    """Whether it gives vectors or scores, and no text."""


def _no_chat(_: Fields) -> Chat:
    raise InvalidRequestError("a completion has no messages")


_CHAT_FIELDS = {"prompt[0].chat": "messages", "prompt[0]": "messages"}
_MESSAGE_FIELDS = {**_CHAT_FIELDS, "stop[": "stop_sequences[", "json_schema": "output_config.format"}
_RESPONSE_FIELDS = {
    **dict.fromkeys(("prompt[0].chat", "prompt[0]", "messages"), "input"),
    "max_tokens": "max_output_tokens",
    "json_schema": "text.format",
}

CHAT = Api("chat", "/v1/chat/completions", chat_of_completion, _CHAT_FIELDS)
RESPONSES = Api("responses", "/v1/responses", chat_of_response, _RESPONSE_FIELDS)
MESSAGES = Api("messages", "/v1/messages", chat_of_message, _MESSAGE_FIELDS)
COUNT_TOKENS = Api("messages", "/v1/messages/count_tokens", None, _MESSAGE_FIELDS)
COMPLETIONS = Api("completions", "/v1/completions", _no_chat, {})
"""Forwarded only to servers that run no token ids."""
POOLING = tuple(
    Api(CHAT.name, path, None, {}, is_pooling=True)
    for path in ("/v1/embeddings", "/v1/rerank", "/v2/rerank", "/rerank", "/v1/score", "/score")
)
"""Their usage has the form of a chat's."""
APIS = {api.path: api for api in (CHAT, RESPONSES, MESSAGES, COUNT_TOKENS, *POOLING)}


class _Carrier(msgspec.Struct):
    usage: ServerUsage | None = None
    response: "_Carrier | None" = None
    choices: list[msgspec.Raw] = []


def find_usage(data: bytes, *, is_event: bool) -> ServerUsage | None:
    """The final usage, if this reply or event has it. Events with choices have running counts at most."""
    if b'"usage"' not in data:
        return None
    try:
        carrier = msgspec.json.decode(data.decode(), type=_Carrier)  # Which also checks the text of skipped fields.
    except (ValueError, RecursionError):
        return None
    return None if is_event and carrier.choices else (carrier.response or carrier).usage


class _Verdict(msgspec.Struct):
    type: object = None
    error: object = None


def is_failure(data: bytes) -> bool:
    """Whether this event says that the server has given up on the reply, whose status is 200 by then."""
    if b'"error"' not in data and b'"response.failed"' not in data:
        return False
    try:
        verdict = msgspec.json.decode(data, type=_Verdict)
    except (ValueError, RecursionError):
        return False
    return bool(verdict.error) or verdict.type in ("error", "response.failed")


def with_usage_field(data: bytes, name: str, value: object) -> bytes:
    """Add to the usage that `find_usage` found, and leave all else as it is."""
    fields = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    if bytes(fields.get("response", b"null")) != b"null":
        fields["response"] = msgspec.Raw(with_usage_field(bytes(fields["response"]), name, value))
    else:
        usage = msgspec.json.decode(fields["usage"], type=dict[str, msgspec.Raw])
        fields["usage"] = msgspec.Raw(msgspec.json.encode({**usage, name: value}))
    return msgspec.json.encode(fields)
