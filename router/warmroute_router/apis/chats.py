"""The chat that vLLM is likely to make of a request. It serves placement only, so a wrong guess costs time at most.

Each function raises InvalidRequestError or msgspec.ValidationError for what it cannot render, such as an image.
"""

import json
from typing import Any

import msgspec

from warmroute_proto.errors import InvalidRequestError, quote
from warmroute_proto.link.outline import BILLING_LINE
from warmroute_router.apis.bodies import chat_of
from warmroute_router.request import Chat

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
        function = {"name": self.name, "description": self.description, "parameters": schema}
        return {"type": "function", "function": function | ({} if self.strict is None else {"strict": self.strict})}


class _Tool(msgspec.Struct):
    function: _Function


class _Effort(msgspec.Struct):
    effort: str | None = None


class _ResponsesBody(msgspec.Struct):
    input: str | list[_Block]
    instructions: str = ""
    tools: list[_Function] = []
    reasoning: _Effort = msgspec.field(default_factory=_Effort)
    chat_template_kwargs: Fields = {}


class _MessagesBody(msgspec.Struct):
    messages: list[_Block]
    system: str | list[_Block] = ""
    tools: list[_Function] = []
    output_config: _Effort = msgspec.field(default_factory=_Effort)
    chat_template_kwargs: Fields = {}


def chat_of_completion(fields: Fields) -> Chat:
    tools = [tool.function.to_tool() for tool in msgspec.convert(fields.get("tools", []), list[_Tool])]
    return chat_of({**fields, "tools": tools, "tool_choice": "auto"})


def chat_of_response(fields: Fields) -> Chat:
    body = msgspec.convert(fields, _ResponsesBody)
    messages: list[Fields] = [{"role": "system", "content": body.instructions}] if body.instructions else []
    for item in [_Block(role="user", content=body.input)] if isinstance(body.input, str) else body.input:
        match item.type:
            case "message" if item.role == "assistant":
                _open_turn(messages, "content")["content"] = _text_of(item.content)
            case "message":
                messages.append({"role": item.role, "content": _text_of(item.content)})
            case "reasoning":
                _open_turn(messages, "reasoning")["reasoning"] = _text_of(item.content)
            case "function_call":
                call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                _open_turn(messages).setdefault("tool_calls", []).append(call)
            case "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _text_of(item.output)})
            case other:
                raise InvalidRequestError(f"an item of type {quote(other)} cannot be rendered", field="input")
    return _chat(messages, body.tools, body.reasoning, body.chat_template_kwargs)


def chat_of_message(fields: Fields) -> Chat:
    body = msgspec.convert(fields, _MessagesBody)
    messages: list[Fields] = []
    for message in [_Block(role="system", content=body.system), *body.messages]:
        if message.role == "system":
            text = "".join(block.text for block in _blocks(message) if not block.text.startswith(BILLING_LINE))
            messages += [{"role": "system", "content": text}] if text else []
        else:
            messages += _split_message(message)
    return _chat(messages, body.tools, body.output_config, body.chat_template_kwargs)


def _split_message(message: _Block) -> list[Fields]:
    """Tool results become messages of their own, ahead of the rest."""
    results, texts, calls, reasoning = [], [], [], ""
    for block in _blocks(message):
        match block.type:
            case "tool_result":
                results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": _text_of(block.content)})
            case "tool_use":
                calls.append({"id": block.id, "function": {"name": block.name, "arguments": json.dumps(block.input)}})
            case "thinking" | "redacted_thinking":
                reasoning += block.thinking
            case _:
                texts.append(block)
    rest = {"role": message.role, "content": _text_of(texts), "tool_calls": calls, "reasoning": reasoning}
    return [*results, rest] if texts or not results else [*results]


def _chat(messages: list[Fields], functions: list[_Function], effort: _Effort, template_kwargs: Fields) -> Chat:
    tools = [function.to_tool() for function in functions]
    settings = {"reasoning_effort": effort.effort or "", "chat_template_kwargs": template_kwargs}
    return chat_of({"messages": messages, "tools": tools, **settings})


def _open_turn(messages: list[Fields], lacking: str = "") -> Fields:
    """Reasoning, text and calls that follow one another are one turn of the assistant."""
    if not messages or messages[-1]["role"] != "assistant" or lacking in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]


def _blocks(message: _Block) -> list[_Block]:
    return [_Block("text", text=message.content)] if isinstance(message.content, str) else message.content or []


def _text_of(content: str | list[_Block] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    if other := next((block.type for block in content if not block.type.endswith("text")), None):
        raise InvalidRequestError(f"a part of type {quote(other)} cannot be rendered", field="content")
    return "\n".join(block.text for block in content)
