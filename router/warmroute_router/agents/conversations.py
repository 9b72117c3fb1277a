"""Reads the conversation of a Responses or a Messages request as chat messages.

Each function raises InvalidRequestError for what has no place in a text chat, such as an image.
"""

import json
from typing import Any

import msgspec
from msgspec.structs import replace

from warmroute_proto.errors import InvalidRequestError, quote
from warmroute_proto.outline import BILLING_LINE
from warmroute_proto.replies import ToolCall
from warmroute_router.request import Message


class Block(msgspec.Struct):
    """A part of a message, or an item of a response's input. Each type uses a few of the fields."""

    type: str = "message"
    role: str = ""
    content: "str | list[Block] | None" = None
    text: str = ""
    refusal: str = ""
    thinking: str = ""
    id: str | None = None
    name: str = ""
    namespace: str | None = None
    input: Any = None
    tool_use_id: str = ""
    tool_name: str = ""
    call_id: str = ""
    arguments: str = ""
    output: "str | list[Block]" = ""


def flat_name(namespace: str | None, name: str) -> str:
    """Templates know no namespaces, so a model sees a tool's in front of its name."""
    return f"{namespace}__{name}" if namespace else name


def messages_of_input(instructions: str, items: str | list[Block]) -> list[Message]:
    messages = [Message("system", instructions)] if instructions else []
    for number, item in enumerate([Block(role="user", content=items)] if isinstance(items, str) else items):
        field = f"input[{number}]"
        match item.type:
            case "message" if item.role == "assistant":
                _add_to_turn(messages, content=_text_of(f"{field}.content", item.content))
            case "message":
                messages.append(Message(item.role, _text_of(f"{field}.content", item.content)))
            case "reasoning":
                _add_to_turn(messages, reasoning=_text_of(f"{field}.content", item.content))
            case "function_call":
                _add_to_turn(messages)
                calls = messages[-1].tool_calls
                call = ToolCall(item.call_id, flat_name(item.namespace, item.name), item.arguments, len(calls))
                messages[-1] = replace(messages[-1], tool_calls=[*calls, call])
            case "function_call_output":
                messages.append(Message("tool", _text_of(f"{field}.output", item.output), tool_call_id=item.call_id))
            case other:
                raise InvalidRequestError(f"{field}: an item of type {quote(other)} is not supported")
    return messages


def messages_of_turns(system: str | list[Block], turns: list[Block], *, system_gap: str) -> list[Message]:
    """`system_gap` goes between the blocks of a system prompt."""
    messages = _instructions("system", system, system_gap)
    for number, turn in enumerate(turns):
        field = f"messages[{number}].content"
        messages += _instructions(field, turn.content, system_gap) if turn.role == "system" else _split(field, turn)
    return messages


def _instructions(field: str, content: str | list[Block] | None, gap: str) -> list[Message]:
    """Without Claude Code's billing line, which would make every request miss the cache."""
    texts = [_text_of_part(f"{field}[{number}]", block) for number, block in enumerate(_blocks(content))]
    texts = [text.partition("\n")[2] if text.startswith(BILLING_LINE) else text for text in texts]
    return [Message("system", gap.join(filter(None, texts)))] if any(texts) else []


def _split(field: str, turn: Block) -> list[Message]:
    """Tool results become messages of their own, ahead of the rest."""
    results, texts, calls, reasoning = [], [], list[ToolCall](), ""
    for number, block in enumerate(_blocks(turn.content)):
        match block.type:
            case "tool_result":
                text = _text_of(f"{field}[{number}].content", block.content)
                results.append(Message("tool", text, tool_call_id=block.tool_use_id))
            case "tool_use":
                calls.append(ToolCall(block.id or "", block.name, json.dumps(block.input), len(calls)))
            case "thinking" | "redacted_thinking":
                reasoning += block.thinking
            case _:
                texts.append(_text_of_part(f"{field}[{number}]", block))
    rest = Message(turn.role, "\n".join(texts), reasoning=reasoning, tool_calls=calls)
    return [*results, rest] if texts or calls or not results else results


def _add_to_turn(messages: list[Message], **parts: str) -> None:
    """Reasoning, text and calls that follow one another are one turn of the assistant."""
    if not messages or messages[-1].role != "assistant" or any(getattr(messages[-1], name) for name in parts):
        messages.append(Message("assistant"))
    messages[-1] = replace(messages[-1], **parts)


def _blocks(content: str | list[Block] | None) -> list[Block]:
    return [Block("text", text=content)] if isinstance(content, str) else content or []


def _text_of(field: str, content: str | list[Block] | None) -> str:
    return "\n".join(_text_of_part(f"{field}[{number}]", block) for number, block in enumerate(_blocks(content)))


def _text_of_part(field: str, block: Block) -> str:
    if block.type.endswith("text"):
        return block.text
    if block.type == "refusal":
        return block.refusal
    if block.type == "tool_reference":  # The result of a search for tools. The model has seen them all.
        return f"The tool {block.tool_name} is ready to call."
    raise InvalidRequestError(f"{field}: a part of type {quote(block.type)} is not supported; these workers take text")
