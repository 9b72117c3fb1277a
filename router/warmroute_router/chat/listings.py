"""Remembers the text of a *listing*: a template's loop over its tools. Some templates spend most of their time there.

Rules:

- A listing's text depends only on the variables that it and its macros read, so it is kept under their values.
- Jinja lets no assignment out of a loop or a macro, but for those to a namespace. So a listing can be skipped.
- If any of the variables holds something that can change, such as a namespace or the clock, the listing just runs.
"""

import sys
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from jinja2 import nodes
from jinja2.runtime import Context, Macro
from jinja2.utils import missing

from warmroute_index.memo import Memo
from warmroute_router.repeats import mark_of

MAX_BYTES = 2**24

_STEADY_GLOBALS = ("dict", "namespace", "raise_exception", "range")
_MAX_SETTING_CHARACTERS = 256
_KEY_PART_BYTES = 400

_Key = tuple[Hashable, ...]

ListingMemo = Memo[_Key, str]


def new_listing_memo() -> ListingMemo:
    return Memo(MAX_BYTES, lambda key, text: _KEY_PART_BYTES * len(key) + sys.getsizeof(text))


@dataclass(frozen=True, eq=False)
class Listing:
    own_names: tuple[str, ...]
    """The variables that the loop reads where it stands."""
    top_names: tuple[str, ...]
    """Those that its macros read, at the top of the template."""
    macros: frozenset[str]

    def key(self, context: Context, own_values: list[object]) -> _Key | None:
        """None unless all values are steady, and some are a tenant's own."""
        key: list[Hashable] = [self]
        has_tools = False
        for value in (*own_values, *map(context.resolve_or_missing, self.top_names)):
            if isinstance(value, list) and value and all(marks := [*map(mark_of, value)]):
                key += [len(marks), *marks]
                has_tools = True
            elif isinstance(value, Macro) and value.name in self.macros:
                key.append((Macro, value.name))
            elif _is_steady(value, context):
                key.append((type(value), value))
            else:
                return None
        return tuple(key) if has_tools else None


def find_listing(loop: nodes.For, template: nodes.Template) -> Listing | None:
    if not (isinstance(loop.iter, nodes.Name) and loop.iter.name.endswith("tools")) or loop.else_ or loop.recursive:
        return None
    if template.find(nodes.Block) or any(each.name == "random" for each in template.find_all(nodes.Filter)):
        return None
    definitions = Counter(macro.name for macro in template.find_all(nodes.Macro))
    at_top = [node for node in template.body if isinstance(node, nodes.Macro)]
    macros = {macro.name: macro for macro in at_top if definitions[macro.name] == 1}
    own_names = _names_in(loop)
    top_names: set[str] = set()
    called: set[str] = set()
    while pending := ((own_names | top_names) & macros.keys()) - called:
        macro = macros[pending.pop()]
        called.add(macro.name)
        top_names |= _names_in(macro) - {argument.name for argument in macro.args}
    return Listing(tuple(sorted(own_names)), tuple(sorted(top_names)), frozenset(called))


def _names_in(node: nodes.Node) -> set[str]:
    """More than it reads, since some are its own."""
    return {each.name for each in node.find_all(nodes.Name)} | {each.name for each in node.find_all(nodes.NSRef)}


def _is_steady(value: object, context: Context) -> bool:
    if type(value) is str:
        return len(value) <= _MAX_SETTING_CHARACTERS
    if value is missing or value is None or type(value) is bool:
        return True
    return any(value is context.environment.globals.get(name) for name in _STEADY_GLOBALS)
