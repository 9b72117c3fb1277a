"""Renders a chat with the model's own template.

Errors name their field as it stands in a `Chat`.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from warmroute_host.checkpoint import Checkpoint
from warmroute_proto.errors import InvalidRequestError, one_line, quote
from warmroute_proto.replies import ToolCall
from warmroute_router.chat.fitting import fit_entries, fit_tool, gather_calls, try_abilities
from warmroute_router.chat.jinja import Entry, Renderer
from warmroute_router.chat.printing import JsonPrinter
from warmroute_router.dialects import CALL_CLOSE, CALL_OPEN, CallFormat, Dialect, dialect_of, mentions
from warmroute_router.repeats import RepeatedCall
from warmroute_router.request import COMMON_ROLES, Chat, Message, Thinking

# These are arguments of the renderer. A caller who could set them could run a template of their own.
_RESERVED_KWARGS = {
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
    "conversations",
    "documents",
    "messages",
    "return_assistant_tokens_mask",
    "tools",
}

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_HARMONY_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
"""gpt-oss's template prints any word, but the model knows only three."""

_NINE_CHARACTER_IDS = re.compile(r"id\s*\|\s*length\s*!=\s*9")
"""Mistral's templates refuse a call's id of any other length."""

_TOOL_INSTRUCTIONS = (
    "You can call these functions:\n{tools}\n\n"
    f'To call one, write {CALL_OPEN}\n{{{{"name": NAME, "arguments": JSON_OBJECT}}}}\n{CALL_CLOSE}'
)


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint, added_tokens: Mapping[str, int]) -> None:
        self._sources = checkpoint.chat_templates()
        self._special_tokens = checkpoint.special_tokens()
        self._dialects = {source: dialect_of(source) for source in self._sources.values()}
        self._can_think = any(
            dialect.think_close in added_tokens or dialect.think_close in source
            for source, dialect in self._dialects.items()
        )
        self._printer = JsonPrinter()
        if self._sources:
            self._renderer = Renderer(self._printer)
        self._sources_with_short_ids = set(filter(_NINE_CHARACTER_IDS.search, self._sources.values()))
        self._plain_roles = {  # Those that a template gets as they are.
            source: {role for role in COMMON_ROLES if _with_known_role(source, 0, Message(role)).role == role}
            for source in self._sources.values()
        }
        self._abilities = {
            (source, has_tools): try_abilities(
                partial(self._probe, source), {"system", "developer"} & roles, has_tools=has_tools
            )
            for source, roles in self._plain_roles.items()
            for has_tools in (False, True)
        }
        self._efforts = {source: self._try_efforts(source) for source in self._sources.values()}

    def dialect(self, chat: Chat) -> Dialect:
        return self._dialects[self._source_for(chat)]

    def thinking_after(self, chat: Chat, prompt: str) -> Thinking:
        dialect, ending = self.dialect(chat), prompt[-64:].rstrip()
        if dialect.calls is CallFormat.HARMONY:
            return Thinking.NEVER if chat.continue_final_message else Thinking.MAYBE
        if not self._can_think or ending.endswith(dialect.think_close):
            return Thinking.NEVER
        return Thinking.OPENED if ending.endswith(dialect.think_open) else Thinking.MAYBE

    def render(self, chat: Chat, *, fits: bool = True) -> str:
        """Without `fits`, a template may refuse or drop a part of the chat, as it would on another server."""
        source = self._source_for(chat)
        if not chat.messages:
            raise InvalidRequestError("give at least one message", field="messages")
        messages = chat.messages
        if not self._plain_roles[source].issuperset(map(attrgetter("role"), messages)):
            messages = [_with_known_role(source, number, message) for number, message in enumerate(messages)]
        listed = chat.tools[: len(chat.tools) - chat.unlisted_tools]
        tools = [tool if isinstance(tool, dict) else dict(tool) for tool in listed]
        if source in self._sources_with_short_ids:
            messages = [_with_short_ids(message) for message in messages]
        entries = [_as_entry(number, message, fits) for number, message in enumerate(messages)]
        can = self._abilities[source, bool(tools)]
        if fits and any(map(attrgetter("tool_calls"), messages)):
            entries = gather_calls(entries)
        if not can.calls:
            entries = [_spell_out_calls(entry, self._printer) for entry in entries]
        if tools and not mentions(source, "tools"):
            entries = _with_tool_instructions(entries, tools, self._printer)
        if fits:
            entries = fit_entries(entries, can)
            tools = tools if can.bare_tools else list(map(fit_tool, tools))
        opens_answer = chat.add_generation_prompt and not chat.continue_final_message
        names = {**self._special_tokens, **self._kwargs_for(source, chat), "add_generation_prompt": opens_answer}
        try:
            return self._renderer.render(source, entries, tools or None, names, continues=chat.continue_final_message)
        except Exception as error:  # Templates refuse by raising, and trip over shapes that they do not expect.
            raise InvalidRequestError(f"the chat template failed: {one_line(error)[:300]}", field="messages") from None

    def generation_prompt(self, chat: Chat, text: str) -> str:
        """The end of `text`, which `render` gave for `chat`, that opens the answer."""
        if not chat.add_generation_prompt or chat.continue_final_message:
            return ""
        without = self.render(replace(chat, add_generation_prompt=False))
        # Some templates end such a chat in another way, as with an EOS.
        return text[bisect_left(range(1, len(without) + 1), True, key=lambda n: not text.startswith(without[:n])) :]

    def _probe(self, source: str, entries: list[Entry], tools: list[Any] | None, **kwargs: str) -> str:
        names = {**self._special_tokens, **kwargs, "add_generation_prompt": True}
        return self._renderer.render(source, entries, tools, names, continues=False)

    def _try_efforts(self, source: str) -> dict[str, str]:
        """For each hint that the template takes, what to give it."""
        efforts = {}
        for effort in _EFFORTS if mentions(source, "reasoning_effort") else ():
            with suppress(Exception):
                self._probe(source, [{"role": "user", "content": "a"}], None, reasoning_effort=effort)
                efforts[effort] = effort
        return efforts | _HARMONY_EFFORTS if self._dialects[source].calls is CallFormat.HARMONY else efforts

    def _source_for(self, chat: Chat) -> str:
        source = (self._sources.get("tool_use") if chat.tools else None) or self._sources.get("default")
        if source is None:
            raise InvalidRequestError("this model has no chat template; send a plain prompt", field="messages")
        return source

    def _kwargs_for(self, source: str, chat: Chat) -> dict[str, Any]:
        if reserved := _RESERVED_KWARGS.intersection(chat.template_kwargs):
            raise InvalidRequestError(f"{min(reserved)!r} cannot be set this way", field="chat_template_kwargs")
        kwargs: dict[str, Any] = {}
        effort, is_hint = chat.reasoning_effort, chat.effort_is_hint
        if is_hint and effort in self._efforts[source]:
            kwargs["reasoning_effort"] = self._efforts[source][effort]
        elif effort == "none" and effort not in self._efforts[source] and mentions(source, "enable_thinking"):
            kwargs["enable_thinking"] = False
        elif effort and not is_hint and mentions(source, "reasoning_effort"):
            kwargs["reasoning_effort"] = effort
        elif effort and not is_hint and self._can_think:
            raise InvalidRequestError(
                f"this model's template has no {quote(chat.reasoning_effort)}", field="reasoning_effort"
            )
        return {**kwargs, **chat.template_kwargs}


