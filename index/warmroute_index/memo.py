"""A bounded store of results that are costly to compute again. Threads may share one."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Generic, TypeVar

import msgspec

_ENTRY_BYTES = 300
"""What Python spends on an entry beside its contents."""

_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value")


class _Entry(msgspec.Struct, Generic[_Value], gc=False):
    value: _Value
    size_bytes: int
    is_used: bool = False
    """Since it joined the line."""


class Memo(Generic[_Key, _Value]):
    """When it is full, the oldest entry goes, unless it has been used. Then it joins the line again.

    That keeps about what an LRU cache would, and a hit takes no lock and moves nothing.
    """

    def __init__(self, max_bytes: int, measure: Callable[[_Key, _Value], int]) -> None:
        self.used_bytes = 0
        self._max_bytes = max_bytes
        self._measure = measure
        self._entries: OrderedDict[_Key, _Entry[_Value]] = OrderedDict()
        self._lock = threading.Lock()

    def recall(self, keys: Iterable[_Key]) -> dict[_Key, _Value]:
        """The entries of those keys that are known."""
        return {key: value for key in keys if (value := self.get(key)) is not None}

    def get(self, key: _Key) -> _Value | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        entry.is_used = True
        return entry.value

    def keep(self, values: Mapping[_Key, _Value]) -> None:
        """Each takes the place of any that has its key. One that is too large by itself is not kept."""
        with self._lock:
            for key, value in values.items():
                if former := self._entries.pop(key, None):
                    self.used_bytes -= former.size_bytes
                size_bytes = _ENTRY_BYTES + self._measure(key, value)
                if size_bytes <= self._max_bytes:
                    self._shrink_to(self._max_bytes - size_bytes)
                    self._entries[key] = _Entry(value, size_bytes)
                    self.used_bytes += size_bytes

    def _shrink_to(self, size_bytes: int) -> None:
        while self.used_bytes > size_bytes:
            key, oldest = next(iter(self._entries.items()))
            if oldest.is_used:
                oldest.is_used = False
                self._entries.move_to_end(key)
            else:
                del self._entries[key]
                self.used_bytes -= oldest.size_bytes
