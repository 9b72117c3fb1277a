"""What every place that keeps KV beside the device has in common, and the simplest of them: host memory.

A store keeps whole entries, each as the bytes of its block, under the names that they have on the device.
"""

from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from warmroute_index.events import BlockRemoved, BlockStored, CacheEvent
from warmroute_index.tiers import Tier
from warmroute_workers.cache.pool import BlockName


def name_of(entry: BlockStored) -> BlockName:
    return entry.group, entry.digests[-1]


class Transfer:
    """The bytes of some entries on their way here, in the order in which they were asked for.

    Its source may be on any thread. One that lacks an entry, or breaks, ends it early.
    """

    def __init__(self, on_news: Callable[[], None]) -> None:
        self.arrived: deque[memoryview] = deque()
        self.has_ended = False
        self.is_cancelled = False
        """Nobody needs the rest."""
        self._on_news = on_news

    def deliver(self, payloads: Iterable[memoryview], *, is_last: bool) -> None:
        self.arrived.extend(payloads)
        self.has_ended = is_last
        self._on_news()


class KvStore(ABC):
    """Stays within its size by dropping what was least recently used. Only the engine's thread calls it."""

    tier: Tier

    def __init__(self, capacity_bytes: int, entry_bytes: tuple[int, ...]) -> None:
        """`entry_bytes` is what an entry of each cache group takes."""
        self.capacity_bytes = capacity_bytes
        self.used_bytes = 0
        self.on_failure: Callable[[], None] = lambda: None
        """Called on any thread when `drop_failed` has something to do."""
        self.entry_bytes = entry_bytes
        self._names: OrderedDict[BlockName, None] = OrderedDict()
        self._events: list[CacheEvent] = []

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def take_events(self) -> list[CacheEvent]:
        self.drop_failed()
        events, self._events = self._events, []
        return events

    def drop_failed(self) -> None:  # noqa: B027 (Not every store can fail.)
        """Drop the entries that another thread could not write or read."""

    def close(self) -> None:  # noqa: B027
        """Call this once the engine has stopped."""

    def keep(self, entry: BlockStored, copy: Callable[[], memoryview]) -> None:
        """Count the entry as just used. `copy` is called only if its bytes are needed."""
        name = name_of(entry)
        if name in self._names:
            self._names.move_to_end(name)
        elif self._accepts(self.entry_bytes[entry.group]):
            self._shrink_to(self.capacity_bytes - self.entry_bytes[entry.group])
            self._write(entry, copy())
            self._add(entry)

    @abstractmethod
    def read(self, names: list[BlockName], transfer: Transfer) -> None:
        """Begin to deliver entries that it holds. This never waits."""

    def _accepts(self, size_bytes: int) -> bool:
        return size_bytes <= self.capacity_bytes

    @abstractmethod
    def _write(self, entry: BlockStored, payload: memoryview) -> None: ...

    @abstractmethod
    def _erase(self, name: BlockName) -> None: ...

    def _add(self, entry: BlockStored) -> None:
        self._names[name_of(entry)] = None
        self.used_bytes += self.entry_bytes[entry.group]
        self._events.append(replace(entry, tier=self.tier))

    def _drop(self, name: BlockName) -> None:
        group, digest = name
        del self._names[name]
        self.used_bytes -= self.entry_bytes[group]
        self._events.append(BlockRemoved(digest, group, self.tier))
        self._erase(name)

    def _shrink_to(self, size_bytes: int) -> None:
        while self.used_bytes > size_bytes:
            self._drop(next(iter(self._names)))


class HostStore(KvStore):
    tier = Tier.HOST

    def __init__(self, capacity_bytes: int, entry_bytes: tuple[int, ...]) -> None:
        super().__init__(capacity_bytes, entry_bytes)
        self.payloads: dict[BlockName, memoryview] = {}

    def read(self, names: list[BlockName], transfer: Transfer) -> None:
        transfer.deliver([self.payloads[name] for name in names], is_last=True)

    def demote(self, name: BlockName) -> None:
        """Make an entry the next to go, if it is here."""
        if name in self._names:
            self._names.move_to_end(name, last=False)

    def _write(self, entry: BlockStored, payload: memoryview) -> None:
        self.payloads[name_of(entry)] = payload

    def _erase(self, name: BlockName) -> None:
        del self.payloads[name]
