"""One simulated worker. As in a live one, commands and reports pass only between steps."""

from array import array
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from warmroute.lab.simulation.clock import Alarm, Clock
from warmroute.lab.simulation.transfers import TimedHostStore
from warmroute.lab.trace import TracedRequest
from warmroute_index.events import CacheEvent
from warmroute_index.hashing import packed_encoding
from warmroute_index.layout import Layout
from warmroute_proto.link.jobs import Gauges, Load, Pull, Sampling, Speeds
from warmroute_router.placement.tickets import Ticket
from warmroute_workers.cache.budget import Budget
from warmroute_workers.cache.loader import Loader
from warmroute_workers.cache.manager import CacheManager
from warmroute_workers.cache.scheduler import Scheduler
from warmroute_workers.cache.sequence import Chunk, Sequence
from warmroute_workers.cache.tiers import Tiers
from warmroute_workers.core.simulated import SIMULATED_LIMITS, SIMULATED_TOKEN_BYTES, SimulatedMemory
from warmroute_workers.core.speed_meter import SpeedMeter, StepWork, count_work


@dataclass(eq=False)
class Job:
    number: int
    request: TracedRequest
    keys: list[bytes]
    ticket: Ticket
    router: int
    arrived_at: float
    on_answered: Callable[[], None] = lambda: None
    pull: Pull | None = None
    first_token_at: float | None = None
    cached_tokens: int | None = None
    prefill_tokens: int = 0
    """What is left to compute of the prompt."""


class Engine:
    def __init__(
        self,
        clock: Clock,
        layout: Layout,
        cache_tokens: int,
        host_tokens: int,
        speeds: Speeds,
        on_progress: Callable[[list[Job], list[Job]], None],
    ) -> None:
        """`on_progress` gets the jobs that have drawn their first token, and those that have ended."""
        self.cache = CacheManager(layout, Budget.for_tokens(layout, (1,), cache_tokens))
        block_bytes = layout.hash_unit_tokens * SIMULATED_TOKEN_BYTES
        host = TimedHostStore(clock, host_tokens * SIMULATED_TOKEN_BYTES, block_bytes) if host_tokens else None
        self.tiers = Tiers(self.cache, SimulatedMemory(block_bytes), host)
        self.loader = Loader(self.cache, self.tiers, landing_tokens=cache_tokens, clock=lambda: clock.now)
        self.loader.wake_by(self._wake)
        self._scheduler = Scheduler(self.cache, SIMULATED_LIMITS, loader=self.loader)
        self._clock, self._speeds, self._on_progress = clock, speeds, on_progress
        self._meter = SpeedMeter()
        self._alarm = Alarm(clock, self._turn)
        self._inbox: list[Job] = []
        self._jobs: dict[Sequence, Job] = {}
        # The run of steps in progress: its first step, how many there are, and when it began.
        self._chunks: list[Chunk] = []
        self._work = StepWork(0, 0, 0.0, 0)
        self._steps = 0
        self._began_at = 0.0

    @property
    def gauges(self) -> Gauges:
        cache, meter = self.cache, self._meter
        used_tokens, pinned_tokens = cache.as_tokens(cache.pool.used_pages), cache.as_tokens(cache.pool.pinned_pages)
        return Gauges(
            used_tokens,
            pinned_tokens,
            meter.prefill_tokens_per_second,
            self._scheduler.preemptions,
            speeds=meter.speeds,
            tiers=self.loader.gauges if self.tiers.host or self.loader.peers else (),
        )

    def take_events(self) -> list[CacheEvent]:
        return self.cache.take_events() + self.tiers.take_events()

    def load_beside(self, router: int) -> Load:
        jobs = [job for job in self._jobs.values() if job.router != router]
        return Load(len(jobs), sum(job.prefill_tokens for job in jobs), sum(job.request.prompt_tokens for job in jobs))

    def submit(self, job: Job) -> None:
        self._inbox.append(job)
        self._wake()

    def _wake(self) -> None:
        """Take a turn after the step that is running."""
        if self._chunks:
            self._steps = bisect_left(range(self._steps), self._clock.now, min(1, self._steps), key=self._end_of)
        self._alarm.set(self._end_of(self._steps) if self._chunks else self._clock.now)

    def _work_of(self, steps: int) -> StepWork:
        if steps == 1:
            return self._work
        growth = len(self._chunks) * steps * (steps - 1) // 2
        return StepWork(steps, 0, 0.0, steps * self._work.context_tokens + growth)

    def _end_of(self, steps: int) -> float:
        return self._began_at + self._work_of(steps).seconds(self._speeds)

    def _turn(self) -> None:
        started, ended = self._finish_run() if self._chunks else ([], [])
        inbox, self._inbox = self._inbox, []
        for job in inbox:
            self._open(job)
        # What a router sends in answer to this report comes too late for the next step.
        self._on_progress(started, ended)
        self._chunks, self._began_at = self._scheduler.schedule(), self._clock.now
        if self._chunks:
            self._work = count_work(self._chunks)
            self._steps = 1 if self._inbox else self._scheduler.count_like_steps(self._chunks)
            self._alarm.set(self._end_of(self._steps))

    def _open(self, job: Job) -> None:
        tokens = job.request.prompt_tokens
        # No token's value matters here. A list would take eight times the memory, and a backlog holds thousands.
        token_ids = cast(list[int], array("B", bytes(tokens)))
        # The prompt's blocks have the trace's names. The key makes those of the output this request's own.
        encoding = packed_encoding(cache_key=str(job.number))
        sequence = Sequence(token_ids, tokens, encoding, Sampling(job.request.output_tokens), digests=job.keys.copy())
        sequence.longest_tokens = min(tokens + job.request.output_tokens, self.cache.capacity_tokens)
        sequence.pull = job.pull
        job.prefill_tokens = tokens - self.loader.expected_hit(sequence, self.cache.hit_tokens(sequence))
        self._jobs[sequence] = job
        self._scheduler.add(sequence)

    def _finish_run(self) -> tuple[list[Job], list[Job]]:
        started, ended, new_tokens = [], [], array("B", bytes(self._steps))
        self._meter.record(self._work_of(self._steps), self._clock.now - self._began_at)
        for chunk in self._chunks:
            sequence = chunk.sequence
            job = self._jobs[sequence]
            if job.prefill_tokens:
                job.prefill_tokens, job.cached_tokens = len(sequence.token_ids) - chunk.end, sequence.cached_tokens
                if not job.prefill_tokens:
                    job.first_token_at = self._clock.now
                    started.append(job)
            if chunk.reaches_end:
                sequence.token_ids += new_tokens
            self.cache.advance(sequence, chunk.end + self._steps - 1)
            if len(sequence.token_ids) == sequence.longest_tokens:
                self._scheduler.remove(sequence)
                ended.append(self._jobs.pop(sequence))
        self._chunks = []
        return started, ended
