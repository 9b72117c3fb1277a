"""Contenders take turns in short rounds, since this kind of machine drifts. A ratio compares within one round."""

import asyncio
import statistics
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from rig import cpu_seconds, process_tree

from costs.replies import CheckError, check
from costs.stage import Contender

_QUIET_SECONDS = 0.03
_QUIET_SHARE = 0.1
_SETTLING_TRIES = 100


@dataclass(frozen=True)
class Cost:
    """CPU seconds for one request or chunk."""

    by_process: Mapping[str, float]

    @property
    def seconds(self) -> float:
        return sum(self.by_process.values())


Round = Callable[[], Awaitable[Cost]]


class Meter:
    """Counts the CPU time of a contender's processes, from `start` to `stop`."""

    def __init__(self, contender: Contender) -> None:
        self._contender = contender
        self._pids = self._find_processes()
        self._started: dict[str, float] = {}
        self._stopped: dict[str, float] = {}

    def start(self) -> None:
        self._started = self._read()

    def stop(self) -> None:
        self._stopped = self._read()

    @asynccontextmanager
    async def whole_work(self) -> AsyncIterator[None]:
        """Counts the block and what trails it, such as taking in KV events, but nothing that others have caused."""
        await self.settle()
        self.start()
        yield
        await self.settle()
        self.stop()

    def cost_of_each(self, count: int) -> Cost:
        check(self._find_processes() == self._pids, f"a process of {self._contender.name} began or ended in a round")
        return Cost({name: (self._stopped[name] - self._started[name]) / count for name in self._pids})

    async def settle(self) -> None:
        """Waits until the contender is idle."""
        for _ in range(_SETTLING_TRIES):
            before = cpu_seconds(*self._pids.values())
            await asyncio.sleep(_QUIET_SECONDS)
            if cpu_seconds(*self._pids.values()) - before < _QUIET_SHARE * _QUIET_SECONDS:
                return
        raise CheckError(f"{self._contender.name} stays busy without requests")

    def _find_processes(self) -> dict[str, int]:
        return {f"{process.name()} {process.pid}": process.pid for process in process_tree(self._contender.pid)}

    def _read(self) -> dict[str, float]:
        return {name: cpu_seconds(pid) for name, pid in self._pids.items()}


async def take_turns(count: int, rounds: Mapping[str, Round], unit: str) -> list[list[Cost]]:
    """Prints what one `unit` costs each contender, and returns that by round. A first round only warms up."""
    costs: dict[str, list[Cost]] = {name: [] for name in rounds}
    order = list(rounds)
    for _ in range(count + 1):
        for name in order:
            costs[name].append(await rounds[name]())
        order.reverse()
    for name, each in costs.items():
        print(f"  {name}: {_describe(each[1:], unit)}")
    return [each[1:] for each in costs.values()]


def ratios(ours: Sequence[Cost], theirs: Sequence[Cost]) -> list[float]:
    return [one.seconds / other.seconds for one, other in zip(ours, theirs, strict=True)]


def median_by_process(costs: Sequence[Cost]) -> dict[str, float]:
    return {name: statistics.median(cost.by_process[name] for cost in costs) for name in costs[0].by_process}


def p99(values: Sequence[float]) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[-1]


def _describe(costs: Sequence[Cost], unit: str) -> str:
    seconds = statistics.median(cost.seconds for cost in costs)
    parts = [f"{name}: {part * 1e6:,.0f}" for name, part in median_by_process(costs).items() if part > seconds / 200]
    shares = f" ({', '.join(parts)})" if len(parts) > 1 else ""
    return f"{seconds * 1e6:,.1f} us for each {unit}{shares}, so one core carries {1 / seconds:,.0f} a second"
