"""A bounded store of results that are costly to compute again. Threads may share one."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Generic, TypeVar

_ENTRY_BYTES = 300
"""What Python spends on an entry beside its contents."""

_Key = TypeVar("_Key", bound=Hashable)


class Memo(Generic[_Key]):
    """When it is full, the entry that was used longest ago goes."""

    def __init__(self, max_bytes: int, key_bytes: Callable[[_Key], int]) -> None:
        self.used_bytes = 0
        self._max_bytes, self._key_bytes = max_bytes, key_bytes
        self._values: OrderedDict[_Key, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def recall(self, keys: Iterable[_Key]) -> dict[_Key, bytes]:
        """The entries of those keys that are known."""
        known = {}
        with self._lock:
            for key in keys:
                if (value := self._values.get(key)) is not None:
                    known[key] = value
                    self._values.move_to_end(key)
        return known

    def get(self, key: _Key) -> bytes | None:
        with self._lock:
            if (value := self._values.get(key)) is not None:
                self._values.move_to_end(key)
        return value

    def keep(self, entries: Mapping[_Key, bytes]) -> None:
        with self._lock:
            for key, value in entries.items():
                if key not in self._values:
                    self._values[key] = value
                    self.used_bytes += self._size(key, value)
            while self.used_bytes > self._max_bytes:
                self.used_bytes -= self._size(*self._values.popitem(last=False))

    def _size(self, key: _Key, value: bytes) -> int:
        return _ENTRY_BYTES + self._key_bytes(key) + len(value)
