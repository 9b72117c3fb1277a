"""Reads the text of a whole tool call, in each format. A reader returns nothing for a call that is broken."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import msgspec

from warmroute_router.dialects import MISTRAL_ARGUMENTS, MISTRAL_CALL

Schema = Mapping[str, Any]

_SEPARATOR = re.compile(r"[\s;,]*")
_MISTRAL_HEAD = re.compile(
    rf"\s*{re.escape(MISTRAL_CALL)}\s*([^\s\[\]{{]+)\s*(?:\[CALL_ID\]\w*)?(?:{re.escape(MISTRAL_ARGUMENTS)})?\s*"
)
_XML_FUNCTION = re.compile(r"<function=([^<>\n]+)>\s*(.*)</function>", re.DOTALL)
_XML_PARAMETER = re.compile(r"<parameter=([^<>\n]+)>(.*?)</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)
_XML_UNCLOSED = re.compile(r"\n<(parameter|function)=")
"""Inside a value, this shows that the model has left out a closing tag."""

# Some templates print a past call's values as Python does, and so their models write them.
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_JSON_TYPES = {bool: "boolean", int: "number", float: "number", type(None): "null", list: "array", dict: "object"}
_MOST_SCHEMA_PARTS = 200


class Call(NamedTuple):
    name: str
    arguments: str


def read_json_calls(text: str) -> list[Call]:
    """One object or several, each with a name and arguments."""
    calls, at = [], 0
    while (at := _SEPARATOR.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        decoded = _decode(text, at)
        call = decoded and _as_call(decoded[0], text[at : decoded[1]])
        if not decoded or not call:
            return []
        calls.append(call)
        at = decoded[1]
    return calls


def read_named_call(name: str, arguments: str) -> list[Call]:
    arguments = arguments.strip() or "{}"
    decoded = _decode(arguments, 0)
    if not decoded or decoded[1] < len(arguments):
        return []
    return read_json_calls(f'{{"name": {json.dumps(name)}, "arguments": {arguments}}}')


def read_mistral_calls(text: str) -> list[Call]:
    """From the first marker to the end of the answer, in either of Mistral's formats."""
    text = text.strip()
    listed = text.removeprefix(MISTRAL_CALL).lstrip()
    if listed.startswith("[") and listed.endswith("]"):
        return read_json_calls(listed[1:-1])
    calls, at = [], 0
    while at < len(text):
        head = _MISTRAL_HEAD.match(text, at)
        decoded = head and _decode(text, head.end())
        if not head or not decoded or not (call := read_named_call(head[1], text[head.end() : decoded[1]])):
            return []
        calls += call
        at = decoded[1]
    return calls


def read_xml_call(text: str, schemas: Mapping[str, Schema]) -> list[Call]:
    """A value has no quotes, so its tool's schema says whether 5 is a number or a string."""
    if not (function := _XML_FUNCTION.fullmatch(text)):
        return []
    name, body = function[1].strip(), function[2]
    schema = schemas.get(name, {})
    members, at = [], 0
    while at < len(body):
        parameter = _XML_PARAMETER.match(body, at)
        if not parameter or _XML_UNCLOSED.search(parameter[2]):
            return []
        key = parameter[1].strip()
        value = parameter[2].removeprefix("\n").removesuffix("\n")
        members.append(f"{json.dumps(key, ensure_ascii=False)}: {_as_json(value, types_of(key, schema))}")
        at = parameter.end()
    return read_named_call(name, f"{{{', '.join(members)}}}")


def types_of(key: str, schema: Schema) -> set[str]:
    """The JSON types that a tool's parameter may have, with "number" for integers too. Empty if that is not said."""
    types = set()
    for whole in parts_of(schema, schema):
        properties = whole.get("properties")
        own = properties.get(key) if isinstance(properties, dict) else None
        for part in parts_of(whole.get("additionalProperties") if own is None else own, schema):
            named, listed = part.get("type"), [part["const"]] if "const" in part else part.get("enum")
            types |= {str(name) for name in (named if isinstance(named, list) else [named]) if name}
            types |= {_JSON_TYPES.get(type(value), "string") for value in listed} if isinstance(listed, list) else set()
    return {"number" if name == "integer" else name for name in types}


def parts_of(schema: object, root: Schema) -> Iterator[Schema]:
    """A schema, and those that it combines or refers to."""
    pending = [schema]
    for _ in range(_MOST_SCHEMA_PARTS):
        if not pending:
            return
        if isinstance(part := pending.pop(), Mapping):
            yield part
            for keyword in ("anyOf", "oneOf", "allOf"):
                pending += part[keyword] if isinstance(part.get(keyword), list) else []
            pending += [follow(part["$ref"], root)] if "$ref" in part else []


def follow(reference: object, root: Schema) -> object:
    """What a `$ref` within `root` leads to, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: Any = root
    for name in reference.split("/")[1:]:
        target = target.get(name.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
    return target


def _as_json(value: str, types: set[str]) -> str:
    """It is a string, unless it reads as something else that the parameter may be."""
    text = PYTHON_CONSTANTS.get(value.strip(), value.strip())
    decoded = _decode(text, 0)
    kind = _JSON_TYPES.get(type(decoded[0])) if decoded and decoded[1] == len(text) else None
    return text if kind and (kind in types or not types) else json.dumps(value, ensure_ascii=False)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _decode(text: str, at: int) -> tuple[Any, int] | None:
    try:
        return json.JSONDecoder(strict=False, parse_constant=_refuse_constant).raw_decode(text, at)
    except (ValueError, RecursionError):
        return None


def _as_call(value: Any, text: str) -> Call | None:
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str) or not name.isprintable():
        return None
    key = "arguments" if "arguments" in value else "parameters"
    arguments = value.get(key, {})
    if isinstance(arguments, str) and (decoded := _decode(arguments, 0)):  # Some models encode them twice.
        arguments = decoded[0]
    if not isinstance(arguments, dict):
        return None
    with suppress(ValueError, KeyError, RecursionError):  # The model's own text keeps every digit of its numbers.
        written = bytes(msgspec.json.decode(text, type=dict[str, msgspec.Raw])[key])
        if written.startswith(b"{"):
            return Call(name, written.decode())
    # Half of an escaped surrogate pair has no UTF-8, so it stays escaped.
    return Call(name, json.dumps(arguments, ensure_ascii=False).encode(errors="backslashreplace").decode())
