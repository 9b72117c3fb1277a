"""Fits a valid chat to a template that would refuse it, or drop a part of it without a word.

What a template can take is tried at start, not guessed. But for `gather_calls`, a chat that it takes is left as it is.
No change moves a message ahead of an earlier turn, so a cached prefix holds as far as the template lets it.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from warmroute_router.chat.jinja import Entry
from warmroute_router.request import INSTRUCTION_ROLES

Render = Callable[[list[Entry], list[Any] | None], str]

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
    text_with_open_calls: bool
    """In a turn that no answer has ended yet. gpt-oss shows such text as a thought, and only until then."""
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
        text_with_open_calls=shows("user", "caller", calls=1, with_text=True),
        user_after_result=shows("user", "caller", "user", calls=1),
        bare_tools=all(shows("user", calls=1, function=function) for function in bare_functions),
    )


def gather_calls(entries: list[Entry]) -> list[Entry]:
    """Make one message of an assistant's calls and all that it says before their results, which follow in order.

    Few templates print a call's id, so only the order tells a model which result is which.
    """
    gathered: list[Entry] = []
    for is_result, group in groupby(entries, lambda entry: entry["role"] == "tool"):
        run = list(group)
        if is_result:
            first = len(gathered)
            while first and gathered[first - 1]["role"] == "assistant":
                first -= 1
            first = next((at for at in range(first, len(gathered)) if "tool_calls" in gathered[at]), len(gathered))
            if turn := gathered[first:]:
                gathered[first:] = [_merge(turn)]
                order = {call["id"]: number for number, call in enumerate(gathered[-1]["tool_calls"])}
                run.sort(key=lambda result: order.get(result.get("tool_call_id", ""), len(order)))
        gathered += run
    return gathered


def fit_entries(entries: list[Entry], can: Abilities) -> list[Entry]:
    """Past calls must be spelt out already, if the template shows none."""
    if not (can.instruction and can.later_instructions and can.no_user):
        entries = _fit_instructions(entries, can)
    if not can.empty_answer:
        entries = [entry for entry in entries[:-1] if not _is_empty_answer(entry)] + entries[-1:]
    if can.calls and not can.text_with_calls:
        entries = list(_part_text_from_calls(entries, can))
    if can.calls and not can.several_calls:
        entries = list(_split_calls(entries))
    if can.calls and not can.user_after_result:
        entries = _join(entries, lambda first, second: (first["role"], second["role"]) == ("tool", "user"))
    if not can.repeated_roles:
        entries = _join(entries, lambda first, second: first["role"] == second["role"] != "tool")
    first = _count_leading_instructions(entries)
    lacks_user = not can.no_user and all(entry["role"] != "user" for entry in entries)
    if first < len(entries) and entries[first]["role"] == "assistant" and (lacks_user or not can.assistant_first):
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
    count = _count_leading_instructions(entries)
    leading, rest = entries[:count], entries[count:]
    if not can.later_instructions:
        leading = _join(leading, lambda *_: True)
        rest = [entry | {"role": "user"} if entry["role"] in INSTRUCTION_ROLES else entry for entry in rest]
    if not can.instruction or not (rest or can.no_user):
        leading = [entry | {"role": "user"} for entry in leading]
    return leading + rest


def _count_leading_instructions(entries: list[Entry]) -> int:
    return next((place for place, entry in enumerate(entries) if entry["role"] not in INSTRUCTION_ROLES), len(entries))


def _is_empty_answer(entry: Entry) -> bool:
    return entry["role"] == "assistant" and not entry["content"] and "tool_calls" not in entry


def _part_text_from_calls(entries: list[Entry], can: Abilities) -> Iterator[Entry]:
    """The text gets a message of its own. In an open turn, that could end the turn and so hide its reasoning."""
    answers = [at for at, entry in enumerate(entries) if entry["role"] == "assistant" and "tool_calls" not in entry]
    last_answer = max(answers, default=-1)
    for place, entry in enumerate(entries):
        if "tool_calls" not in entry or not entry["content"]:
            yield entry
        elif can.text_with_open_calls and place > last_answer:
            text = _join_texts([entry.get("reasoning_content"), entry["content"]])
            yield {"role": "assistant", "content": text, "tool_calls": entry["tool_calls"]}
        else:
            yield {"role": "assistant", "content": entry["content"]}
            yield entry | {"content": ""}


def _split_calls(entries: list[Entry]) -> Iterator[Entry]:
    """Each call gets a message of its own, followed by its result."""
    place = 0
    while place < len(entries):
        entry = entries[place]
        place += 1
        if "tool_calls" not in entry:
            yield entry
        calls = entry.get("tool_calls", [])
        ids = {call["id"] for call in calls}
        for call in calls:
            yield entry | {"tool_calls": [call]}
            entry = {"role": "assistant", "content": ""}
            if place < len(entries) and entries[place]["role"] == "tool":
                answered = entries[place].get("tool_call_id", "")
                if answered == call["id"] or answered not in ids:
                    yield entries[place]
                    place += 1


def _join(entries: list[Entry], belong_together: Callable[[Entry, Entry], bool]) -> list[Entry]:
    runs: list[list[Entry]] = []
    for entry in entries:
        if runs and belong_together(runs[-1][0], entry):
            runs[-1].append(entry)
        else:
            runs.append([entry])
    return list(map(_merge, runs))


def _merge(run: list[Entry]) -> Entry:
    """With the first one's role."""
    if len(run) == 1:
        return run[0]
    parts = {
        "reasoning_content": _join_texts([entry.get("reasoning_content") for entry in run]),
        "tool_calls": [call for entry in run for call in entry.get("tool_calls", ())],
    }
    content = _join_texts([entry["content"] for entry in run])
    return run[0] | {"content": content} | {key: value for key, value in parts.items() if value}


def _join_texts(texts: list[str | None]) -> str:
    return "\n\n".join(filter(None, texts))
