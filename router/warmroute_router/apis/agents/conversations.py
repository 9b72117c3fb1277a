"""Reads the conversation of a Responses or a Messages request as chat messages.

Each function raises InvalidRequestError for what has no place in a text chat. A tool's result is never refused: the
model may have asked for an image itself, and the client will send that result again in every turn.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from warmroute_proto.errors import InvalidRequestError, quote
from warmroute_proto.link.outline import BILLING_LINE
from warmroute_proto.replies import ToolCall
from warmroute_router.request import Message

_ROLES = ("system", "developer", "user", "assistant")

LoadTool = Callable[[str], str]
"""From the name of a deferred tool to the text that tells the model of it."""


class Block(msgspec.Struct):
    """A part of a message, or an item of a response's input. Each type uses a few of the fields."""

    type: str = "message"
    role: str = ""
    content: "str | list[Block] | None" = None
    summary: "list[Block] | None" = None
    text: str = ""
    refusal: str = ""
    thinking: str = ""
    id: str | None = None
    name: str = ""
    namespace: str | None = None
    input: Any = None
    tool_use_id: str = ""
    is_error: bool | None = None
    tool_name: str = ""
    call_id: str = ""
    arguments: str = ""
    output: "str | list[Block]" = ""


@dataclass
class _Turn:
    """The parts of one message."""

    role: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        self.calls.append(ToolCall(call_id, name, arguments, len(self.calls)))

    def to_messages(self) -> list[Message]:
        if not (self.texts or self.thoughts or self.calls):
            return []
        return [Message(self.role, "\n".join(self.texts), reasoning="\n".join(self.thoughts), tool_calls=self.calls)]


def flat_name(namespace: str | None, name: str) -> str:
    """Templates know no namespaces, so a model sees a tool's in front of its name."""
    return f"{namespace}__{name}" if namespace else name


def messages_of_input(instructions: str, items: str | list[Block]) -> list[Message]:
    """Reasoning, text and calls that follow one another are one turn of the assistant."""
    messages = [Message("system", instructions)] if instructions else []
    turn = _Turn("assistant")
    for number, item in enumerate([Block(role="user", content=items)] if isinstance(items, str) else items):
        place = f"input[{number}]"
        match item.type:
            case "message" if item.role == "assistant":
                turn.texts += _texts(f"{place}.content", item.content)
                continue
            case "reasoning":
                turn.thoughts += _texts(f"{place}.content", item.content or item.summary)
                continue
            case "function_call":
                turn.add_call(item.call_id, flat_name(item.namespace, item.name), item.arguments)
                continue
            case "message":
                message = Message(_role_of(place, item), "\n".join(_texts(f"{place}.content", item.content)))
            case "function_call_output":
                message = Message("tool", _result_text(item.output, str), tool_call_id=item.call_id)
            case other:
                raise InvalidRequestError(f"an item of type {quote(other)} is not supported", field=place)
        messages += [*turn.to_messages(), message]
        turn = _Turn("assistant")
    return messages + turn.to_messages()


def messages_of_turns(system: str | list[Block], turns: list[Block], load_tool: LoadTool) -> list[Message]:
    messages = _instructions("system", system)
    for number, turn in enumerate(turns):
        place = f"messages[{number}]"
        if _role_of(place, turn) == "system":
            messages += _instructions(f"{place}.content", turn.content)
        else:
            messages += _split(f"{place}.content", turn, load_tool)
    return messages


def _role_of(place: str, message: Block) -> str:
    if message.role not in _ROLES:
        raise InvalidRequestError(f"{quote(message.role)} is not one of {', '.join(_ROLES)}", field=f"{place}.role")
    return message.role


def _instructions(place: str, content: str | list[Block] | None) -> list[Message]:
    """Without Claude Code's billing line, which would make every request miss the cache."""
    texts = [text.partition("\n")[2] if text.startswith(BILLING_LINE) else text for text in _texts(place, content)]
    return [Message("system", "\n\n".join(filter(None, texts)))] if any(texts) else []


def _split(place: str, message: Block, load_tool: LoadTool) -> list[Message]:
    """Tool results become messages of their own, ahead of the rest."""
    results, turn = [], _Turn(message.role)
    for number, block in enumerate(_blocks(message.content)):
        match block.type:
            case "tool_result":
                text = ("Error: " if block.is_error else "") + _result_text(block.content, load_tool)
                results.append(Message("tool", text, tool_call_id=block.tool_use_id))
            case "tool_use":
                turn.add_call(block.id or "", block.name, json.dumps(block.input))
            case "thinking" | "redacted_thinking":
                turn.thoughts.append(block.thinking)
            case _:
                turn.texts.append(_text_of(f"{place}[{number}]", block))
    return results + turn.to_messages()


def _result_text(content: str | list[Block] | None, load_tool: LoadTool) -> str:
    def text_of(block: Block) -> str:
        if block.type == "tool_reference":
            return load_tool(block.tool_name)
        return block.text if block.type.endswith("text") else f"[This model cannot read the {block.type} that is here.]"

    return "\n".join(map(text_of, _blocks(content)))


def _blocks(content: str | list[Block] | None) -> list[Block]:
    return [Block("text", text=content)] if isinstance(content, str) else content or []


def _texts(place: str, content: str | list[Block] | None) -> list[str]:
    return [_text_of(f"{place}[{number}]", block) for number, block in enumerate(_blocks(content))]


def _text_of(place: str, block: Block) -> str:
    if block.type.endswith("text") or block.type == "refusal":
        return block.text or block.refusal
    raise InvalidRequestError(
        f"a part of type {quote(block.type)} is not supported; these workers take text", field=place
    )
