"""The chat that vLLM is likely to make of a request. It is a guess, which counts only once a server has borne it out.

Each function raises InvalidRequestError or msgspec.ValidationError for what it cannot render, such as an image.
A request's messages and tools are each read by themselves, so that a later turn need not read them again.
"""

import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from warmroute_proto.errors import InvalidRequestError, quote
from warmroute_proto.link.outline import BILLING_LINE
from warmroute_proto.replies import ToolCall
from warmroute_router.apis.bodies import chat_of, message_of
from warmroute_router.apis.known_items import read_each
from warmroute_router.repeats import Repeated, as_repeated
from warmroute_router.request import INSTRUCTION_ROLES, Chat, Message

Fields = dict[str, Any]


class _Block(msgspec.Struct):
    """A part of a message, or an item of a response's input. Each type uses a few of the fields."""

    type: str = "message"
    role: str = ""
    content: "str | list[_Block] | None" = None
    text: str = ""
    thinking: str = ""
    id: str | None = None
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    call_id: str = ""
    arguments: str = ""
    output: "str | list[_Block]" = ""


class _Function(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: Fields | None = None
    input_schema: Fields | None = None
    strict: bool | None = None

    def to_tool(self) -> Fields:
        """With the keys that vLLM hands to a template, in its order."""
        schema = self.input_schema if self.parameters is None else self.parameters
        function = Repeated(name=self.name, description=self.description, parameters=schema)
        if self.strict is not None:
            function["strict"] = self.strict
        return Repeated(type="function", function=function)


class _Tool(msgspec.Struct):
    function: _Function


class _Effort(msgspec.Struct):
    effort: str | None = None


class _CompletionBody(msgspec.Struct):
    messages: list[Any]
    tools: list[Any] = []


class _ResponsesBody(msgspec.Struct):
    input: str | list[Any]
    instructions: str = ""
    tools: list[Any] = []
    reasoning: _Effort = msgspec.field(default_factory=_Effort)
    chat_template_kwargs: Fields = {}


class _MessagesBody(msgspec.Struct):
    messages: list[Any]
    system: str | list[Any] = ""
    tools: list[Any] = []
    output_config: _Effort = msgspec.field(default_factory=_Effort)
    thinking: Fields = {}
    chat_template_kwargs: Fields = {}


class _InputItem(NamedTuple):
    message: Message
    part: Literal["content", "reasoning", "tool_calls"] | None = None
    """Which part of an assistant's turn it gives, if any."""


def chat_of_completion(fields: Fields) -> Chat:
    body = msgspec.convert(fields, _CompletionBody)
    settings = chat_of({**fields, "messages": [], "tools": [], "tool_choice": "auto"})
    messages = list(read_each(_read_chat_message, body.messages))
    tools = list(read_each(_read_chat_tool, body.tools))
    template_kwargs = _with_effort(settings.template_kwargs, settings.reasoning_effort)
    return replace(settings, messages=messages, tools=tools, template_kwargs=template_kwargs, reasoning_effort="")


def chat_of_response(fields: Fields) -> Chat:
    """Reasoning, text and calls that follow one another are one turn of the assistant."""
    body = msgspec.convert(fields, _ResponsesBody)
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    messages = [Message("system", body.instructions)] if body.instructions else []
    turn_parts: set[str] = set()
    for message, part in read_each(_read_input_item, items):
        if part == "tool_calls" and turn_parts:
            messages[-1] = replace(messages[-1], tool_calls=[*messages[-1].tool_calls, *message.tool_calls])
        elif part and turn_parts and part not in turn_parts:
            messages[-1] = replace(messages[-1], **{part: getattr(message, part)})
        else:
            messages.append(message)
            turn_parts.clear()
        if part:
            turn_parts.add(part)
    return _chat(messages, body.tools, body.reasoning.effort, body.chat_template_kwargs)


def chat_of_message(fields: Fields) -> Chat:
    body = msgspec.convert(fields, _MessagesBody)
    turns = [{"role": "system", "content": body.system}, *body.messages]
    messages = [message for own in read_each(_read_turn, turns) for message in own]
    effort = "none" if body.thinking.get("type") == "disabled" else body.output_config.effort
    return _chat(messages, body.tools, effort, body.chat_template_kwargs)


def with_instructions_first(chat: Chat) -> Chat:
    """As one system message. vLLM does that for a template which takes no other, and agents send several."""
    texts = [message.content for message in chat.messages if message.role in INSTRUCTION_ROLES]
    if len(texts) < 2:
        raise InvalidRequestError("it has no instructions to gather", field="messages")
    others = [message for message in chat.messages if message.role not in INSTRUCTION_ROLES]
    return replace(chat, messages=[Message("system", "\n\n".join(texts)), *others])


def _chat(messages: list[Message], functions: list[Any], effort: str | None, template_kwargs: Fields) -> Chat:
    tools = [tool for tool in read_each(_read_function, functions) if tool]
    return Chat(messages, tools, template_kwargs=_with_effort(template_kwargs, effort))


def _with_effort(template_kwargs: Mapping[str, Any], effort: str | None) -> Mapping[str, Any]:
    """vLLM hands an effort to every template, whereas our own workers refuse one that the template lacks."""
    if not effort:
        return template_kwargs
    return {"enable_thinking": effort != "none", **template_kwargs, "reasoning_effort": effort}


def _read_chat_tool(item: object) -> Fields:
    return msgspec.convert(item, _Tool).function.to_tool()


def _read_function(item: object) -> Fields | None:
    """None for a tool without a name, such as a web search, which is the server's own affair."""
    if isinstance(item, dict) and "name" not in item:
        return None
    return msgspec.convert(item, _Function).to_tool()


def _read_chat_message(item: object) -> Message:
    message = message_of(item)
    return replace(message, tool_calls=list(map(as_repeated, message.tool_calls))) if message.tool_calls else message


def _read_input_item(item: object) -> _InputItem:
    block = msgspec.convert(item, _Block)
    match block.type:
        case "message":
            message = Message(block.role, _text_of(block.content))
            return _InputItem(message, "content" if block.role == "assistant" else None)
        case "reasoning":
            return _InputItem(Message("assistant", reasoning=_text_of(block.content)), "reasoning")
        case "function_call":
            call = as_repeated(ToolCall(block.call_id, block.name, block.arguments, 0))
            return _InputItem(Message("assistant", tool_calls=[call]), "tool_calls")
        case "function_call_output":
            return _InputItem(Message("tool", _text_of(block.output), tool_call_id=block.call_id))
        case other:
            raise InvalidRequestError(f"an item of type {quote(other)} cannot be rendered", field="input")


def _read_turn(item: object) -> list[Message]:
    turn = msgspec.convert(item, _Block)
    if turn.role != "system":
        return _split_turn(turn)
    text = "".join(block.text for block in _blocks(turn) if not block.text.startswith(BILLING_LINE))
    return [Message("system", text)] if text else []


def _split_turn(turn: _Block) -> list[Message]:
    """Tool results become messages of their own, ahead of the rest."""
    results = []
    texts = []
    calls: list[ToolCall] = []
    reasoning = ""
    for block in _blocks(turn):
        match block.type:
            case "tool_result":
                results.append(Message("tool", _text_of(block.content), tool_call_id=block.tool_use_id))
            case "tool_use":
                calls.append(as_repeated(ToolCall(block.id or "", block.name, json.dumps(block.input), len(calls))))
            case "thinking" | "redacted_thinking":
                reasoning += block.thinking
            case _:
                texts.append(block)
    rest = Message(turn.role, _text_of(texts), reasoning=reasoning, tool_calls=calls)
    return [*results, rest] if texts or not results else results


def _blocks(message: _Block) -> list[_Block]:
    return [_Block("text", text=message.content)] if isinstance(message.content, str) else message.content or []


def _text_of(content: str | list[_Block] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    if other := next((block.type for block in content if not block.type.endswith("text")), None):
        raise InvalidRequestError(f"a part of type {quote(other)} cannot be rendered", field="content")
    return "\n".join(block.text for block in content)
