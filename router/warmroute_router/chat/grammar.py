"""Writes the llguidance grammar that holds an answer to a JSON schema or to its tools. Workers enforce it."""

import json
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher

from warmroute_proto.errors import InvalidRequestError
from warmroute_router.chat.output import CALL_CLOSE, CALL_OPEN, THINK_CLOSE, THINK_OPEN, Thinking
from warmroute_router.chat.tools import ToolRules

# With free white space, a model that would rather not go on can emit it until `max_tokens`.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
_ANY_TEXT = "/(?s:.*)/"

MAX_SCHEMA_DEPTH = 1000
"""llguidance follows `$ref`s by native recursion. Some thousands of levels overflow the stack and end the process."""


class GrammarWriter:
    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._added_tokens = added_tokens

    def write(self, schema_rule: str | None, tools: ToolRules, thinking: Thinking, *, marks_calls: bool) -> str:
        """`schema_rule` comes from `json_rule`. Returns "" if the answer is free. Raises InvalidRequestError."""
        if schema_rule is None and not tools.needs_grammar:
            return ""
        rules = {"schema": schema_rule} if schema_rule else {}
        answers = ["schema"] if schema_rule and not tools.must_call else []
        if tools.tools:
            rules |= self._call_rules(tools, marks_calls)
            answers += ["calls"] if schema_rule or tools.must_call else self._free_answers(tools, marks_calls, rules)
        rules["answer"] = " | ".join(answers)

        start = "answer"
        if thinking is not Thinking.NEVER:
            thought = f'{self._text_through(THINK_CLOSE, "thought", rules)} "\\n\\n"'
            start = (
                f"{thought} answer"
                if thinking is Thinking.OPENED
                else f"({self._marker(THINK_OPEN)} {thought})? answer"
            )
        lines = [f"start: {start}", *(f"{name}: {rule}" for name, rule in rules.items())]
        return LLMatcher.grammar_from_lark("\n".join(lines))

    def _call_rules(self, tools: ToolRules, marks_calls: bool) -> dict[str, str]:
        """In the spelling of the templates, so that the next turn repeats these tokens and hits them."""
        key = "arguments" if marks_calls else "parameters"
        rules, options = {}, []
        for number, tool in enumerate(tools.tools):
            rules[f"arguments_{number}"] = json_rule(tool.schema, tool.field)
            head = f'{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "{key}": '
            options.append(f'{json.dumps(head, ensure_ascii=False)} arguments_{number} "}}"')
        rules["call"] = " | ".join(options)
        if not marks_calls:  # Llama's templates take one call at a time.
            return rules | {"calls": "call"}
        rules["call_rest"] = f'"\\n" call "\\n" {self._marker(CALL_CLOSE)}'
        marked = f"{self._marker(CALL_OPEN)} call_rest"
        return rules | {"calls": f'{marked} ("\\n" {marked})*' if tools.may_repeat else marked}

    def _free_answers(self, tools: ToolRules, marks_calls: bool, rules: dict[str, str]) -> list[str]:
        """Any text, in which a call, once begun, must be a valid one."""
        if not marks_calls:
            return ["calls", r"/\s*[^{\s](?s:.*)/"]
        rules["text"] = _ANY_TEXT
        call = f"{self._text_through(CALL_OPEN, 'lead', rules)} call_rest"
        return [f"({call})* text"] if tools.may_repeat else [call, "text"]

    def _marker(self, marker: str) -> str:
        return f"<[{self._added_tokens[marker]}]>" if marker in self._added_tokens else json.dumps(marker)

    def _text_through(self, marker: str, name: str, rules: dict[str, str]) -> str:
        if marker in self._added_tokens:
            rules[name] = _ANY_TEXT
            return f"{name} {self._marker(marker)}"
        rules[f"{name}[lazy]"] = f"{_ANY_TEXT} {json.dumps(marker)}"
        return name


def json_rule(schema: Mapping[str, Any], field: str) -> str:
    """Raises InvalidRequestError for a schema that is wrong, or that uses a keyword which cannot be enforced."""
    if _depth_bound(schema) > MAX_SCHEMA_DEPTH:
        raise InvalidRequestError(f"{field}: the schema may nest more than {MAX_SCHEMA_DEPTH} levels through its $refs")
    try:
        text = json.dumps({**schema, "x-guidance": _JSON_STYLE})
        problem = LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(text))
    except (ValueError, RecursionError) as error:
        problem = str(error)
    if problem:
        raise InvalidRequestError(f"{field}: cannot enforce this schema: {problem.splitlines()[0][:300]}")
    return f"%json {text}"


def _depth_bound(schema: Mapping[str, Any]) -> int:
    """A path follows each distinct `$ref` at most once, from no deeper than the deepest place where it stands."""
    deepest: dict[tuple[int, str], int] = {}
    pending: list[tuple[Any, int, int]] = [(schema, 1, 0)]
    while pending:
        value, depth, scope = pending.pop()
        if isinstance(value, Mapping):
            if any(isinstance(value.get(name), str) for name in ("$id", "id")):
                scope = id(value)  # Below it, the same `$ref` means another place.
            if isinstance(reference := value.get("$ref"), str):
                deepest[scope, reference] = max(depth, deepest.get((scope, reference), 0))
            value = list(value.values())
        if isinstance(value, list):
            pending += [(item, depth + 1, scope) for item in value]
    return sum(deepest.values())
