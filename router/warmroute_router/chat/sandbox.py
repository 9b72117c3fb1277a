"""Short cuts through Jinja's sandbox, for what chat templates do most. Each gives what the sandbox itself would.

The sandbox finds `message.role` by first failing to find such an attribute, and judges every attribute and call anew.
That takes several times as long as the template's own work.
"""

from collections.abc import Callable
from types import BuiltinMethodType
from typing import Any

from jinja2.runtime import Context, Undefined
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace

from warmroute_router.repeats import Repeated

DICT_ATTRIBUTES = frozenset(dir(dict))
_SAFE_ATTRIBUTES: dict[type, frozenset[str]] = {
    str: frozenset({"endswith", "lstrip", "replace", "rstrip", "split", "startswith", "strip"}),
    dict: frozenset({"get", "items", "keys", "values"}),
    Repeated: frozenset({"get", "items", "keys", "values"}),
}
_PLAIN_TYPES = frozenset({str, dict, Repeated, list, int, bool, type(None)})


def add_short_cuts(sandbox: SandboxedEnvironment) -> None:
    vars(sandbox).update(getattr=_short_getattr(sandbox.getattr), call=_short_call(sandbox.call))


def _short_getattr(checked: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    def attribute_of(owner: Any, name: str) -> Any:
        kind = type(owner)
        if (kind is dict or kind is Repeated) and name not in DICT_ATTRIBUTES:
            return owner[name] if name in owner else Undefined(None, owner, name)
        if name in _SAFE_ATTRIBUTES.get(kind, ()):
            return getattr(owner, name)
        if isinstance(owner, Namespace) and not name.startswith("_"):
            value = getattr(owner, name, checked)
            if type(value) in _PLAIN_TYPES:
                return value
        return checked(owner, name)

    return attribute_of


def _short_call(checked: Callable[..., Any]) -> Callable[..., Any]:
    def call(
        context: Context, function: Any, /, *args: Any, _loop_vars: Any = None, _block_vars: Any = None, **kwargs: Any
    ) -> Any:
        if type(function) is BuiltinMethodType and type(function.__self__) in _PLAIN_TYPES:
            return function(*args, **kwargs)
        return checked(context, function, *args, _loop_vars=_loop_vars, _block_vars=_block_vars, **kwargs)

    return call
