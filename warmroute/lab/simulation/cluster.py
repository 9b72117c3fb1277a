"""Runs a trace through routers and engines. A policy gets what a live router would: never an output's length."""

import random
from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import partial

from warmroute.lab.results import Outcome, Result, summarize
from warmroute.lab.simulation.clock import Alarm, Clock
from warmroute.lab.simulation.engine import Engine, Job
from warmroute.lab.simulation.index import Index, block_keys, pooled_hit_rate
from warmroute.lab.simulation.peers import make_policy
from warmroute.lab.trace import MOONCAKE_BLOCK_TOKENS, TraceError, TrafficTrace
from warmroute_index.layout import Layout
from warmroute_index.members import ChainKind, Member
from warmroute_proto.link.jobs import Gauges, Load, Report, Sampling, Speeds
from warmroute_router.placement.placer import Placer
from warmroute_router.placement.tickets import Match, Ticket
from warmroute_router.request import Prompt
from warmroute_workers.core.simulated import SIMULATED_CACHE_TOKENS

_JITTER_SECONDS = 1e-3
"""Each arrival is up to this late, as over a network."""


@dataclass(frozen=True)
class Setup:
    workers: int = 8
    speedup: float = 1.0
    cache_tokens: int = SIMULATED_CACHE_TOKENS
    block_tokens: int = MOONCAKE_BLOCK_TOKENS
    seed: int = 0
    routers: int = 1
    index_lag_seconds: float = 0.0
    worker_speeds: tuple[float, ...] = (1.0,)
    """Against the default time model. Workers take these in turn."""


class Simulation:
    def __init__(self, trace: TrafficTrace, setup: Setup) -> None:
        """Raises TraceError."""
        self.setup = setup
        self.layout = Layout.full_attention(setup.block_tokens)
        self.cache_tokens = setup.cache_tokens - setup.cache_tokens % setup.block_tokens
        requests = trace.schedule(setup.speedup, setup.seed)
        self.requests = [request for request in requests if request.prompt_tokens < self.cache_tokens]
        self.refused_requests = len(requests) - len(self.requests)
        """Those that a router would refuse, since they fit no worker's cache."""
        if not self.requests:
            raise TraceError(f"no prompt of {trace.name} fits a cache of {self.cache_tokens:,} tokens")
        self.keys = partial(block_keys, trace_block_tokens=trace.block_tokens, block_tokens=setup.block_tokens)

    def pooled_hit_rate(self) -> float:
        prompts = ((request.prompt_tokens, self.keys(request)) for request in self.requests)
        return pooled_hit_rate(prompts, self.layout, self.setup.workers * self.cache_tokens // self.setup.block_tokens)

    def run(self, policy: str, on_end: Callable[[], None] = lambda: None) -> Result:
        """`on_end` is called as each request ends."""
        return summarize(policy, _Run(self, policy, on_end).finish())


class _TracedPrompt(Prompt, frozen=True):
    """A trace has no token ids."""

    length: int = 0

    @property
    def tokens(self) -> int:
        return self.length


class _Run:
    def __init__(self, simulation: Simulation, policy: str, on_end: Callable[[], None]) -> None:
        self._simulation, self._on_end = simulation, on_end
        setup, layout, cache_tokens = simulation.setup, simulation.layout, simulation.cache_tokens
        self._clock = Clock()
        self._index = Index(self._clock, setup.index_lag_seconds)
        self._routers = [Placer(make_policy(policy, random.Random(f"{setup.seed} {n}"))) for n in range(setup.routers)]
        self._alarms = [Alarm(self._clock, partial(self._assign, number)) for number in range(setup.routers)]
        self._engines: dict[bytes, Engine] = {}
        for number in range(setup.workers):
            name = f"worker-{number}"
            speed = setup.worker_speeds[number % len(setup.worker_speeds)]
            speeds = Speeds(*(seconds / speed for seconds in astuple(Speeds())))
            on_progress = partial(self._report, number, name.encode())
            self._engines[name.encode()] = Engine(self._clock, layout, cache_tokens, speeds, on_progress)
            member = Member(name, "", "", "", "", "", layout, cache_tokens, cache_tokens, True, "simulated", "none")
            for router in self._routers:
                router.add_worker(member, Report(name.encode(), Load(), Gauges()))
        self._open_length = Sampling(max_tokens=cache_tokens)
        self._waiting: dict[Ticket, Job] = {}
        self._outcomes: list[Outcome] = []

    def finish(self) -> list[Outcome]:
        rng = random.Random(self._simulation.setup.seed)
        for number, request in enumerate(self._simulation.requests):
            arrive = partial(self._arrive, number, rng.randrange(len(self._routers)))
            self._clock.call_at(request.arrival_seconds + rng.random() * _JITTER_SECONDS, arrive)
        self._clock.run()
        assert len(self._outcomes) == len(self._simulation.requests), "a request never ended"
        return self._outcomes

    def _arrive(self, number: int, router: int) -> None:
        request = self._simulation.requests[number]
        keys = self._simulation.keys(request)
        units = dict(zip(self._engines, self._index.look_up(keys, len(self._engines)), strict=True))
        match = Match({ChainKind(self._simulation.layout): b"".join(keys)}, units)
        ticket = Ticket(_TracedPrompt(b"", self._open_length, length=request.prompt_tokens), match)
        self._waiting[ticket] = Job(number, request, keys, ticket, router, self._clock.now)
        self._routers[router].arrive([ticket])
        self._assign(router)

    def _assign(self, router: int) -> None:
        placer = self._routers[router]
        for assignment in placer.assign(self._clock.now):
            assert assignment.offer, "every prompt fits every worker"
            self._engines[assignment.offer.worker.report.worker_id].submit(self._waiting.pop(assignment.ticket))
        self._alarms[router].set(placer.wake_at)

    def _report(self, number: int, worker_id: bytes, started: list[Job], ended: list[Job]) -> None:
        engine = self._engines[worker_id]
        now = self._clock.now
        if events := engine.cache.take_events():
            self._index.publish(number, events)
        for job in started:
            self._routers[job.router].prefilled(job.ticket, now)
        for job in ended:
            self._routers[job.router].release(job.ticket, now)
            self._outcomes.append(self._outcome_of(job))
            self._on_end()
        gauges = engine.gauges
        for router, placer in enumerate(self._routers):
            worker = placer.workers[number]
            others = engine.load_beside(router) if len(self._routers) > 1 else worker.report.others
            is_news = worker.take_report(Report(worker_id, others, gauges))
            if placer.wake_at is not None and (is_news or started or ended):
                self._assign(router)

    def _outcome_of(self, job: Job) -> Outcome:
        assert job.first_token_at is not None
        tokens = job.request.prompt_tokens
        output_tokens = min(job.request.output_tokens, self._simulation.cache_tokens - tokens)
        waited = job.first_token_at - job.arrived_at
        streamed = self._clock.now - job.first_token_at
        return Outcome(waited, streamed, tokens, output_tokens, job.cached_tokens)
