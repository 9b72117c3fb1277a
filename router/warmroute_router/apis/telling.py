"""Tells from a body which API it is for, on the routes that take the bodies of all four."""

from warmroute_proto.errors import InvalidRequestError
from warmroute_router.apis.chats import Fields
from warmroute_router.apis.forwarded import CHAT, MESSAGES, RESPONSES, Api

_MESSAGES_FIELDS = ("system", "stop_sequences", "thinking", "output_config", "context_management")
_MESSAGES_BLOCKS = ("tool_use", "tool_result", "redacted_thinking", "image", "document")


def api_of(fields: Fields, *, is_from_anthropic_client: bool) -> Api | None:
    """None for a completion. A body that both Chat and Messages take counts as a chat. Raises InvalidRequestError."""
    given = [name for name in ("prompt", "messages", "input") if fields.get(name) is not None]
    if len(given) != 1:
        raise InvalidRequestError("give one of prompt, messages and input", field="prompt")
    if given != ["messages"]:
        return RESPONSES if given == ["input"] else None
    return MESSAGES if is_from_anthropic_client or _is_only_for_messages(fields) else CHAT


def _is_only_for_messages(fields: Fields) -> bool:
    blocks = (block for message in _objects(fields["messages"]) for block in _objects(message.get("content")))
    return (
        any(fields.get(name) is not None for name in _MESSAGES_FIELDS)
        or any("input_schema" in tool for tool in _objects(fields.get("tools")))
        or any(block.get("type") in _MESSAGES_BLOCKS or "signature" in block for block in blocks)
    )


def _objects(value: object) -> list[Fields]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
