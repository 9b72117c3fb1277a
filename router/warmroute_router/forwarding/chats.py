"""The chat that vLLM is likely to make of a request. It serves placement only, so a wrong guess costs time at most.

Each function raises InvalidRequestError or msgspec.ValidationError for what it cannot render, such as an image.
"""

from typing import Any

import msgspec

from warmroute_router.agents.conversations import Block, messages_of_input, messages_of_turns
from warmroute_router.openai.bodies import chat_of
from warmroute_router.request import Chat, Message

Fields = dict[str, Any]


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
    input: str | list[Block]
    instructions: str = ""
    tools: list[_Function] = []
    reasoning: _Effort = msgspec.field(default_factory=_Effort)
    chat_template_kwargs: Fields = {}


class _MessagesBody(msgspec.Struct):
    messages: list[Block]
    system: str | list[Block] = ""
    tools: list[_Function] = []
    output_config: _Effort = msgspec.field(default_factory=_Effort)
    chat_template_kwargs: Fields = {}


def chat_of_completion(fields: Fields) -> Chat:
    tools = [tool.function.to_tool() for tool in msgspec.convert(fields.get("tools", []), list[_Tool])]
    return chat_of({**fields, "tools": tools, "tool_choice": "auto"})


def chat_of_response(fields: Fields) -> Chat:
    body = msgspec.convert(fields, _ResponsesBody)
    messages = messages_of_input(body.instructions, body.input)
    return _chat(messages, body.tools, body.reasoning, body.chat_template_kwargs)


def chat_of_message(fields: Fields) -> Chat:
    body = msgspec.convert(fields, _MessagesBody)
    messages = messages_of_turns(body.system, body.messages, system_gap="")
    return _chat(messages, body.tools, body.output_config, body.chat_template_kwargs)


def _chat(messages: list[Message], functions: list[_Function], effort: _Effort, template_kwargs: Fields) -> Chat:
    tools = [function.to_tool() for function in functions]
    return Chat(messages, tools, template_kwargs=template_kwargs, reasoning_effort=effort.effort or "")
