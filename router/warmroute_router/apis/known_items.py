"""Remembers what has been made of each message and tool, so that a turn decodes and reads only its new ones."""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import is_dataclass
from typing import Any, NamedTuple, TypeVar

import msgspec

from warmroute_index.memo import Memo
from warmroute_router.apis.skimming import decode_item, skimmed_items
from warmroute_router.errands import leave_the_loop

MAX_BYTES = 2**27
"""About 8 million tokens."""

_NEW_BYTES = 2**14
_NEW_ITEMS = 16
"""What may be new in a turn that is read on the event loop."""

_OBJECT_BYTES = 400
"""What an item's own objects take."""

_Result = TypeVar("_Result")

_Key = tuple[str, bytes]
"""Whose item it is, and its JSON."""


class _Readings(NamedTuple):
    results: dict[Callable[[Any], Any], Any]
    """By the function that gave them."""
    size_bytes: int


_UNREAD = _Readings({}, 0)


class _Item:
    """One request's hold on an item."""

    __slots__ = ("_decoded", "_key", "_memo", "_size_bytes", "results")

    def __init__(self, memo: Memo[_Key, _Readings], key: _Key) -> None:
        self._memo = memo
        self._key = key
        self.results, self._size_bytes = memo.get(key) or _UNREAD
        self._decoded: object = None

    @property
    def text_bytes(self) -> int:
        return len(self._key[1])

    def read_anew(self, read: Callable[[Any], _Result]) -> _Result:
        if self._decoded is None:
            self._decoded = decode_item(self._key[1])
        result = read(self._decoded)
        self.results = {**self.results, read: result}
        self._size_bytes += _weigh(result)
        self._memo.keep({self._key: _Readings(self.results, self._size_bytes)})
        return result


class KnownItems:
    """Threads may share one."""

    def __init__(self) -> None:
        self.readings: Memo[_Key, _Readings] = Memo(MAX_BYTES, _measure)

    def recall(self, fields: dict[str, Any], owner: str) -> dict[str, Any]:
        """Skimmed fields, with their items ready for `read_each`. Owners share nothing, so timing tells nothing."""
        recalled = {
            name: [_Item(self.readings, (owner, bytes(item))) for item in items]
            for name, items in skimmed_items(fields).items()
        }
        unread_bytes = [item.text_bytes for items in recalled.values() for item in items if not item.results]
        has_new_tools = not all(tool.results for tool in recalled.get("tools", ()))  # They may take a template long.
        if has_new_tools or len(unread_bytes) > _NEW_ITEMS or sum(unread_bytes) > _NEW_BYTES:
            leave_the_loop()
        return fields | recalled


def read_each(read: Callable[[Any], _Result], items: Iterable[Any]) -> Iterator[_Result]:
    """Like `map`, for items that are decoded or recalled. Raises HttpError, and whatever `read` does.

    `read` must depend on the item alone and leave it as it is. Its results are shared between requests.
    """
    for item in items:
        if type(item) is not _Item:
            yield read(item)
        elif read in item.results:
            yield item.results[read]
        else:
            yield item.read_anew(read)


def _measure(key: _Key, readings: _Readings) -> int:
    return _OBJECT_BYTES + len(key[1]) + readings.size_bytes


def _weigh(result: object) -> int:
    """The bytes that it takes, with all that it holds."""
    parts = [result]
    for part in parts:
        if isinstance(part, str):
            continue
        if isinstance(part, dict):
            parts += part.keys()
            parts += part.values()
        elif isinstance(part, list | tuple):
            parts += part
        elif isinstance(part, msgspec.Struct):
            parts += filter(None, msgspec.structs.astuple(part))
        elif is_dataclass(part):
            parts += [getattr(part, name) for name in part.__dataclass_fields__]
    return sum(map(sys.getsizeof, parts))
