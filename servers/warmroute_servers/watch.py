"""Watches one rank of a server: how fast it is, and whether it hangs or sleeps behind a good health check.

Rules:

- A rank that owes answers must show signs of work. A new job's first token is one. So is a change in its metrics or its
  cache, unless the metrics fail to account for the jobs that wait.
- Without one, it is sent a trial of one token. It hangs if that stays unanswered for well over the time that its
  prompts should take, since a server in one long step looks just like a hung one. If it sends no events and only its
  metrics are late, the verdict waits for them.
- Once it hangs, only an answer clears it.
- A working rank that keeps showing fewer requests than it has long owed has lost some, as behind a broken proxy. It
  counts as hung for a moment, so that they move.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import Protocol

from warmroute_proto.errors import UpstreamError
from warmroute_proto.link.jobs import Ailment, Gauges, Speeds
from warmroute_servers.backend import Reading
from warmroute_servers.slot_meter import SlotMeter
from warmroute_servers.speed_meter import SpeedMeter
from warmroute_servers.upstream import ServerLostError

_QUIET_SECONDS = 1.5
_TRIAL_SECONDS = 3.0
_OLD_JOB_SECONDS = 30.0
"""Before that, a server may still be fetching a request's images."""
_SHORTFALLS = 3
"""One may only mean that a reply is on its way."""
_LATE_METRICS_SECONDS = 25.0
_PREFILL_MARGIN = 3
_STEP_TOKENS = 16_384
"""The most that one step takes of several prompts."""
_UNTIMED_TOKENS_PER_SECOND = 40.0
"""Assumed of the longest prompt until some server has been timed. It is a slow CPU's."""

_ASLEEP = Ailment("it is asleep", is_asleep=True)
_HUNG = Ailment("it takes requests and does not answer them")


class WatchedJob(Protocol):
    began_at: float
    prompt_tokens: int
    prefill_tokens: int
    """Those that the server is not yet known to have computed."""
    is_pinned: bool
    """False if the server may have given it to another rank."""


