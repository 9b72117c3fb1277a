"""Runs a trace through routers and engines. A policy gets what a live router would: never an output's length."""

import itertools
import random
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from functools import partial

from warmroute.lab.results import Outcome, Result, summarize
from warmroute.lab.simulation.arrivals import AsTraced, InConversations
from warmroute.lab.simulation.clock import Alarm, Clock
from warmroute.lab.simulation.engine import Engine, Job
from warmroute.lab.simulation.index import Index, block_keys, pooled_hit_rate
from warmroute.lab.simulation.peers import make_policy
from warmroute.lab.simulation.transfers import TimedPeers, Wires
from warmroute.lab.trace import MOONCAKE_BLOCK_TOKENS, TracedRequest, TraceError, TrafficTrace
from warmroute_index.layout import Layout
from warmroute_index.members import Capability, ChainKind, Member
from warmroute_index.tiers import Tier, TierSpace
from warmroute_proto.link.jobs import Gauges, Load, Report, Sampling, Speeds
from warmroute_router.placement.placer import Placer
from warmroute_router.placement.tickets import Match, Ticket
from warmroute_router.request import Prompt
from warmroute_workers.core.simulated import SIMULATED_CACHE_TOKENS, SIMULATED_TOKEN_BYTES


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
    host_cache_gib: float = 0.0
    link_gb_per_second: float = 0.0
    """0 means that nothing is pulled."""
    conversations: int | None = None
    """How many to keep going. With None, requests come at the trace's times."""


class Simulation:
    def __init__(self, trace: TrafficTrace, setup: Setup) -> None:
        """Raises TraceError."""
        self.setup = setup
        self.layout = Layout.full_attention(setup.block_tokens)
        self.cache_tokens = setup.cache_tokens - setup.cache_tokens % setup.block_tokens
        host_tokens = int(setup.host_cache_gib * 2**30 / SIMULATED_TOKEN_BYTES)
        self.host_tokens = host_tokens - host_tokens % setup.block_tokens
        requests = trace.schedule(setup.speedup, setup.seed)
        self.requests = [request for request in requests if request.prompt_tokens < self.cache_tokens]
        self.refused_requests = len(requests) - len(self.requests)
        """Those that a router would refuse, since they fit no worker's cache."""
        if not self.requests:
            raise TraceError(f"no prompt of {trace.name} fits a cache of {self.cache_tokens:,} tokens")
        self.keys = partial(block_keys, trace_block_tokens=trace.block_tokens, block_tokens=setup.block_tokens)
        count = setup.conversations
        self.arrivals = InConversations(self.requests, count) if count else AsTraced(self.requests)

    def pooled_hit_rate(self) -> float:
        prompts = ((request.prompt_tokens, self.keys(request)) for request in self.arrivals.sent)
        tokens = self.setup.workers * (self.cache_tokens + self.host_tokens)
        return pooled_hit_rate(prompts, self.layout, tokens // self.setup.block_tokens)

    def run(self, policy: str, on_end: Callable[[], None] = lambda: None) -> Result:
        """`on_end` is called as each request ends."""
        run = _Run(self, policy, on_end)
        result = summarize(policy, run.finish())
        if isinstance(self.arrivals, InConversations):
            return replace(result, turns_per_second=self.arrivals.turns_per_second(run.ended_at))
        return result

    def describe_worker(self, name: str) -> Member:
        tokens = self.cache_tokens
        return Member(
            *(name, name, "", "", "", "", self.layout, tokens, tokens, True, "simulated", "none"),
            capabilities=frozenset([Capability.PULL] if self.setup.link_gb_per_second else []),
            tiers=(TierSpace(Tier.HOST, self.host_tokens),) if self.host_tokens else (),
            kv_token_bytes=SIMULATED_TOKEN_BYTES,
            kv_digest="simulated",
            pull_address=name,
            offered_tiers=tuple(Tier),
        )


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
        self._routers = [Placer(make_policy(policy, random.Random(f"{setup.seed} {n}"))) for n in range(setup.routers)]
        self._alarms = [Alarm(self._clock, partial(self._assign, number)) for number in range(setup.routers)]
        self._engines: dict[bytes, Engine] = {}
        for number in range(setup.workers):
            name = f"worker-{number}"
            speed = setup.worker_speeds[number % len(setup.worker_speeds)]
            speeds = Speeds(*(seconds / speed for seconds in astuple(Speeds())))
            on_progress = partial(self._report, number, name.encode())
            engine = Engine(self._clock, layout, cache_tokens, simulation.host_tokens, speeds, on_progress)
            self._engines[name.encode()] = engine
            member = simulation.describe_worker(name)
            for router in self._routers:
                router.add_worker(member, Report(name.encode(), Load(), Gauges()))
        self._index = Index(self._clock, setup.index_lag_seconds, list(self._engines))
        if setup.link_gb_per_second:
            self._link_engines(Wires(self._clock, setup.link_gb_per_second * 1e9))
        self._numbers = itertools.count()
        self.ended_at: list[float] = []
        self._open_length = Sampling(max_tokens=cache_tokens)
        self._waiting: dict[Ticket, Job] = {}
        self._outcomes: list[Outcome] = []

    def finish(self) -> list[Outcome]:
        rng = random.Random(self._simulation.setup.seed)
        self._simulation.arrivals.start(self._clock, rng, len(self._routers), self._arrive)
        self._clock.run()
        assert len(self._outcomes) == self._simulation.arrivals.requests, "a request never ended"
        return self._outcomes

    def _link_engines(self, links: Wires) -> None:
        tiers = {name.decode(): engine.tiers for name, engine in self._engines.items()}
        for name, engine in self._engines.items():
            engine.loader.peers = TimedPeers(self._clock, links, name.decode(), tiers)

    def _arrive(self, request: TracedRequest, router: int, on_answered: Callable[[], None]) -> None:
        keys = self._simulation.keys(request)
        match = Match({ChainKind(self._simulation.layout): b"".join(keys)}, self._index.look_up(keys))
        ticket = Ticket(_TracedPrompt(b"", self._open_length, length=request.prompt_tokens), match)
        self._waiting[ticket] = Job(next(self._numbers), request, keys, ticket, router, self._clock.now, on_answered)
        self._routers[router].arrive([ticket])
        self._assign(router)

    def _assign(self, router: int) -> None:
        placer = self._routers[router]
        for assignment in placer.assign(self._clock.now):
            assert assignment.offer, "every prompt fits every worker"
            job = self._waiting.pop(assignment.ticket)
            job.pull = assignment.offer.pull
            self._engines[assignment.offer.worker.report.worker_id].submit(job)
        self._alarms[router].set(placer.wake_at)

    def _report(self, number: int, worker_id: bytes, started: list[Job], ended: list[Job]) -> None:
        engine = self._engines[worker_id]
        now = self._clock.now
        if events := engine.take_events():
            self._index.publish(number, events)
        for job in started:
            self._routers[job.router].prefilled(job.ticket, now)
        for job in ended:
            self._routers[job.router].release(job.ticket, now)
            self._outcomes.append(self._outcome_of(job))
            self.ended_at.append(now)
            job.on_answered()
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
