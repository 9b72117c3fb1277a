"""What the package, the commands, router.proto and the chart offer, with one line for each thing.

A line with " needs " names what a caller must give. Every other line names what a caller may use.
"""

import dataclasses
import inspect
import json
import re
import typing

import click
import yaml
from click.testing import CliRunner
from google.protobuf.descriptor_pb2 import FieldDescriptorProto

import warmroute
from tests.support.deploy_files import CHART
from warmroute.cli import main
from warmroute_proto.v1 import router_pb2


def python_lines():
    for name in warmroute.__all__:
        export = getattr(warmroute, name)
        if not inspect.isclass(export):
            yield from _function_lines(name, export)
            continue
        for base in export.__mro__[1:-1]:
            yield f"python {name} is a {base.__name__}"
        for member, function in inspect.getmembers(export, inspect.isfunction):
            if not member.startswith("_") or member in ("__init__", "__enter__", "__aenter__"):
                yield from _function_lines(f"{name}.{member}", function)


def _function_lines(name, function):
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    yield f"python {name} is {'async' if is_async else 'plain'}"
    hints = typing.get_type_hints(function)
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD:
            (options,) = typing.get_args(hints[parameter.name])
            yield from (f"python {name} takes {option}" for option in options.__annotations__)
        elif parameter.name != "self":
            yield f"python {name} takes {parameter.name}"
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                yield f"python {name} takes {parameter.name} at {position}"
            if parameter.default is parameter.empty:
                yield f"python {name} needs {parameter.name}"
            else:
                yield f"python {name} defaults {parameter.name} to {parameter.default!r}"
    yield from (f"python {name} gives {path}" for path in _attribute_paths(hints.get("return")))


def _attribute_paths(kind, outer=()):
    for argument in typing.get_args(kind):
        yield from _attribute_paths(argument, outer)
    if dataclasses.is_dataclass(kind) and kind not in outer:
        for name, inner in typing.get_type_hints(kind).items():
            yield name
            yield from (f"{name}.{path}" for path in _attribute_paths(inner, (*outer, kind)))


def command_lines():
    for name, command in {"warmroute": main, **main.commands}.items():
        shown = CliRunner().invoke(main, ["--help"] if command is main else [name, "--help"]).output
        yield from (f"command {name} reads {variable}" for variable in re.findall(r"WARMROUTE_[A-Z_]+", shown))
        for position, parameter in enumerate(command.params):
            is_flag = isinstance(parameter, click.Option)
            for label in parameter.opts if is_flag else [f"argument {position}"]:
                yield from (f"command {name} {fact}" for fact in _parameter_facts(label, parameter))


def _parameter_facts(label, parameter):
    yield f"takes {label} {'alone' if getattr(parameter, 'is_flag', False) else 'with a value'}"
    yield from (f"takes {label} {choice}" for choice in getattr(parameter.type, "choices", ()))
    if parameter.multiple or parameter.nargs == -1:
        yield f"takes {label} many times"
    if parameter.required:
        yield f"needs {label}"
    if isinstance(parameter.default, int | float | str) and parameter.default:
        yield f"defaults {label} to {parameter.default}"


def proto_lines():
    for message in router_pb2.DESCRIPTOR.message_types_by_name.values():
        for field in message.fields:
            kind = field.message_type.name if field.message_type else FieldDescriptorProto.Type.Name(field.type)
            count = "repeated" if field.is_repeated else "optional" if field.has_presence else "one"
            yield f"proto {message.full_name}.{field.name} = {field.number}, {count} {kind}"
    for service in router_pb2.DESCRIPTOR.services_by_name.values():
        for method in service.methods:
            reply = "stream " * method.server_streaming + method.output_type.name
            yield f"proto {method.full_name} maps {method.input_type.name} to {reply}"


def chart_lines():
    yield from (f"chart values have {path}" for path in json_paths(yaml.safe_load((CHART / "values.yaml").read_text())))
    yield from _schema_lines(json.loads((CHART / "values.schema.json").read_text()), "values")


def _schema_lines(schema, path):
    yield from (f"chart {path} may be {choice}" for choice in schema.get("enum", ()))
    yield from (f"chart {path} needs {name}" for name in schema.get("required", ()))
    for name, inner in schema.get("properties", {}).items():
        yield f"chart {path} takes {name}"
        yield from _schema_lines(inner, f"{path}.{name}")


def json_paths(value):
    """Such as `usage.prompts.worker`. A list adds nothing to a path."""
    if isinstance(value, list):
        for item in value:
            yield from json_paths(item)
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield name
            yield from (f"{name}.{path}" for path in json_paths(inner))
