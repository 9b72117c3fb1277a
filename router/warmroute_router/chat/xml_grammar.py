"""The rules for a tool's arguments in Qwen's XML format, where a string has no quotes and all else is JSON."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from warmroute_proto.errors import InvalidRequestError, quote
from warmroute_router.chat.calls import PYTHON_CONSTANTS, follow, parts_of, types_of
from warmroute_router.chat.checking import find_fault
from warmroute_router.chat.schemas import json_rule
from warmroute_router.chat.tools import Tool

_CLOSE = json.dumps("\n</parameter>\n")
_ANY_TEXT = "/(?s:.*)/"
_WITHOUT_TAGS = r"~/(?s:.*)(<\/parameter>|\n<(parameter|function)=)(?s:.*)/ & ~/<(parameter|function)=(?s:.*)/"
_LOOKS_LIKE = {
    "number": r"/\s*-?[0-9][0-9.eE+-]*\s*(\n(?s:.*))?/",
    "boolean": r"/\s*([Tt]rue|[Ff]alse)\s*(\n(?s:.*))?/",
    "array": r"/\s*\[(?s:.*)/",
    "object": r"/\s*\{(?s:.*)/",
}
"""Where a parameter may have that type too, such a string would be read as one, and escape that type's limits."""

_MOST_STRING_PARTS = 200
_ANY_PARAMETER = '"<parameter=" /[^<>\\s]+/ ">\\n"'


def parameter_rules(name: str, tool: Tool) -> dict[str, str]:
    """The rule `name` takes the parameters in their schema's order. Raises InvalidRequestError."""
    json_rule(tool.schema, tool.field)  # It refuses what no format could enforce.
    schema = tool.schema
    if combined := next((keyword for keyword in ("anyOf", "oneOf", "allOf", "$ref") if keyword in schema), None):
        raise InvalidRequestError(f"cannot enforce {combined} around the parameters for this model", field=tool.field)
    rules = {f"{name}_any[lazy]": f"({_WITHOUT_TAGS}) {_CLOSE}"}
    required = schema.get("required") or []
    properties = schema.get("properties") or {}
    steps = []
    for number, key in enumerate(dict.fromkeys([*properties, *required])):
        if any(character in key for character in "<>\n") or key != key.strip() or not key:
            raise InvalidRequestError(f"this model cannot write a parameter named {quote(key)}", field=tool.field)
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
        rules[f"{name}_json"] = json_rule(_standing_alone(own, tool.schema, others, "string" in types), tool.field)
        values.append(f"{name}_json {_CLOSE}")
        values += [
            f'"{python}" {_CLOSE}' for python, word in PYTHON_CONSTANTS.items() if _is_plainly(own, word, tool.schema)
        ]
    if ("string" in types or not types) and (strings := _Strings(tool).allowed_by(own)):
        limits = [strings, _WITHOUT_TAGS, *(f"~{_LOOKS_LIKE[kind]}" for kind in sorted(types & _LOOKS_LIKE.keys()))]
        rules[f"{name}_text[lazy]"] = f"({' & '.join(limits)}) {_CLOSE}"
        values.append(f"{name}_text")
    if not values:
        raise InvalidRequestError(f"no value fits the parameter {quote(key)}", field=tool.field)
    return values


def _standing_alone(own: Any, root: Mapping[str, Any], types: set[str], may_be_string: bool) -> Mapping[str, Any]:
    """A parameter's schema without its strings. Its `$ref`s still lead into the tool's schema."""

    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(moved, value))
        if not isinstance(value, Mapping):
            return value
        is_local = isinstance(reference := value.get("$ref"), str) and reference.startswith("#")
        target = {"$ref": f"#/$defs/tool{value['$ref'][1:]}"} if is_local else {}
        return {key: moved(item) for key, item in value.items()} | target

    alone = {"allOf": [moved(own), {"type": sorted(types)}] if may_be_string else [moved(own)]}
    return alone if alone["allOf"][0] == own else alone | {"$defs": {"tool": moved(root)}}


def _is_plainly(own: Any, word: str, root: Mapping[str, Any]) -> bool:
    """Whether some part of a schema is just the type of that JSON constant."""
    kind = "null" if word == "null" else "boolean"
    return any(part.get("type") == kind and not part.keys() & {"enum", "const"} for part in parts_of(own, root))


class _Strings:
    """Writes the terminal for the strings that a schema allows. A `format` is left to the model."""

    def __init__(self, tool: Tool) -> None:
        self._tool = tool
        self._parts_left = _MOST_STRING_PARTS

    def allowed_by(self, schema: Any) -> str | None:
        """None if it allows none."""
        self._parts_left -= 1
        if self._parts_left < 0:
            raise InvalidRequestError("a string's schema has too many parts for this model", field=self._tool.field)
        if not isinstance(schema, Mapping):
            return None if schema is False else _ANY_TEXT
        kind = schema.get("type", "string")
        if "string" not in (kind if isinstance(kind, list) else [kind]):
            return None
        limits: list[str | None] = [f"/(?s:.{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}})/"]
        if (listed := [schema["const"]] if "const" in schema else schema.get("enum")) is not None:
            limits.append(
                _either([json.dumps(value, ensure_ascii=False) for value in listed if isinstance(value, str)])
            )
        if pattern := schema.get("pattern"):
            limits.append(self._matching(pattern))
        if "$ref" in schema:
            limits.append(self.allowed_by(follow(schema["$ref"], self._tool.schema)))
        limits += map(self.allowed_by, schema.get("allOf", ()))
        limits += [_either(list(map(self.allowed_by, schema[word]))) for word in ("anyOf", "oneOf") if word in schema]
        return f"({' & '.join(map(str, limits))})" if all(limits) else None

    def _matching(self, pattern: str) -> str:
        """An anchor is taken to hold for all alternatives, which allows only fewer strings."""
        is_closed = pattern.endswith("$") and not pattern.endswith("\\$")
        bare = (pattern[:-1] if is_closed else pattern).removeprefix("^")
        bare = bare.replace("\\/", "/").replace("/", "\\/").replace("\n", "\\n")
        terminal = f"/{'' if pattern.startswith('^') else '(?s:.*)'}(?:{bare}){'' if is_closed else '(?s:.*)'}/"
        if find_fault(f"start: {terminal}"):
            raise InvalidRequestError(
                f"cannot enforce the pattern {quote(pattern)} for this model", field=self._tool.field
            )
        return terminal


def _either(options: Sequence[str | None]) -> str | None:
    return f"({' | '.join(filter(None, options))})" if any(options) else None
