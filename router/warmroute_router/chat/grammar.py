"""Writes the grammar, in llguidance's Lark, that holds an answer to a JSON schema or to its tools. Workers enforce it.

Calls are spelt as their templates spell them, so that the next turn repeats these tokens and hits them.
"""

import json
from collections.abc import Mapping

from warmroute_proto.errors import InvalidRequestError
from warmroute_router import dialects
from warmroute_router.chat.schemas import MAX_SCHEMA_BYTES, json_rule
from warmroute_router.chat.tools import Tool, ToolRules
from warmroute_router.chat.xml_grammar import parameter_rules
from warmroute_router.dialects import CallFormat, Dialect
from warmroute_router.request import Thinking

MAX_GRAMMAR_CHARACTERS = 2 * MAX_SCHEMA_BYTES

_ANY_TEXT = "/(?s:.*)/"


def write_grammar(
    schema_rule: str | None, tools: ToolRules, thinking: Thinking, dialect: Dialect, added_tokens: Mapping[str, int]
) -> str:
    """`schema_rule` comes from `json_rule`. Returns "" if the answer is free. Raises InvalidRequestError."""
    if schema_rule is None and not tools.needs_grammar:
        return ""
    writer = _Writer(schema_rule, tools, dialect, added_tokens)
    start = writer.harmony_answer() if dialect.calls is CallFormat.HARMONY else writer.answer(thinking)
    lines = [f"start: {start}", *(f"{name}: {rule}" for name, rule in writer.rules.items())]
    if sum(map(len, lines)) > MAX_GRAMMAR_CHARACTERS:
        raise InvalidRequestError(f"their grammar exceeds {MAX_GRAMMAR_CHARACTERS} characters", field="tools")
    return "\n".join(lines)


class _Writer:
    """Each method returns an expression, and adds the rules that it names."""

    def __init__(
        self, schema_rule: str | None, tools: ToolRules, dialect: Dialect, added_tokens: Mapping[str, int]
    ) -> None:
        self.rules = {"schema": schema_rule} if schema_rule else {}
        self._has_schema = schema_rule is not None
        self._tools = tools
        self._dialect = dialect
        self._added_tokens = added_tokens

    def answer(self, thinking: Thinking) -> str:
        tools, dialect = self._tools, self._dialect
        answers = ["schema"] if self._has_schema and not tools.must_call else []
        if tools.tools:
            self.rules["calls"] = self._calls()
            answers += ["calls"] if self._has_schema or tools.must_call else self._free_answers()
        self.rules["answer"] = " | ".join(answers)
        if thinking is Thinking.NEVER:
            return "answer"
        gap = ' "\\n\\n"' if dialect.think_close == dialects.THINK_CLOSE else ""
        thought = self._text_through(dialect.think_close, "thought") + gap
        if thinking is Thinking.OPENED:
            return f"{thought} answer"
        return f"({self._marker(dialect.think_open)} {thought})? answer"

    def harmony_answer(self) -> str:
        """A thought, perhaps a remark, and then one call or the final message."""
        tools = self._tools
        start, channel, message = map(self._marker, (dialects.START, dialects.CHANNEL, dialects.MESSAGE))
        to_next = f'{message} {self._text_through(dialects.END, "body")} {start} "assistant"'
        answers = []
        if not tools.must_call:
            self.rules["text"] = _ANY_TEXT
            answers.append(f'{channel} "final" {message} {"schema" if self._has_schema else "text"}')
        for number, tool in enumerate(tools.tools):
            recipient = _literal(f" to=functions.{tool.name}")
            # The first is the template's order, and the second the one that the model mostly writes.
            headers = f'{recipient} {channel} "commentary" | {channel} "commentary" {recipient}'
            kind = f'" " {self._marker(dialects.CONSTRAIN)}? "json"'
            answers.append(f"({headers}) {kind} {message} {self._json_arguments(number, tool)}")
        remark = "" if self._has_schema or tools.must_call else f'({channel} "commentary" {to_next})?'
        return f'({channel} "analysis" {to_next})? {remark} ({" | ".join(answers)})'

    def _calls(self) -> str:
        """All the calls of an answer. Where they have a marker, `call_rest` is what follows that."""
        kind, may_repeat = self._dialect.calls, self._tools.may_repeat
        self.rules["call"] = " | ".join(self._call(number, tool) for number, tool in enumerate(self._tools.tools))
        if kind is CallFormat.BARE_JSON:  # Llama's templates take one call at a time.
            return "call"
        marked = f"{self._marker(self._dialect.call_open)} call_rest"
        if kind is CallFormat.MISTRAL_LIST:
            self.rules["call_rest"] = '" "? "[" call (", " call)* "]"' if may_repeat else '" "? "[" call "]"'
            return marked
        if kind is CallFormat.MISTRAL:
            self.rules["call_rest"] = "call"
            return f"({marked})+" if may_repeat else marked
        self.rules["call_rest"] = f'"\\n" call "\\n" {self._marker(dialects.CALL_CLOSE)}'
        return f'{marked} ("\\n" {marked})*' if may_repeat else marked

    def _call(self, number: int, tool: Tool) -> str:
        kind = self._dialect.calls
        if kind is CallFormat.XML:
            self.rules |= parameter_rules(f"arguments_{number}", tool)
            head = _literal(f"<function={tool.name}>\n")
            return f'{head} arguments_{number} "</function>"'
        arguments = self._json_arguments(number, tool)
        if kind is CallFormat.MISTRAL:
            return f"{_literal(tool.name)} {self._marker(dialects.MISTRAL_ARGUMENTS)} {arguments}"
        key = "parameters" if kind is CallFormat.BARE_JSON else "arguments"
        head = f'{{"name": {_literal(tool.name)}, "{key}": '
        return f'{_literal(head)} {arguments} "}}"'

    def _json_arguments(self, number: int, tool: Tool) -> str:
        self.rules[f"arguments_{number}"] = json_rule(tool.schema, tool.field)
        return f"arguments_{number}"

    def _free_answers(self) -> list[str]:
        """Any text, in which a call, once begun, must be a valid one."""
        kind = self._dialect.calls
        if kind is CallFormat.BARE_JSON:
            return ["calls", r"/\s*[^{\s](?s:.*)/"]
        self.rules["text"] = _ANY_TEXT
        call = f"{self._text_through(self._dialect.call_open, 'lead')} call_rest"
        if not self._tools.may_repeat or kind is CallFormat.MISTRAL_LIST:
            return [call, "text"]
        return [f"{call} calls?", "text"] if kind is CallFormat.MISTRAL else [f"({call})* text"]

    def _marker(self, marker: str) -> str:
        return f"<[{self._added_tokens[marker]}]>" if marker in self._added_tokens else _literal(marker)

    def _text_through(self, marker: str, name: str) -> str:
        if marker in self._added_tokens:
            self.rules[name] = _ANY_TEXT
            return f"{name} {self._marker(marker)}"
        self.rules[f"{name}[lazy]"] = f"{_ANY_TEXT} {_literal(marker)}"
        return name


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
