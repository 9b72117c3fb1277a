"""Turns a JSON schema into a rule of an llguidance grammar."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from warmroute_proto.errors import InvalidRequestError
from warmroute_router.chat.checking import find_fault

# With free white space, a model that would rather not go on can emit it until `max_tokens`.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}

MAX_SCHEMA_DEPTH = 1000
"""llguidance follows `$ref`s by native recursion. Some thousands of levels overflow the stack and end the process."""

MAX_SCHEMA_BYTES = 2**23
"""Its grammar goes to a worker with every prompt."""

_LOWEST_NUMBER = -(2**63) + 2**10
"""llguidance negates a bound in 64 bits. For the next lower float it then recurses until the process ends."""


def json_rule(schema: Mapping[str, Any], field: str) -> str:
    """Raises InvalidRequestError for a schema that is wrong, or that uses a keyword which cannot be enforced."""
    try:
        text = json.dumps({**safe_schema(schema, field), "x-guidance": _JSON_STYLE}, ensure_ascii=False)
        # LLMatcher.grammar_from_json_schema writes the same, but holds up other threads for a large schema.
        problem = find_fault(f'{{"grammars": [{{"json_schema": {text}}}]}}')
    except (ValueError, RecursionError) as error:
        problem = str(error)
    if problem:
        raise InvalidRequestError(f"cannot enforce this schema: {problem.splitlines()[0][:300]}", field=field)
    return f"%json {text}"


def safe_schema(schema: Mapping[str, Any], field: str) -> Mapping[str, Any]:
    """A schema that cannot end a process in which llguidance reads it. Raises InvalidRequestError."""
    if len(msgspec.json.encode(schema)) > MAX_SCHEMA_BYTES:
        raise InvalidRequestError(f"the schema exceeds {MAX_SCHEMA_BYTES} bytes", field=field)
    if _depth_bound(schema) > MAX_SCHEMA_DEPTH:
        raise InvalidRequestError(
            f"the schema may nest more than {MAX_SCHEMA_DEPTH} levels through its $refs", field=field
        )
    try:
        return dict(_with_safe_numbers(schema))
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"cannot enforce this schema: {error}", field=field) from None


def _with_safe_numbers(value: Any, keyword: str = "") -> Any:
    """A lower bound is raised, which allows nothing that the schema forbids. Raises ValueError for another number."""
    is_literal = keyword in ("const", "enum")
    if isinstance(value, Mapping):
        return {key: _with_safe_numbers(item, keyword if is_literal else key) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_safe_numbers(item, keyword) for item in value]
    if isinstance(value, int | float) and value < _LOWEST_NUMBER:
        if keyword in ("minimum", "exclusiveMinimum"):
            return _LOWEST_NUMBER
        if is_literal or keyword in ("maximum", "exclusiveMaximum"):
            raise ValueError(f"{keyword} has a number below {_LOWEST_NUMBER}")
    return value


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
