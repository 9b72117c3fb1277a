"""Renders a chat with the model's own template.

Errors name their field as it stands in a `Chat`.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from warmroute_proto.checkpoint import Checkpoint
from warmroute_proto.errors import InvalidRequestError, one_line, quote
from warmroute_proto.replies import ToolCall
from warmroute_router.chat.jinja import Renderer
from warmroute_router.chat.output import CALL_CLOSE, CALL_OPEN, THINK_CLOSE, THINK_OPEN, Thinking
from warmroute_router.request import Chat, Message

_COMMON_ROLES = ("system", "developer", "user", "assistant", "tool")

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
        self._can_think = THINK_CLOSE in added_tokens or any(THINK_CLOSE in s for s in self._sources.values())
        if self._sources:
            self._renderer = Renderer()
        self._sources_that_show_calls = set(filter(self._shows_calls, self._sources.values()))
        self._sources_with_short_ids = set(filter(_NINE_CHARACTER_IDS.search, self._sources.values()))
        self._plain_roles = {  # Those that a template gets as they are.
            source: {role for role in _COMMON_ROLES if _with_known_role(source, 0, Message(role)).role == role}
            for source in self._sources.values()
        }

    def marks_calls(self, chat: Chat) -> bool:
        """Whether calls stand between markers, as in the Hermes format. If not, they are Llama's bare JSON."""
        source = self._source_for(chat)
        return CALL_OPEN in source or not _mentions(source, "tools")

    def thinking_after(self, prompt: str) -> Thinking:
        ending = prompt[-64:].rstrip()
        if not self._can_think or ending.endswith(THINK_CLOSE):
            return Thinking.NEVER
        return Thinking.OPENED if ending.endswith(THINK_OPEN) else Thinking.MAYBE

    def render(self, chat: Chat) -> str:
        source = self._source_for(chat)
        if not chat.messages:
            raise InvalidRequestError("messages: give at least one message")
        messages = chat.messages
        if not self._plain_roles[source].issuperset(map(attrgetter("role"), messages)):
            messages = [_with_known_role(source, number, message) for number, message in enumerate(messages)]
        tools = [dict(tool) for tool in chat.tools]
        if source in self._sources_with_short_ids:
            messages = [_with_short_ids(message) for message in messages]
        entries = [_as_entry(number, message) for number, message in enumerate(messages)]
        if source not in self._sources_that_show_calls:
            entries = [_spell_out_calls(e) if "tool_calls" in e or e["role"] == "tool" else e for e in entries]
        if tools and not _mentions(source, "tools"):
            entries = _with_tool_instructions(entries, tools)
        opens_answer = chat.add_generation_prompt and not chat.continue_final_message
        names = {**self._special_tokens, **self._kwargs_for(source, chat), "add_generation_prompt": opens_answer}
        try:
            return self._renderer.render(source, entries, tools or None, names, continues=chat.continue_final_message)
        except Exception as error:  # Templates refuse by raising, and trip over shapes that they do not expect.
            raise InvalidRequestError(f"messages: the chat template failed: {one_line(error)[:300]}") from None

    def generation_prompt(self, chat: Chat, text: str) -> str:
        """The end of `text`, which `render` gave for `chat`, that opens the answer."""
        if not chat.add_generation_prompt or chat.continue_final_message:
            return ""
        without = self.render(replace(chat, add_generation_prompt=False))
        # Some templates end such a chat in another way, as with an EOS.
        return text[bisect_left(range(1, len(without) + 1), True, key=lambda n: not text.startswith(without[:n])) :]

    def _shows_calls(self, source: str) -> bool:
        """Tried and not guessed: some templates name past calls, yet drop them in the form that callers send."""
        call = ToolCall("123456789", "probed_function", "{}", 0)
        chat = [
            Message("user", "a"),
            Message("assistant", tool_calls=[call]),
            Message("tool", "b", tool_call_id=call.id),
        ]
        function = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}
        entries = [_as_entry(number, message) for number, message in enumerate(chat)]
        tools, names = [{"type": "function", "function": function}], {"add_generation_prompt": False}
        try:
            return call.name in self._renderer.render(
                source, entries, tools, self._special_tokens | names, continues=False
            )
        except Exception:
            return False

    def _source_for(self, chat: Chat) -> str:
        source = (self._sources.get("tool_use") if chat.tools else None) or self._sources.get("default")
        if source is None:
            raise InvalidRequestError("messages: this model has no chat template; send a plain prompt")
        return source

    def _kwargs_for(self, source: str, chat: Chat) -> dict[str, Any]:
        if reserved := _RESERVED_KWARGS.intersection(chat.template_kwargs):
            raise InvalidRequestError(f"chat_template_kwargs: {min(reserved)!r} cannot be set this way")
        kwargs: dict[str, Any] = {}
        if chat.reasoning_effort and _mentions(source, "reasoning_effort"):
            kwargs["reasoning_effort"] = chat.reasoning_effort
        elif chat.reasoning_effort == "none" and _mentions(source, "enable_thinking"):
            kwargs["enable_thinking"] = False
        elif chat.reasoning_effort and self._can_think:
            raise InvalidRequestError(f"reasoning_effort: this model's template has no {quote(chat.reasoning_effort)}")
        return {**kwargs, **chat.template_kwargs}