class RankWatch:
    def __init__(
        self, try_engine: Callable[[], Awaitable[None]], find_usual_rate: Callable[[], float] = lambda: 0.0
    ) -> None:
        """`find_usual_rate` gives the prefill speed to assume while this rank's is unknown, or 0."""
        self.meter = SpeedMeter()
        self._slot_meter = SlotMeter()
        self._try_engine = try_engine
        self._find_usual_rate = find_usual_rate
        self._reading = Reading()
        self._read_at = -math.inf
        self._healthy_at = -math.inf
        self._sends_events = False
        self._pinned_tokens = 0
        self._computed_tokens = 0  # Since the last reading.
        self._has_moved = False
        self._is_hung = False
        self._shortfalls: list[float] = []  # When each was seen.
        self._lost_jobs_at = -math.inf
        self._quiet_since = time.monotonic()
        self._trial: asyncio.Task[None] | None = None
        self._tried_at = 0.0
        self._tokens_ahead: list[float] = []

    @property
    def gauges(self) -> Gauges:
        is_hung = self._is_hung or time.monotonic() - self._lost_jobs_at < _QUIET_SECONDS
        return Gauges(
            pinned_tokens=self._pinned_tokens,
            prefill_tokens_per_second=self.meter.prefill_tokens_per_second,
            preemptions=self._reading.preemptions,
            prefill_slowness=self.meter.prefill.slowness,
            decode_slowness=self.meter.decode.slowness,
            ailment=_ASLEEP if self._reading.is_asleep else _HUNG if is_hung else None,
            tiers=self.meter.loads.gauges,
            slots=self._slot_meter.slots,
        )

    @property
    def has_deferred_jobs(self) -> bool:
        return self._reading.deferred > 0

    def take(self, reading: Reading, cache_tokens: int, jobs: Collection[WatchedJob]) -> None:
        last = self._reading
        self._reading = reading
        self._read_at = time.monotonic()
        self._slot_meter.take(reading, self._read_at)
        if (reading.totals, reading.pinned_share) != (last.totals, last.pinned_share):
            self._has_moved = True
            self._look_for_lost_jobs(jobs)
        self._pinned_tokens = round(reading.pinned_share * cache_tokens)
        prefill_tokens = self._computed_tokens + sum(job.prefill_tokens for job in jobs)
        self._computed_tokens = 0
        self.meter.take(reading, cache_tokens, prefill_tokens, time.monotonic())

    def note_health(self) -> None:
        self._healthy_at = time.monotonic()

    def note_events(self) -> None:
        self._sends_events = True
        self._has_moved = True

    def note_work(self, job: WatchedJob) -> None:
        """The job's prompt has been computed, or its reply has ended."""
        self._computed_tokens += job.prefill_tokens
        job.prefill_tokens = 0
        self._has_moved = True
        if job.began_at >= self._quiet_since:
            self._clear()

    def examine(self, jobs: Collection[WatchedJob]) -> None:
        """Call this about once a second, whether or not readings come."""
        now = time.monotonic()
        is_reading_late = _QUIET_SECONDS < self._healthy_at - self._read_at < _LATE_METRICS_SECONDS
        if is_reading_late:
            is_working = self._has_moved or not self._sends_events
        else:
            is_working = self._has_moved and self._accounts_for(len(jobs))
        self._has_moved = False
        if self._is_hung or self._reading.is_asleep:
            self.meter.forget()
        if self._reading.is_asleep or (not self._is_hung and (is_working or not jobs)):
            self._clear()
        elif self._trial:
            self._is_hung |= now - self._tried_at > _TRIAL_SECONDS + self._step_seconds()
        elif now - self._quiet_since >= _QUIET_SECONDS:
            self._tokens_ahead = [_weigh_prefill(job) for job in jobs]
            self._tried_at = now
            self._trial = asyncio.create_task(self._try_until_answered())

    def stop(self) -> None:
        if self._trial:
            self._trial.cancel()
            self._trial = None

    def _accounts_for(self, jobs: int) -> bool:
        reading = self._reading
        return reading.waiting != 0 or reading.running >= jobs

    def _look_for_lost_jobs(self, jobs: Collection[WatchedJob]) -> None:
        now = time.monotonic()
        old = [job.began_at for job in jobs if job.is_pinned and now - job.began_at > _OLD_JOB_SECONDS]
        self._shortfalls = [seen_at for seen_at in self._shortfalls if old and seen_at > min(old) + _OLD_JOB_SECONDS]
        if not self._accounts_for(len(old)):
            self._shortfalls.append(now)
        if len(self._shortfalls) >= _SHORTFALLS:
            self._lost_jobs_at = now

    def _step_seconds(self) -> float:
        longest = max(self._tokens_ahead, default=0)
        rate = self.meter.prefill_tokens_per_second or self._find_usual_rate()
        if not rate:
            return longest / _UNTIMED_TOKENS_PER_SECOND
        return _PREFILL_MARGIN * max(longest, min(sum(self._tokens_ahead), _STEP_TOKENS)) / rate

    def _clear(self) -> None:
        self._is_hung = False
        self._quiet_since = time.monotonic()
        self.stop()

    async def _try_until_answered(self) -> None:
        while True:
            try:
                with suppress(UpstreamError):  # A refusal is an answer, and routers see those themselves.
                    await self._try_engine()
            except ServerLostError:
                await asyncio.sleep(_QUIET_SECONDS)
            else:
                self._clear()
                return


def _weigh_prefill(job: WatchedJob) -> float:
    """In tokens at a prompt's start. Later ones attend to more, and so take longer."""
    seconds = Speeds().prefill_seconds(job.prompt_tokens - job.prefill_tokens, job.prompt_tokens)
    return seconds / Speeds.prefill_token_seconds
