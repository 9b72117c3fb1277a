"""A bounded store of results that are costly to compute again. Threads may share one."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Generic, TypeVar

_ENTRY_BYTES = 300
"""What Python spends on an entry beside its contents."""

_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value")


class Memo(Generic[_Key, _Value]):
    """When it is full, the entry that was used longest ago goes."""

    def __init__(self, max_bytes: int, measure: Callable[[_Key, _Value], int]) -> None:
        """`measure` must give the same for an entry every time."""
        self.used_bytes = 0
        self._max_bytes = max_bytes
        self._measure = measure
        self._values: OrderedDict[_Key, _Value] = OrderedDict()
        self._lock = threading.Lock()

    def recall(self, keys: Iterable[_Key]) -> dict[_Key, _Value]:
        """The entries of those keys that are known."""
        return {key: value for key in keys if (value := self.get(key)) is not None}

    def get(self, key: _Key) -> _Value | None:
        with self._lock:
            if (value := self._values.get(key)) is not None:
                self._values.move_to_end(key)
        return value

    def keep(self, entries: Mapping[_Key, _Value]) -> None:
        """Each takes the place of any that has its key."""
        with self._lock:
            for key, value in entries.items():
                if key in self._values:
                    self.used_bytes -= self._size(key, self._values.pop(key))
                self._values[key] = value
                self.used_bytes += self._size(key, value)
            while self.used_bytes > self._max_bytes:
                self.used_bytes -= self._size(*self._values.popitem(last=False))

    def _size(self, key: _Key, value: _Value) -> int:
        return _ENTRY_BYTES + self._measure(key, value)
