"""Adds up the figures that router processes tell their parent."""

import time
from collections import Counter, defaultdict
from collections.abc import Container
from itertools import chain

from warmroute_router.observing.figures import Figures, Key, Wanted, newest_of
from warmroute_router.observing.history import History
from warmroute_router.observing.records import UsageRecord


class Tally:
    """Counts are only ever added to, so none goes back when a process is lost."""

    def __init__(self) -> None:
        self._counts = Counter[Key]()
        self._requests: defaultdict[str, list[UsageRecord]] = defaultdict(list)  # By the tenant's name.
        self._history = History()
        self._latest: dict[int, Figures] = {}  # By the process's number.

    def add(self, number: int, wanted: Wanted | None, figures: Figures) -> None:
        self._latest[number] = figures
        self._counts.update(figures.counts)
        self._history.take(figures.new_minutes)
        if wanted and not wanted.request_id:  # Those were handed over, and are told only once.
            for record in reversed(figures.requests):
                name = record.key_name or ""
                self._requests[name] = newest_of([record, *self._requests[name]])

    def forget(self, number: int) -> None:
        """Once the others have heard from the workers all that this process had."""
        self._latest.pop(number, None)

    def total(self, wanted: Wanted | None, answering: Container[int]) -> Figures:
        """Only the levels of the processes that are `answering` are known to be current."""
        total = Figures(self._counts, requests=newest_of(chain(*wanted.pick(self._requests))) if wanted else [])
        if wanted:
            total.last_hour.extend(self._history.last_hour(wanted.tenant_name, time.time()))
        for number, figures in self._latest.items():
            if number in answering:
                total.levels.update(figures.levels)
            for key, count in figures.worker_counts.items():
                total.worker_counts[key] = max(total.worker_counts[key], count)
        return total
