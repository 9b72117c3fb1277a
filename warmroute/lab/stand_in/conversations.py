"""The messages and tools that vLLM hands to a chat template, for each of its APIs.

This follows vLLM, and shares nothing with the router, so that a test can find the two apart. Each function raises
LookupError, TypeError, AttributeError or ValueError for a body that vLLM would refuse.
"""

import hashlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

Json = dict[str, Any]

_IMAGE_TYPES = ("image", "image_url", "input_image")
_BILLING_LINE = "x-anthropic-billing-header"


class Conversation(NamedTuple):
    messages: list[Json]
    tools: list[Json]
    effort: str | None = None


def read_chat(fields: Json) -> Conversation:
    messages = []
    for given in fields["messages"]:
        message = _message(
            given["role"], given.get("content"), given.get("reasoning") or given.get("reasoning_content")
        )
        message |= {name: given[name] for name in ("name", "tool_call_id") if given.get(name)}
        for call in given.get("tool_calls") or ():
            _add_call(message, call.get("id"), call["function"]["name"], call["function"].get("arguments"))
        messages.append(message)
    tools = [_tool(tool["function"]) for tool in fields.get("tools", ())]
    return Conversation(messages, tools, fields.get("reasoning_effort"))


def read_response(fields: Json) -> Conversation:
    messages = [_message("system", fields["instructions"])] if fields.get("instructions") else []
    given = fields["input"]
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
        _add_item(messages, item)
    tools = list(_functions(fields.get("tools", ())))
    return Conversation(messages, tools, fields.get("reasoning", {}).get("effort"))


def read_message(fields: Json) -> Conversation:
    messages: list[Json] = []
    for turn in [{"role": "system", "content": fields.get("system", "")}, *fields["messages"]]:
        content = turn["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if turn["role"] != "system":
            messages += _split_turn(turn["role"], blocks)
        elif text := "".join(block["text"] for block in blocks if not block["text"].startswith(_BILLING_LINE)):
            messages.append(_message("system", text))
    tools = [_tool({**tool, "parameters": tool.get("input_schema")}) for tool in fields.get("tools", ())]
    return Conversation(messages, tools, fields.get("output_config", {}).get("effort"))


def _add_item(messages: list[Json], item: Json) -> None:
    """Reasoning, text and calls that follow one another are one message."""
    kind = item.get("type", "message")
    if kind == "function_call_output":
        messages.append(_message("tool", item["output"]) | {"tool_call_id": item["call_id"]})
        return
    if kind == "message" and item["role"] != "assistant":
        messages.append(_message(item["role"], item["content"]))
        return
    part = {"function_call": None, "reasoning": "reasoning_content", "message": "content"}[kind]
    if not messages or messages[-1]["role"] != "assistant" or (part and messages[-1].get(part)):
        messages.append(_message("assistant", ""))
    if part is None:
        name = "__".join(filter(None, (item.get("namespace"), item["name"])))
        _add_call(messages[-1], item["call_id"], name, item["arguments"])
    elif text := _text(item.get("content")):
        messages[-1][part] = text


def _functions(tools: list[Json]) -> Iterator[Json]:
    for tool in tools:
        if tool["type"] == "function":
            yield _tool(tool)
        elif tool["type"] == "namespace":
            yield from (_tool({**inner, "name": f"{tool['name']}__{inner['name']}"}) for inner in tool["tools"])


def _split_turn(role: str, blocks: list[Json]) -> Iterator[Json]:
    results = [block for block in blocks if block["type"] == "tool_result"]
    for result in results:
        yield _message("tool", result.get("content")) | {"tool_call_id": result["tool_use_id"]}
    parts = [block for block in blocks if block["type"] in ("text", *_IMAGE_TYPES)]
    message = _message(role, parts, "".join(block.get("thinking", "") for block in blocks))
    for block in blocks:
        if block["type"] == "tool_use":
            _add_call(message, block.get("id"), block["name"], block.get("input"))
    if parts or not results:
        yield message


def _message(role: str, content: str | list[Json] | None, reasoning: str | None = None) -> Json:
    return {"role": role, "content": _text(content)} | ({"reasoning_content": reasoning} if reasoning else {})


def _add_call(message: Json, call_id: str | None, name: str, arguments: object) -> None:
    parsed = json.loads(arguments) if isinstance(arguments, str) and arguments else arguments or {}
    call = {"id": call_id or "", "type": "function", "function": {"name": name, "arguments": parsed}}
    message.setdefault("tool_calls", []).append(call)


def _tool(given: Json) -> Json:
    function = {"name": given["name"], "description": given.get("description"), "parameters": given.get("parameters")}
    function |= {name: given[name] for name in ("strict", "defer_loading") if given.get(name) is not None}
    return {"type": "function", "function": function}


def _text(content: str | list[Json] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    return "\n".join(_describe_image(part) if part["type"] in _IMAGE_TYPES else part["text"] for part in content)


def _describe_image(part: Json) -> str:
    return f"<image {hashlib.sha256(json.dumps(part).encode()).hexdigest()}>"