def _with_known_role(source: str, number: int, message: Message) -> Message:
    """A template may drop a role that it does not know without a word."""
    if any(f"{mark}{message.role}{mark}" in source for mark in "'\"") and message.role:
        return message
    if message.role not in COMMON_ROLES:
        raise InvalidRequestError(
            f"{quote(message.role)} is not one of {', '.join(COMMON_ROLES)}", field=f"messages[{number}].role"
        )
    return replace(message, role="system") if message.role == "developer" else message


def _with_short_ids(message: Message) -> Message:
    calls = [ToolCall(call.id[-9:].rjust(9, "0"), call.name, call.arguments, call.index) for call in message.tool_calls]
    return replace(
        message, tool_calls=calls, tool_call_id=message.tool_call_id and message.tool_call_id[-9:].rjust(9, "0")
    )


def _as_entry(number: int, message: Message, fits: bool) -> Entry:
    entry: Entry = {"role": message.role, "content": message.content}
    if message.name:
        entry["name"] = message.name
    if message.reasoning:
        entry["reasoning_content"] = message.reasoning
    if message.tool_calls:
        entry["tool_calls"] = [_as_call(number, at, call, fits) for at, call in enumerate(message.tool_calls)]
    if message.tool_call_id:
        entry["tool_call_id"] = message.tool_call_id
    return entry


def _as_call(number: int, at: int, call: ToolCall, fits: bool) -> Entry:
    if isinstance(call, RepeatedCall):
        function: Entry = call.function
    else:
        field = f"messages[{number}].tool_calls[{at}]"
        function = {"name": call.name, "arguments": _parse_arguments(field, call, fits)}
    return {"id": call.id, "type": "function", "function": function}


def _parse_arguments(field: str, call: ToolCall, fits: bool) -> object:
    """Callers send arguments as JSON text, and templates expect an object."""
    try:
        arguments = json.loads(call.arguments.strip() or "{}")
    except (ValueError, RecursionError) as error:
        if not fits:
            raise InvalidRequestError(f"the arguments are not JSON: {error}", field=field) from None
        arguments = None
    if fits and not isinstance(arguments, dict):  # Such as a call that was cut short. It comes back in every turn.
        arguments = {"unparsed_arguments": call.arguments}
    return arguments


def _spell_out_calls(entry: Entry, printer: JsonPrinter) -> Entry:
    """For a template that does not show past calls, write calls and results into the text, as Hermes does."""
    if entry["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{entry['content']}\n</tool_response>"}
    if "tool_calls" not in entry:
        return entry
    calls = [f"{CALL_OPEN}\n{printer.to_json(call['function'])}\n{CALL_CLOSE}" for call in entry["tool_calls"]]
    return {**entry, "content": "\n".join(filter(None, [entry["content"], *calls]))}


def _with_tool_instructions(entries: list[Entry], tools: Sequence[object], printer: JsonPrinter) -> list[Entry]:
    text = _TOOL_INSTRUCTIONS.format(tools="\n".join(map(printer.to_json, tools)))
    if entries[0]["role"] == "system":
        return [{**entries[0], "content": f"{entries[0]['content']}\n\n{text}"}, *entries[1:]]
    return [{"role": "system", "content": text}, *entries]
