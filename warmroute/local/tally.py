"""Adds up the figures that router processes tell their parent."""

from collections import Counter, defaultdict
from collections.abc import Container
from operator import attrgetter

from warmroute_router.observing.figures import Figures, Key
from warmroute_router.observing.observer import RECENT_REQUESTS
from warmroute_router.observing.records import UsageRecord


class Tally:
    """Counts are only ever added to, so none goes back when a process is lost."""

    def __init__(self) -> None:
        self._counts = Counter[Key]()
        self._requests: defaultdict[str | None, list[UsageRecord]] = defaultdict(list)  # By the tenant's name.
        self._latest: dict[int, Figures] = {}  # By the process's number.

    def add(self, number: int, tenant_name: str | None, figures: Figures) -> None:
        self._latest[number] = figures
        self._counts.update(figures.counts)
        requests = sorted(figures.requests + self._requests[tenant_name], key=attrgetter("time"), reverse=True)
        self._requests[tenant_name] = requests[:RECENT_REQUESTS]

    def forget(self, number: int) -> None:
        """Once the others have heard from the workers all that this process had."""
        self._latest.pop(number, None)

    def total(self, tenant_name: str | None, answering: Container[int]) -> Figures:
        """Only the levels of the processes that are `answering` are known to be current."""
        total = Figures(self._counts, requests=self._requests[tenant_name])
        for number, figures in self._latest.items():
            if number in answering:
                total.levels.update(figures.levels)
            for key, count in figures.worker_counts.items():
                total.worker_counts[key] = max(total.worker_counts[key], count)
        return total
