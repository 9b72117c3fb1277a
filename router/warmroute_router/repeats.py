"""Values that an agent sends again in every turn. They are read once and shared, so nobody may change one."""

import json
from dataclasses import dataclass
from typing import Any

from warmroute_proto.replies import ToolCall


class Repeated(dict[str, Any]):
    """A JSON object, such as a tool. What is made of it may be remembered under its mark."""

    __slots__ = ("_mark",)

    def __init__(self, /, **fields: Any) -> None:
        super().__init__(fields)
        self._mark = object()


def mark_of(value: object) -> object | None:
    """Equal objects have different marks, so tenants share nothing. A mark keeps no part of its object alive."""
    return value._mark if isinstance(value, Repeated) else None  # Templates cannot reach a name with an underscore.


@dataclass(frozen=True, slots=True)
class RepeatedCall(ToolCall):
    """A past call whose arguments are a JSON object."""

    function: Repeated
    """Its name and its parsed arguments, as templates take them."""


def as_repeated(call: ToolCall) -> ToolCall:
    """A call with any other arguments than an object stays as it is."""
    try:
        arguments = json.loads(call.arguments)
    except (ValueError, RecursionError):
        return call
    if not isinstance(arguments, dict):
        return call
    function = Repeated(name=call.name, arguments=Repeated(**arguments))
    return RepeatedCall(call.id, call.name, call.arguments, call.index, function)