def _mentions(source: str, word: str) -> bool:
    return word in source and re.search(rf"\b{re.escape(word)}\b", source) is not None


def _with_known_role(source: str, number: int, message: Message) -> Message:
    """A template may drop a role that it does not know without a word."""
    if any(f"{mark}{message.role}{mark}" in source for mark in "'\"") and message.role:
        return message
    if message.role not in _COMMON_ROLES:
        raise InvalidRequestError(
            f"messages[{number}].role: {quote(message.role)} is not one of {', '.join(_COMMON_ROLES)}"
        )
    return replace(message, role="system") if message.role == "developer" else message


def _with_short_ids(message: Message) -> Message:
    calls = [ToolCall(call.id[-9:].rjust(9, "0"), call.name, call.arguments, call.index) for call in message.tool_calls]
    return replace(
        message, tool_calls=calls, tool_call_id=message.tool_call_id and message.tool_call_id[-9:].rjust(9, "0")
    )


def _as_entry(number: int, message: Message) -> dict[str, Any]:
    if not (message.name or message.reasoning or message.tool_calls or message.tool_call_id):
        return {"role": message.role, "content": message.content}
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "tool_calls": [_as_call(f"messages[{number}].tool_calls[{at}]", c) for at, c in enumerate(message.tool_calls)],
        "tool_call_id": message.tool_call_id,
    }
    return {"role": message.role, "content": message.content, **{key: v for key, v in optional.items() if v}}


def _as_call(field: str, call: ToolCall) -> dict[str, Any]:
    """Callers send arguments as JSON text, and templates expect an object."""
    try:
        arguments = json.loads(call.arguments.strip() or "{}")
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{field}: the arguments are not JSON: {error}") from None
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _spell_out_calls(entry: dict[str, Any]) -> dict[str, Any]:
    """For a template that does not show past calls, write calls and results into the text, as Hermes does."""
    if entry["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{entry['content']}\n</tool_response>"}
    calls = [
        f"{CALL_OPEN}\n{json.dumps(call['function'], ensure_ascii=False)}\n{CALL_CLOSE}"
        for call in entry.get("tool_calls", ())
    ]
    return {**entry, "content": "\n".join(filter(None, [entry["content"], *calls]))}


def _with_tool_instructions(entries: list[dict[str, Any]], tools: Sequence[object]) -> list[dict[str, Any]]:
    text = _TOOL_INSTRUCTIONS.format(tools="\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools))
    if entries[0]["role"] == "system":
        return [{**entries[0], "content": f"{entries[0]['content']}\n\n{text}"}, *entries[1:]]
    return [{"role": "system", "content": text}, *entries]
