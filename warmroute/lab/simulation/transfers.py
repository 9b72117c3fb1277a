"""The time that KV takes from host memory and from peers. No bytes move."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial

from warmroute.lab.simulation.clock import Alarm, Clock
from warmroute_proto.link.wire import WantedEntry
from warmroute_workers.cache.pool import BlockName
from warmroute_workers.cache.stores import HostStore, Transfer
from warmroute_workers.cache.tiers import Tiers

_HOST_BYTES_PER_SECOND = 50e9
_PULL_START_SECONDS = 0.005


@dataclass(eq=False)
class _Flow:
    ends: tuple[Hashable, ...]
    left_bytes: float
    on_done: Callable[[], None]
    bytes_per_second: float = 0.0


class Wires:
    """Of one speed. The flows at an end share it equally, and each goes at the pace of its busiest end."""

    def __init__(self, clock: Clock, bytes_per_second: float) -> None:
        self._clock = clock
        self._bytes_per_second = bytes_per_second
        self._alarm = Alarm(clock, self._finish_next)
        self._flows: list[_Flow] = []
        self._planned_at = 0.0

    def send(self, ends: tuple[Hashable, ...], size_bytes: int, on_done: Callable[[], None]) -> None:
        self._flows.append(_Flow(ends, size_bytes, on_done))
        self._plan()

    def _finish_next(self) -> None:
        flow = min(self._flows, key=_seconds_left)
        self._flows.remove(flow)
        self._plan()
        flow.on_done()

    def _plan(self) -> None:
        now = self._clock.now
        users = Counter(end for flow in self._flows for end in flow.ends)
        for flow in self._flows:
            flow.left_bytes = max(0.0, flow.left_bytes - flow.bytes_per_second * (now - self._planned_at))
            flow.bytes_per_second = self._bytes_per_second / max(users[end] for end in flow.ends)
        self._planned_at = now
        self._alarm.set(now + min(map(_seconds_left, self._flows)) if self._flows else None)


def _seconds_left(flow: _Flow) -> float:
    return flow.left_bytes / flow.bytes_per_second


class TimedHostStore(HostStore):
    """Writes are free."""

    def __init__(self, clock: Clock, capacity_bytes: int, block_bytes: int) -> None:
        super().__init__(capacity_bytes, (block_bytes,))
        self._bus = Wires(clock, _HOST_BYTES_PER_SECOND)
        self._block_bytes = block_bytes

    def read(self, names: list[BlockName], transfer: Transfer) -> None:
        deliver = partial(transfer.deliver, [self.payloads[name] for name in names], is_last=True)
        self._bus.send(("bus",), len(names) * self._block_bytes, deliver)


@dataclass
class TimedPeers:
    """One worker's way to the others. Pulling costs neither side any compute."""

    clock: Clock
    links: Wires
    address: str
    tiers: Mapping[str, Tiers]
    """Of all workers, by address."""

    def pull(self, address: str, entries: list[WantedEntry], transfer: Transfer) -> None:
        peer = self.tiers[address]

        def send(payloads: list[memoryview]) -> None:
            ends = ("out", address), ("in", self.address)
            deliver = partial(transfer.deliver, payloads, is_last=True)
            self.links.send(ends, len(payloads) * peer.memory.page_bytes, deliver)

        self.clock.call_at(self.clock.now + _PULL_START_SECONDS, partial(peer.export, entries, send))
