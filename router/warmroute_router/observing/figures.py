"""The numbers that the processes of `--processes` pool, so that any of them can speak for all.

Requests never touch these. They are read off each process's own counts once a second, and whenever an operator asks.
"""

from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple, TypeVar

from warmroute_router.observing.records import UsageRecord

_Value = TypeVar("_Value")

Key = tuple[str, ...]
"""A metric's series, as its name and the values of its labels, or one of a tenant's totals."""

MinuteSums = dict[int, defaultdict[str, Counter[str]]]
"""By the minute since 1970, and then by the tenant's name."""

EVERYONE = "*"
"""Stands for all tenants. No key can have this name."""
RECENT_REQUESTS = 50


class Wanted(NamedTuple):
    """Whose recent requests."""

    tenant_name: str
    request_id: str = ""
    """If given, only those with this id, from further back."""

    def pick(self, by_tenant: Mapping[str, _Value]) -> list[_Value]:
        return [value for name, value in by_tenant.items() if self.tenant_name in (name, EVERYONE)]


def newest_of(records: Iterable[UsageRecord]) -> list[UsageRecord]:
    return sorted(records, key=attrgetter("time"), reverse=True)[:RECENT_REQUESTS]


@dataclass(frozen=True)
class Minute:
    """Of the requests that ended in it."""

    prompt_tokens: int
    """Only of those whose cached tokens are known."""
    cached_tokens: int
    mean_first_token_seconds: float | None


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
    """Those that were wanted, the newest first."""
    new_minutes: MinuteSums = field(default_factory=dict)
    """What one process has added to the history since it last told any."""
    last_hour: list[Minute] = field(default_factory=list)
    """Of all processes, for the tenant whose requests were wanted."""


AskAll = Callable[[Wanted | None], Awaitable[Figures]]
"""Gets the figures of all processes, with the requests that are wanted. Raises UnavailableError."""
