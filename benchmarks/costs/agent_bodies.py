"""A turn as each API takes it. Responses follows Codex 0.177, and Messages follows Claude Code 2.1."""

import json
from typing import Any

from costs.conversations import Step, Turn

Json = dict[str, Any]

_CACHE_MARK = {"cache_control": {"type": "ephemeral"}}


def chat_fields(turn: Turn) -> Json:
    messages = [{"role": "system", "content": turn.agent.instructions}, {"role": "user", "content": turn.task}]
    functions = [
        {"name": tool.name, "description": tool.description, "parameters": tool.schema} for tool in turn.agent.tools
    ]
    return {
        "messages": messages + [message for step in turn.steps for message in _chat_messages(step)],
        "tools": [{"type": "function", "function": function} for function in functions],
        "tool_choice": "auto",
    }


def response_fields(turn: Turn) -> Json:
    items = [
        _input_message(turn.session_id, "developer", turn.agent.instructions),
        _input_message(turn.session_id, "user", turn.task),
    ]
    tools = [
        {"type": "function", "name": each.name, "description": each.description, "strict": False}
        | {"parameters": each.schema}
        for each in turn.agent.tools
    ]
    return {
        "input": items + [item for step in turn.steps for item in _response_items(step)],
        "tools": tools,
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": turn.session_id,
        "client_metadata": {"turn_id": turn.turn_id, "session_id": turn.session_id},
    }


def message_fields(turn: Turn) -> Json:
    """The billing line changes with every turn, and a cache mark moves to the newest message."""
    messages: list[Json] = [{"role": "user", "content": [{"type": "text", "text": turn.task}]}]
    messages += [message for step in turn.steps for message in _anthropic_messages(step)]
    messages[-1]["content"][-1] |= _CACHE_MARK
    billing = f"x-anthropic-billing-header: cc_version=2.1.358; cc_entrypoint=sdk-cli; cch={turn.turn_id[:5]};"
    return {
        "messages": messages,
        "system": [{"type": "text", "text": billing}, {"type": "text", "text": turn.agent.instructions, **_CACHE_MARK}],
        "tools": [
            {"name": tool.name, "description": tool.description, "input_schema": tool.schema}
            for tool in turn.agent.tools
        ],
        "metadata": {"user_id": turn.session_id},
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }


def _chat_messages(step: Step) -> list[Json]:
    call_id = f"call_{step.call_id}"
    function = {"name": step.tool, "arguments": json.dumps(step.arguments)}
    call = {"id": call_id, "type": "function", "function": function}
    return [
        {"role": "assistant", "content": step.remark, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": step.result},
    ]


def _input_message(session_id: str, role: str, text: str) -> Json:
    content = [{"type": "input_text", "text": text}]
    return {"type": "message", "id": f"msg_{role}_{session_id}", "role": role, "content": content}


def _response_items(step: Step) -> list[Json]:
    """The first two make one message."""
    call_id = f"call_{step.call_id}"
    content = [{"type": "output_text", "text": step.remark, "annotations": []}]
    call = {"name": step.tool, "arguments": json.dumps(step.arguments), "call_id": call_id}
    return [
        {"type": "message", "status": "completed", "id": f"msg_{step.call_id}", "role": "assistant"}
        | {"content": content},
        {"type": "function_call", "status": "completed", "id": f"fc_{step.call_id}", **call},
        {"type": "function_call_output", "id": f"fco_{step.call_id}", "call_id": call_id, "output": step.result},
    ]


def _anthropic_messages(step: Step) -> list[Json]:
    call_id = f"toolu_{step.call_id}"
    call = {"type": "tool_use", "id": call_id, "name": step.tool, "input": step.arguments}
    result = {"tool_use_id": call_id, "type": "tool_result", "content": step.result, "is_error": False}
    return [
        {"role": "assistant", "content": [{"type": "text", "text": step.remark}, call]},
        {"role": "user", "content": [result]},
    ]
