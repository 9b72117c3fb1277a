"""Sees every request end, once, and tells the metrics, the logs and the status page."""

import asyncio
import logging
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from warmroute_host.logs import current_request_id
from warmroute_router.observing.metrics import Metrics
from warmroute_router.observing.records import Outcome
from warmroute_router.observing.trace import Trace
from warmroute_router.observing.usage_log import UsageLog

logger = logging.getLogger(__name__)

RECENT_REQUESTS = 50
_RECENT_PROMPTS = 16
_CLOSE_SECONDS = 2.0
_LOGGED_FIELDS = ("route", "key_name", "outcome", "seconds", "failovers")


@dataclass
class Activity:
    """One tenant's. It is for the status page, so a long list of prompts is cut short."""

    saved_prefill_seconds: float = 0.0
    traces: deque[Trace] = field(default_factory=lambda: deque(maxlen=RECENT_REQUESTS))
    """The newest first."""


class Observer:
    def __init__(self, metrics: Metrics, usage_log: UsageLog | None) -> None:
        self.metrics = metrics
        self.activity: defaultdict[str, Activity] = defaultdict(Activity)
        self._usage_log = usage_log
        self._open_traces = 0
        self._none_open = asyncio.Event()
        self._none_open.set()

    @contextmanager
    def trace(
        self, route: str, headers: Iterable[tuple[str | bytes, str | bytes]], *, is_recorded: bool
    ) -> Iterator[Trace]:
        """Every call gets an id, but only those that generate are recorded. Without an outcome, one is cancelled."""
        trace = Trace(self.metrics, route, headers)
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
            current_request_id.reset(token)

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
            if len(trace.usage.prompts) > _RECENT_PROMPTS:
                trace.usage = replace(trace.usage, prompts=trace.usage.prompts[:_RECENT_PROMPTS])
            activity = self.activity[trace.tenant.name]
            activity.saved_prefill_seconds += trace.saved_seconds
            activity.traces.appendleft(trace)
