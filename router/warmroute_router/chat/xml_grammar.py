"""The rules for a tool's arguments in Qwen's XML format, where a string has no quotes and all else is JSON."""

import json
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher

from warmroute_proto.errors import InvalidRequestError, quote
from warmroute_router.chat.calls import PYTHON_CONSTANTS, parts_of, types_of
from warmroute_router.chat.schemas import json_rule
from warmroute_router.chat.tools import Tool

_CLOSE = json.dumps("\n</parameter>\n")
_WITHOUT_CLOSE = r"~/(?s:.*)<\/parameter>(?s:.*)/"
_ANY_PARAMETER = '"<parameter=" /[^<>\\s]+/ ">\\n"'


def parameter_rules(name: str, tool: Tool) -> dict[str, str]:
    """The rule `name` takes the parameters in their schema's order. Raises InvalidRequestError."""
    json_rule(tool.schema, tool.field)  # It refuses what no format could enforce.
    schema = tool.schema
    if combined := next((keyword for keyword in ("anyOf", "oneOf", "allOf", "$ref") if keyword in schema), None):
        raise InvalidRequestError(f"{tool.field}: cannot enforce {combined} around the parameters for this model")
    rules = {f"{name}_any[lazy]": f"/(?s:.*)/ {_CLOSE}"}
    required = schema.get("required") or []
    properties = schema.get("properties") or {}
    steps = []
    for number, key in enumerate(dict.fromkeys([*properties, *required])):
        if any(character in key for character in "<>\n") or key != key.strip() or not key:
            raise InvalidRequestError(f"{tool.field}: this model cannot write a parameter named {quote(key)}")
        values = _values(f"{name}_{number}", key, tool, rules) if key in properties else [f"{name}_any"]
        opening = json.dumps(f"<parameter={key}>\n", ensure_ascii=False)
        steps.append(f"({opening} ({' | '.join(values)})){'' if key in required else '?'}")
    if not properties and schema.get("additionalProperties") is not False:
        steps.append(f"({_ANY_PARAMETER} {name}_any)*")
    return rules | {name: " ".join(steps) or '""'}


def _values(name: str, key: str, tool: Tool, rules: dict[str, str]) -> list[str]:
    """The ways to write one parameter's value, each with the closing tag."""
    own, types = tool.schema["properties"][key], types_of(key, tool.schema)
    values = []
    if others := types - {"string"}:
        definitions = {word: tool.schema[word] for word in ("$defs", "definitions") if word in tool.schema}
        kinds = {"type": sorted(others)}
        rules[f"{name}_json"] = json_rule({"allOf": [own, kinds], **definitions}, tool.field)
        values.append(f"{name}_json {_CLOSE}")
        values += [
            f'"{python}" {_CLOSE}' for python, word in PYTHON_CONSTANTS.items() if _is_plainly(own, word, tool.schema)
        ]
    if "string" in types or not types:
        rules[f"{name}_text[lazy]"] = f"({_text_terminal(own, tool)}) {_CLOSE}"
        values.append(f"{name}_text")
    return values


def _is_plainly(own: Any, word: str, root: Mapping[str, Any]) -> bool:
    """Whether some part of a schema is just the type of that JSON constant."""
    kind = "null" if word == "null" else "boolean"
    return any(part.get("type") == kind and not part.keys() & {"enum", "const"} for part in parts_of(own, root))


def _text_terminal(own: Any, tool: Tool) -> str:
    """The strings that any part of the schema allows."""
    options = []
    for part in parts_of(own, tool.schema):
        listed, kind = [part["const"]] if "const" in part else part.get("enum"), part.get("type")
        if listed is not None:
            options += [json.dumps(value, ensure_ascii=False) for value in listed if isinstance(value, str)]
        elif kind == "string" or (isinstance(kind, list) and "string" in kind):
            options.append(" & ".join(_string_limits(part, tool)))
    return " | ".join(f"({option})" for option in options) or "/(?s:.*)/"


def _string_limits(part: Mapping[str, Any], tool: Tool) -> list[str]:
    """A `format` is left to the model, as JSON Schema allows."""
    limits = [f"/(?s:.{{{int(part.get('minLength', 0))},{part.get('maxLength', '')}}})/"]
    if pattern := part.get("pattern"):
        before = "" if pattern.startswith("^") else "(?s:.*)"
        after = "" if pattern.endswith("$") else "(?s:.*)"
        bare = pattern.removeprefix("^").removesuffix("$").replace("\\/", "/").replace("/", "\\/").replace("\n", "\\n")
        limits.append(f"/{before}(?:{bare}){after}/")
        if LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(f"start: {limits[-1]}")):
            raise InvalidRequestError(f"{tool.field}: cannot enforce the pattern {quote(pattern)} for this model")
    return [*limits, _WITHOUT_CLOSE]
