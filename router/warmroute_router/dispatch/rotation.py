"""Takes workers that fail, hang, sleep or crawl out of use, and brings them back.

Rules:

- A fault counts against a well server only once another has taken the same prompt. So neither a bad request nor an
  error that all servers share takes any out. The last well one is never taken out for faults.
- Whoever watches a server says that it hangs or sleeps. Its silent prompts are then offered a move.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextvars import Context
from typing import NoReturn

from warmroute_router.dispatch.link import JobTaker
from warmroute_router.observing.metrics import Metrics
from warmroute_router.placement.health import Cause
from warmroute_router.placement.placer import Placer
from warmroute_router.placement.worker_state import WorkerState

logger = logging.getLogger(__name__)

_REVIEW_SECONDS = 0.25
_MOST_STRETCH = 4
_SLOW_RATIO = 10
"""Below this, a slow worker is merely priced higher."""


class Rotation:
    def __init__(
        self, links: Mapping[WorkerState, JobTaker], placer: Placer, metrics: Metrics, on_change: Callable[[], None]
    ) -> None:
        self._links = links
        self._placer = placer
        self._metrics = metrics
        self._on_change = on_change

    def blame(self, worker: WorkerState, fault: str) -> None:
        others_are_well = any(not other.health.is_ailing for other in self._links if other is not worker)
        if worker.health.note_fault() and others_are_well and worker in self._links:
            reason = f"it fails requests that others take ({fault})"
            self._announce(worker, Cause.FAILING, reason)
            worker.health.rest(reason, time.monotonic())

    async def review_forever(self) -> NoReturn:
        """A router with many models looks more rarely at one whose workers are all well."""
        unwell: list[WorkerState] = []
        while True:
            await asyncio.sleep(_REVIEW_SECONDS * (1 if unwell else min(self._placer.speeds_stretch, _MOST_STRETCH)))
            self._review()
            unwell = [worker for worker in self._links if worker.health.cause]
            for worker in unwell:
                if worker.health.is_stalled and (link := self._links.get(worker)):
                    link.tell_of_stall()

    def _review(self) -> None:
        now = time.monotonic()
        speeds = self._placer.speeds_at(now)
        for worker, own in zip(self._placer.workers, speeds.each, strict=True):
            if ailment := worker.report.gauges.ailment:
                self._keep_out(worker, Cause.ASLEEP if ailment.is_asleep else Cause.HUNG, ailment.reason, now)
            elif own is not speeds.typical and (ratio := speeds.times_slower(own)) >= _SLOW_RATIO:
                self._keep_out(worker, Cause.SLOW, f"it takes {ratio:.0f} times as long as the others", now)
            elif worker.health.mend(now):
                if not worker.health.cause:
                    logger.warning("worker %r is well again", worker.member.name)
                self._on_change()

    def _keep_out(self, worker: WorkerState, cause: Cause, reason: str, now: float) -> None:
        if not worker.health.is_out or worker.health.cause is not cause:
            self._announce(worker, cause, reason)
        worker.health.keep_out(cause, reason, now)

    def _announce(self, worker: WorkerState, cause: Cause, reason: str) -> None:
        # In a context of its own, or the line would carry the id of some request.
        Context().run(logger.warning, "worker %r gets no work for now: %s", worker.member.name, reason)
        self._metrics.ejections[cause.value] += 1
        self._placer.place_anew(worker)
        self._on_change()
