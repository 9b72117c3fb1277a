"""Checks a chat's tools, and says which calls its answer may or must make."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from warmroute_proto.errors import InvalidRequestError, quote
from warmroute_router.request import Chat

MAX_TOOLS = 512

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_ANY_ARGUMENTS = {"type": "object"}


@dataclass(frozen=True)
class Tool:
    name: str
    schema: Mapping[str, Any]
    """What a grammar should hold the arguments to."""
    field: str
    parameters: Mapping[str, Any]
    """As the caller gave them."""


@dataclass(frozen=True)
class ToolRules:
    tools: tuple[Tool, ...] = ()
    """Those that the answer may call."""
    must_call: bool = False
    may_repeat: bool = True
    is_strict: bool = False

    @property
    def needs_grammar(self) -> bool:
        return bool(self.tools) and (self.must_call or self.is_strict or not self.may_repeat)


def tool_rules(chat: Chat) -> ToolRules:
    """Raises InvalidRequestError, with the field as it stands in a `Chat`."""
    if chat.tool_choice not in ("auto", "none", "required"):
        raise InvalidRequestError(f"{quote(chat.tool_choice)} is not one of auto, none, required", field="tool_choice")
    if len(chat.tools) > MAX_TOOLS:
        raise InvalidRequestError(f"there are {len(chat.tools)}; the limit is {MAX_TOOLS}", field="tools")
    must_call = chat.tool_choice == "required" or bool(chat.tool_name)
    functions = [_function_of(number, tool) for number, tool in enumerate(chat.tools)]
    tools = tuple(
        Tool(
            function["name"],
            _schema_of(function, must_call),
            f"tools[{number}].function.parameters",
            function.get("parameters") or {},
        )
        for number, function in enumerate(functions)
        if chat.tool_choice != "none" and chat.tool_name in ("", function["name"])
    )
    if must_call and not tools:
        wanted = f"no tool named {quote(chat.tool_name)}" if chat.tool_name else "no tool"
        raise InvalidRequestError(f"there is {wanted} to call", field="tool_choice")
    is_strict = any(function.get("strict") for function in functions)
    return ToolRules(tools, must_call, chat.parallel_tool_calls and not chat.tool_name, is_strict)


def _function_of(number: int, tool: Mapping[str, Any]) -> Mapping[str, Any]:
    if tool.get("type") not in (None, "function"):
        raise InvalidRequestError("only function tools are supported", field=f"tools[{number}].type")
    function = tool.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise InvalidRequestError("a tool needs a name", field=f"tools[{number}].function.name")
    if not isinstance(function.get("parameters") or {}, dict):
        raise InvalidRequestError("must be a JSON schema", field=f"tools[{number}].function.parameters")
    return function


def _schema_of(function: Mapping[str, Any], must_call: bool) -> Mapping[str, Any]:
    if not must_call and not function.get("strict"):
        return _ANY_ARGUMENTS
    return {"type": "object", **function["parameters"]} if function.get("parameters") else _NO_ARGUMENTS
