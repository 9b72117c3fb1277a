"""Reads YAML into typed values, and names the line and the field of whatever does not fit.

The type says what a scalar is, not YAML's guess. So a model may be called `no` or `3.10`, and a price is exact.
"""

import re
from decimal import Decimal
from difflib import get_close_matches
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

import msgspec
import yaml

from warmroute_proto.errors import one_line, quote

_Value = TypeVar("_Value")
_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"
_CURLY_QUOTES = frozenset("\u2018\u2019\u201c\u201d")
_NUMBERS = {int: "a whole number", float: "a number", Decimal: "a number such as 0.25"}


class FieldError(ValueError):
    """For a struct's `__post_init__`, to blame one of its fields, or one entry of that."""

    def __init__(self, problem: str, *path: str | int) -> None:
        super().__init__(problem)
        self.path = path


class YamlError(ValueError):
    def __init__(self, mark: Any, field: str, problem: str) -> None:
        super().__init__(": ".join(filter(None, (f"line {mark.line + 1}", field.removeprefix("."), problem))))


def read_yaml(content: bytes, kind: type[_Value]) -> _Value:
    """`kind` is made of structs, dicts, tuples and scalars. Raises ValueError.

    A tuple may be written as its one item, and a struct that names a `SHORT_FORM` as the value of that field.
    """
    try:
        node = yaml.compose(content, yaml.SafeLoader)
        if node is None:  # As it may be while a program writes it.
            raise ValueError("it is empty; write {} in it for no settings")
        value: _Value = _read(node, kind, "")
    except yaml.MarkedYAMLError as error:
        raise YamlError(error.problem_mark, "", _describe_syntax(error)) from None
    except yaml.reader.ReaderError as error:
        raise ValueError(f"it is not UTF-8 text: {error.reason}, at byte {error.position}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return value


def _describe_syntax(error: yaml.MarkedYAMLError) -> str:
    if "'\\t'" in str(error.problem):
        return "YAML allows no tab here; use spaces"
    hint = "; put quotes around a name that starts with *" if "alias" in f"{error.context} {error.problem}" else ""
    return ", ".join(filter(None, (error.context, error.problem))) + hint


def _read(node: yaml.Node, kind: Any, field: str) -> Any:
    if get_origin(kind) in (Union, UnionType):
        (kind,) = set(get_args(kind)) - {NoneType}
    if get_origin(kind) is dict:
        entries = _entries(node, field).items()
        return {name: _read(value, get_args(kind)[1], f"{field}.{name}") for name, (_, value) in entries}
    if get_origin(kind) is tuple:
        if isinstance(node, yaml.ScalarNode) and not node.style and "," in node.value:
            raise YamlError(node.start_mark, field, f"write a list in brackets: [{node.value}]")
        return tuple(_read(item, get_args(kind)[0], f"{field}[{at}]") for at, item in enumerate(_items(node)))
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        return _read_struct(node, kind, field)
    return _read_scalar(node, kind, field)


def _read_struct(node: yaml.Node, kind: type[msgspec.Struct], field: str) -> msgspec.Struct:
    known = {each.name: each for each in msgspec.structs.fields(kind)}
    short_form = getattr(kind, "SHORT_FORM", "")
    is_short = short_form and isinstance(node, yaml.ScalarNode)
    entries = {short_form: (node, node)} if is_short else _entries(node, field)
    values = {}
    for name, (key, value) in entries.items():
        if name not in known:
            near = get_close_matches(name.lower(), known, 1)
            cure = f"did you mean {near[0]}?" if near else f"there are {', '.join(known)}"
            raise YamlError(key.start_mark, field, f"there is no field {quote(name)}; {cure}")
        if value.tag != _NULL:
            values[name] = _read(value, known[name].type, field if is_short else f"{field}.{name}")
    if missing := [name for name, each in known.items() if each.required and name not in values]:
        raise YamlError(node.start_mark, field, f"it needs {' and '.join(missing)}")
    try:
        return kind(**values)
    except FieldError as error:
        for step in () if is_short else error.path:
            node = _items(node)[step] if isinstance(step, int) else _entries(node, field)[step][1]
            field += f"[{step}]" if isinstance(step, int) else f".{step}"
        raise YamlError(node.start_mark, field, str(error)) from None


def _read_scalar(node: yaml.Node, kind: Any, field: str) -> Any:
    if not isinstance(node, yaml.ScalarNode):
        raise YamlError(node.start_mark, field, "it must be one value, not a list or a mapping")
    text = node.value.strip()
    bare = get_args(kind)[0] if get_origin(kind) is Annotated else kind
    if not text:
        raise YamlError(node.start_mark, field, "it is empty")
    if not _CURLY_QUOTES.isdisjoint(text):
        raise YamlError(node.start_mark, field, f"{quote(text)} has curly quotes; use straight ones")
    if bare is str:
        return text
    if bare is bool or issubclass(bare, Enum):
        choices = yaml.SafeLoader.bool_values if bare is bool else {each.value: each for each in bare}
        if text.lower() not in choices:
            raise YamlError(node.start_mark, field, f"{quote(text)} is not one of {', '.join(choices)}")
        return choices[text.lower()]
    if not re.fullmatch(r"[+-]?(\d[\d_]*\.?\d*|\.\d+)([eE][+-]?\d{1,2})?", text, re.ASCII):
        raise YamlError(node.start_mark, field, f"{quote(text)} is not {_NUMBERS[bare]}")
    if bare is int and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):  # Much of the world groups thousands so.
        readings = f"{Decimal(text).normalize():f} or {text.replace('.', '')}"
        raise YamlError(node.start_mark, field, f"{quote(text)} may mean {readings}; write it without the dot")
    number = Decimal(text.replace("_", ""))
    if bare is int and number != int(number):
        raise YamlError(node.start_mark, field, f"{quote(text)} is not {_NUMBERS[bare]}")
    try:
        return msgspec.convert(bare(number), kind)
    except msgspec.ValidationError as error:
        bound = one_line(error).rpartition("` ")[2]
        raise YamlError(node.start_mark, field, f"it must be {bound}, not {text}") from None


def _items(node: yaml.Node) -> list[yaml.Node]:
    return node.value if isinstance(node, yaml.SequenceNode) else [node]


def _entries(node: yaml.Node, field: str) -> dict[str, tuple[yaml.Node, yaml.Node]]:
    """The nodes of each key and its value, those that `<<` merges in included."""
    if node.tag == _NULL:
        return {}
    if not isinstance(node, yaml.MappingNode):
        raise YamlError(node.start_mark, field, "it must be a mapping, with entries such as `name: value`")
    merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    own = {}
    for key, value in node.value:
        if key.tag == _MERGE:
            for source in _items(value):
                merged = _entries(source, field) | merged
            continue
        name = _read_scalar(key, str, field)
        if name in own:
            raise YamlError(key.start_mark, field, f"{quote(name)} is given twice")
        own[name] = key, value
    return merged | own
