"""Fits a valid chat to a template that would refuse it, or drop a part of it without a word.

What a template can take is tried at start, not guessed. A chat that it takes is left exactly as it is. Each change
looks only at a message and those before it, so that a conversation's next turn still begins with the last one.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from warmroute_router.chat.jinja import Entry

Render = Callable[[list[Entry], list[Any] | None], str]

_INSTRUCTIONS = ("system", "developer")
_NO_PARAMETERS = {"type": "object", "properties": {}}
_FUNCTION = {"name": "f", "description": "", "parameters": _NO_PARAMETERS}
_NUMBERED = {"type": "object", "properties": {"n": {"type": "integer", "enum": [1], "default": 1}}}


@dataclass(frozen=True)
class Abilities:
    """Each says whether a template shows all of such a chat."""

    instruction: bool
    later_instructions: bool
    no_user: bool
    assistant_first: bool
    repeated_roles: bool
    empty_answer: bool
    calls: bool
    several_calls: bool
    text_with_calls: bool
    user_after_result: bool
    bare_tools: bool
    """Such as have no description, or a number for a default."""


def try_abilities(render: Render, instruction_roles: set[str], *, has_tools: bool) -> Abilities:
    def shows(*roles: str, calls: int = 0, with_text: bool = False, function: Entry = _FUNCTION) -> bool:
        """The role "caller" is an assistant that makes `calls` calls, each followed by its result."""
        entries: list[Entry] = []
        words = []
        for place, role in enumerate(roles):
            text = "" if role == "silent" or (role == "caller" and not with_text) else f"probed_text_{place}"
            entries.append({"role": "assistant" if role in ("caller", "silent") else role, "content": text})
            words += [text] if place or not calls else []
            if role == "caller":
                names = {f"12345678{number}": f"probed_function_{number}" for number in range(calls)}
                entries[-1]["tool_calls"] = [
                    {"id": key, "type": "function", "function": {"name": name, "arguments": {}}}
                    for key, name in names.items()
                ]
                entries += [{"role": "tool", "content": "done", "tool_call_id": key} for key in names]
                words += names.values()
        try:
            text = render(entries, [{"type": "function", "function": function}] if calls or has_tools else None)
        except Exception:
            return False
        return all(word in text for word in words)

    shows_calls = shows("user", "caller", calls=1)
    bare_functions = ({"name": "f"}, {"name": "f", "description": None, "parameters": _NUMBERED})
    return Abilities(
        instruction=shows("system", "user"),
        later_instructions=all(shows("system", role, "user", "assistant", role, "user") for role in instruction_roles),
        no_user=shows("system"),
        assistant_first=shows("assistant", "user")
        and (shows("caller", "assistant", "user", calls=1) or not shows_calls),
        repeated_roles=shows("user", "user", "assistant", "assistant", "user"),
        empty_answer=shows("user", "silent", "user"),
        calls=shows_calls,
        several_calls=shows("user", "caller", calls=2),
        text_with_calls=shows("user", "caller", "assistant", "user", calls=1, with_text=True),
        user_after_result=shows("user", "caller", "user", calls=1),
        bare_tools=all(shows("user", calls=1, function=function) for function in bare_functions),
    )


def fit_entries(entries: list[Entry], can: Abilities) -> list[Entry]:
    """Past calls must be spelt out already, if the template shows none."""
    if not (can.instruction and can.later_instructions and can.no_user):
        entries = _fit_instructions(entries, can)
    if not can.empty_answer:
        entries = [entry for entry in entries[:-1] if not _is_empty_answer(entry)] + entries[-1:]
    if can.calls and not (can.several_calls and can.text_with_calls):
        entries = list(_split_calls(entries, can))
    if can.calls and not can.user_after_result:
        entries = _join(entries, lambda first, second: (first["role"], second["role"]) == ("tool", "user"))
    if not can.repeated_roles:
        entries = _join(entries, lambda first, second: first["role"] == second["role"] != "tool")
    first = next((place for place, entry in enumerate(entries) if entry["role"] not in _INSTRUCTIONS), 0)
    lacks_user = not can.no_user and all(entry["role"] != "user" for entry in entries)
    if entries[first]["role"] == "assistant" and (lacks_user or not can.assistant_first):
        entries = [*entries[:first], {"role": "user", "content": ""}, *entries[first:]]
    return entries


def fit_tool(tool: Entry) -> Entry:
    """For a template without `bare_tools`, which joins these values to text. It quotes other defaults itself."""
    function = tool["function"]
    parameters = function.get("parameters") or _NO_PARAMETERS
    if isinstance(properties := parameters.get("properties"), dict):
        parameters = parameters | {"properties": {key: _with_text_default(own) for key, own in properties.items()}}
    return tool | {"function": function | {"description": function.get("description") or "", "parameters": parameters}}


def _with_text_default(schema: Any) -> Any:
    if (
        isinstance(schema, dict)
        and schema.keys() & {"enum", "oneOf"}
        and not isinstance(schema.get("default", ""), str)
    ):
        return schema | {"default": json.dumps(schema["default"])}
    return schema


def _fit_instructions(entries: list[Entry], can: Abilities) -> list[Entry]:
    """Those at the start become one. A later one is said by the user, since moving it would change the prefix."""
    count = next((place for place, entry in enumerate(entries) if entry["role"] not in _INSTRUCTIONS), len(entries))
    leading, rest = entries[:count], entries[count:]
    if not can.later_instructions:
        leading = _join(leading, lambda *_: True)
        rest = [entry | {"role": "user"} if entry["role"] in _INSTRUCTIONS else entry for entry in rest]
    if not can.instruction or not (rest or can.no_user):
        leading = [entry | {"role": "user"} for entry in leading]
    return leading + rest


def _is_empty_answer(entry: Entry) -> bool:
    return entry["role"] == "assistant" and not entry["content"] and "tool_calls" not in entry


def _split_calls(entries: list[Entry], can: Abilities) -> Iterator[Entry]:
    """Text gets a message of its own, and so does each call, followed by its result."""
    place = 0
    while place < len(entries):
        entry = entries[place]
        place += 1
        if "tool_calls" not in entry:
            yield entry
            continue
        if entry["content"] and not can.text_with_calls:
            yield {"role": "assistant", "content": entry["content"]}
            entry = entry | {"content": ""}
        if can.several_calls:
            yield entry
            continue
        results: dict[str, list[Entry]] = {call["id"]: [] for call in entry["tool_calls"]}
        while place < len(entries) and entries[place]["role"] == "tool":
            results.setdefault(entries[place].get("tool_call_id", ""), []).append(entries[place])
            place += 1
        for call in entry["tool_calls"]:
            yield entry | {"tool_calls": [call]}
            yield from results[call["id"]][:1]
            del results[call["id"]][:1]
            entry = {"role": "assistant", "content": ""}
        yield from (result for left in results.values() for result in left)


def _join(entries: list[Entry], belong_together: Callable[[Entry, Entry], bool]) -> list[Entry]:
    runs: list[list[Entry]] = []
    for entry in entries:
        if runs and "tool_calls" not in runs[-1][-1] and belong_together(runs[-1][0], entry):
            runs[-1].append(entry)
        else:
            runs.append([entry])
    return [
        run[-1] | run[0] | {"content": "\n\n".join(entry["content"] for entry in run if entry["content"])}
        if len(run) > 1
        else run[0]
        for run in runs
    ]
