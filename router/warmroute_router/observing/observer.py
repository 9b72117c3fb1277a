"""Sees every request end, once, and tells the metrics, the logs and the status page."""

import asyncio
import logging
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from operator import attrgetter

from warmroute_host.logs import current_request_id
from warmroute_router.observing.figures import RECENT_REQUESTS, Key, Wanted
from warmroute_router.observing.history import History
from warmroute_router.observing.metrics import Metrics
from warmroute_router.observing.records import Outcome, UsageRecord
from warmroute_router.observing.spans import Spans
from warmroute_router.observing.totals import count_request
from warmroute_router.observing.trace import Trace
from warmroute_router.observing.usage_log import UsageLog

logger = logging.getLogger(__name__)

EXPLAINED_REQUESTS = 1000
"""Of each tenant."""
_RECENT_PROMPTS = 16
_CLOSE_SECONDS = 2.0
_LOGGED_FIELDS = ("route", "key_name", "outcome", "seconds", "failovers")


@dataclass
class Activity:
    """One tenant's. It is for the status page and for `explain`, so a long list of prompts is cut short."""

    traces: deque[Trace] = field(default_factory=lambda: deque(maxlen=RECENT_REQUESTS))
    """The newest first."""
    by_id: OrderedDict[str, Trace] = field(default_factory=OrderedDict)

    def add(self, trace: Trace) -> None:
        if len(trace.usage.prompts) > _RECENT_PROMPTS:
            trace.usage = replace(trace.usage, prompts=trace.usage.prompts[:_RECENT_PROMPTS])
            trace.misses = trace.misses[:_RECENT_PROMPTS]
        self.traces.appendleft(trace)
        self.by_id[trace.id] = trace
        self.by_id.move_to_end(trace.id)
        if len(self.by_id) > EXPLAINED_REQUESTS:
            self.by_id.popitem(last=False)


class Observer:
    def __init__(self, metrics: Metrics, usage_log: UsageLog | None, spans: Spans | None) -> None:
        self.metrics = metrics
        self.activity: defaultdict[str, Activity] = defaultdict(Activity)
        self.counts = Counter[Key]()
        """See totals.py."""
        self.history = History()
        self._usage_log = usage_log
        self._spans = spans
        self._open_traces = 0
        self._none_open = asyncio.Event()
        self._none_open.set()

    @contextmanager
    def trace(
        self, route: str, headers: Iterable[tuple[str | bytes, str | bytes]], *, is_recorded: bool
    ) -> Iterator[Trace]:
        """Every call gets an id, but only those that generate are recorded. Without an outcome, one is cancelled."""
        trace = Trace(self.metrics, route, headers)
        trace.is_recorded = is_recorded
        token = current_request_id.set(trace.id)
        self._open_traces += 1
        self._none_open.clear()
        try:
            yield trace
        except Exception:
            trace.end(Outcome.ERROR)
            raise
        finally:
            self._open_traces -= 1
            if not self._open_traces:
                self._none_open.set()
            if is_recorded:
                self._record(trace)
                if self._spans:
                    self._spans.export(trace, headers)
            current_request_id.reset(token)

    def find_requests(self, wanted: Wanted) -> list[UsageRecord]:
        activities = wanted.pick(self.activity)
        if wanted.request_id:
            traces = [trace for activity in activities if (trace := activity.by_id.get(wanted.request_id))]
        else:
            traces = [trace for activity in activities for trace in activity.traces]
        traces.sort(key=attrgetter("ended_at"), reverse=True)
        return [trace.to_record() for trace in traces[:RECENT_REQUESTS]]

    async def close(self) -> None:
        """Requests that a stop has cut off need a turn of the loop to leave their records."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._none_open.wait(), _CLOSE_SECONDS)

    def _record(self, trace: Trace) -> None:
        trace.close()
        level = logging.WARNING if trace.outcome is Outcome.ERROR or trace.failovers else logging.INFO
        if logger.isEnabledFor(level):
            record = trace.to_record()
            logger.log(level, "a request ended", extra={"fields": {n: getattr(record, n) for n in _LOGGED_FIELDS}})
        if self._usage_log:
            self._usage_log.write(trace.to_record())
        if trace.tenant:
            count_request(self.counts, trace, trace.tenant.name)
            tokens = trace.usage.prompt_tokens, trace.usage.cached_tokens
            self.history.add(trace.tenant.name, trace.ended_at, *tokens, trace.first_token_seconds)
            self.activity[trace.tenant.name].add(trace)
