"""The numbers that the processes of `--processes` pool, so that any of them can speak for all.

Requests never touch these. They are read off each process's own counts once a second, and whenever an operator asks.
"""

from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from warmroute_router.observing.records import UsageRecord

Key = tuple[str, ...]
"""A metric's series, as its name and the values of its labels, or one of a tenant's totals."""


@dataclass(frozen=True)
class Figures:
    """One process's, whose `counts` and `requests` are only those since it last told any, or the sum of all's."""

    counts: Counter[Key] = field(default_factory=Counter)
    """Of what has happened. These outlast the process that counted them."""
    levels: Counter[Key] = field(default_factory=Counter)
    """Of what a process has now, such as waiting requests."""
    worker_counts: Counter[Key] = field(default_factory=Counter)
    """Of what has happened on a worker. Every process hears of the same, so the highest stands."""
    requests: list[UsageRecord] = field(default_factory=list)
    """Of the tenant that was asked about, the newest first."""


AskAll = Callable[[str | None], Awaitable[Figures]]
"""Gets the figures of all processes, with the requests of the tenant of this name. Raises UnavailableError."""
