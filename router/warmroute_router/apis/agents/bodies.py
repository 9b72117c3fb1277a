"""The bodies of Responses and Messages requests as typed models, and the `Request` that each stands for."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec

from warmroute_proto.errors import InvalidRequestError, quote
from warmroute_router.apis.agents.conversations import Block, flat_name, messages_of_input, messages_of_turns
from warmroute_router.apis.bodies import FormatType, GenerationBody, schema_of
from warmroute_router.request import Chat, Request

Fields = dict[str, Any]

_WEB_SEARCH = "web_search"
"""Codex offers this tool, which a server would have to run, in every request. The model is not told of it."""


class _Tool(msgspec.Struct):
    type: str | None = None
    name: str = ""
    description: str | None = None
    parameters: Fields | None = None
    input_schema: Fields | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    tools: "list[_Tool]" = []

    def to_function(self, field: str, namespace: str | None = None) -> Fields:
        if not self.name:
            raise InvalidRequestError("a tool needs a name", field=f"{field}.name")
        function = {
            "name": flat_name(namespace, self.name),
            "description": self.description,
            "parameters": self.parameters or self.input_schema,
            "strict": self.strict,
        }
        return {"type": "function", "function": {key: value for key, value in function.items() if value}}


class _Choice(msgspec.Struct):
    type: str
    name: str = ""
    namespace: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Format(msgspec.Struct):
    type: FormatType
    schema: Fields | None = None

    def to_schema(self, field: str) -> Fields | None:
        return schema_of(self.type, self.schema, field)


class _Settings(msgspec.Struct):
    """What the two APIs nest under `reasoning`, `text`, `thinking` and `output_config`."""

    type: str | None = None
    effort: str | None = None
    format: _Format | None = None


class _AgentBody(GenerationBody, kw_only=True):
    tools: list[_Tool] = msgspec.field(default_factory=list)
    chat_template_kwargs: Fields = msgspec.field(default_factory=dict)

    def _request(self, chat: Chat, **options: Any) -> Request:
        if self.n not in (None, 1):
            raise InvalidRequestError("this API has one answer for each request", field="n")
        given = {name: value for name, value in options.items() if value is not None}
        return Request([chat], self._options(**given), self.model, self.cache_salt, priority=self.priority)


class ResponsesBody(_AgentBody, kw_only=True):
    input: str | list[Block]
    instructions: str = ""
    tool_choice: str | _Choice = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = None
    reasoning: _Settings = msgspec.field(default_factory=_Settings)
    text: _Settings = msgspec.field(default_factory=_Settings)
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: Any = None
    top_logprobs: Any = None

    def to_request(self) -> Request:
        for name in ("previous_response_id", "conversation", "prompt", "background"):
            if getattr(self, name):
                raise InvalidRequestError("not supported, since nothing is stored; send the whole input", field=name)
        if self.top_logprobs:
            raise InvalidRequestError("not supported here; use /v1/chat/completions", field="top_logprobs")
        choice = self.tool_choice
        if isinstance(choice, _Choice) and not (choice.type == "function" and choice.name):
            raise InvalidRequestError("name a function, or give auto, none or required", field="tool_choice")
        chat = Chat(
            messages_of_input(self.instructions, self.input),
            tools=[tool.to_function(field, namespace) for field, namespace, tool in self._functions()],
            tool_choice=choice if isinstance(choice, str) else "required",
            tool_name="" if isinstance(choice, str) else flat_name(choice.namespace, choice.name),
            parallel_tool_calls=self.parallel_tool_calls,
            template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort or "",
            effort_is_hint=True,
        )
        schema = self.text.format and self.text.format.to_schema("text.format")
        return self._request(chat, max_tokens=self.max_output_tokens, json_schema=schema)

    def name_tools(self) -> dict[str, Fields]:
        """By the name that the model sees, the fields that name a tool in a call."""
        return {
            flat_name(namespace, tool.name): {"name": tool.name, "namespace": namespace}
            for _, namespace, tool in self._functions()
            if namespace
        }

    def _functions(self) -> Iterator[tuple[str, str | None, _Tool]]:
        for number, outer in enumerate(self.tools):
            is_namespace = outer.type == "namespace"
            for inner_number, tool in enumerate(outer.tools if is_namespace else [outer]):
                field = f"tools[{number}].tools[{inner_number}]" if is_namespace else f"tools[{number}]"
                if tool.type == "function":
                    yield field, outer.name if is_namespace else None, tool
                elif not (tool.type or "").startswith(_WEB_SEARCH):
                    raise InvalidRequestError(
                        f"{quote(str(tool.type))} is not supported; use functions", field=f"{field}.type"
                    )


class MessagesBody(_AgentBody, kw_only=True):
    messages: list[Block]
    system: str | list[Block] = ""
    tool_choice: _Choice = msgspec.field(default_factory=lambda: _Choice("auto"))
    mcp_servers: Any = None
    stop_sequences: list[str] = msgspec.field(default_factory=list)
    thinking: _Settings = msgspec.field(default_factory=_Settings)
    output_config: _Settings = msgspec.field(default_factory=_Settings)

    def to_request(self) -> Request:
        choices = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
        choice = self.tool_choice
        if choice.type not in choices or (choice.type == "tool" and not choice.name):
            raise InvalidRequestError("its type is auto, none, any, or tool with a name", field="tool_choice")
        if self.mcp_servers:
            raise InvalidRequestError("not supported, since warmroute runs no tools", field="mcp_servers")
        shown, deferred = self._functions()
        loaded: dict[str, Fields] = {}

        def load_tool(name: str) -> str:
            """Its definition stands where it was loaded. In the list of tools it would change the whole prefix."""
            if name not in deferred:
                return f"The tool {name} is ready to call."
            loaded[name] = deferred[name]
            return f"This tool is now ready to call: {json.dumps(deferred[name], ensure_ascii=False)}"

        messages = messages_of_turns(self.system, self.messages, load_tool)
        last = messages[-1] if self.messages and messages else None
        if last is None:
            raise InvalidRequestError("give at least one message", field="messages")
        chat = Chat(
            messages,
            tools=[*shown, *loaded.values()],
            unlisted_tools=len(loaded),
            tool_choice=choices[choice.type],
            tool_name=choice.name if choice.type == "tool" else "",
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            template_kwargs=self.chat_template_kwargs,
            reasoning_effort="none" if self.thinking.type == "disabled" else self.output_config.effort or "",
            effort_is_hint=True,
            continue_final_message=last.role == "assistant" and bool(last.content) and not last.tool_calls,
        )
        schema = self.output_config.format and self.output_config.format.to_schema("output_config.format")
        return self._request(chat, stop=self.stop_sequences or None, json_schema=schema)

    def _functions(self) -> tuple[list[Fields], dict[str, Fields]]:
        """Those that the model sees from the start, and by name those that a search may load."""
        shown, deferred = [], {}
        for number, tool in enumerate(self.tools):
            if tool.type not in (None, "custom"):
                raise InvalidRequestError(
                    f"{quote(tool.type)} is not supported, since warmroute runs no tools", field=f"tools[{number}].type"
                )
            function = tool.to_function(f"tools[{number}]")
            if tool.defer_loading and tool.name != self.tool_choice.name:
                deferred[tool.name] = function
            else:
                shown.append(function)
        return shown, deferred
