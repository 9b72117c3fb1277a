"""Traffic of tenants through the real placer and scheduler, in simulated time that stops at a deadline."""

import itertools
import random
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from tests.index.blocks import member
from warmroute.lab.simulation.clock import Alarm, Clock
from warmroute.lab.simulation.engine import Engine, Job
from warmroute.lab.simulation.index import Index, block_keys
from warmroute.lab.trace import TracedRequest
from warmroute_index.layout import Layout
from warmroute_index.members import ChainKind
from warmroute_proto.link.jobs import Gauges, Load, Report, Sampling, Speeds
from warmroute_proto.replies import PromptUsage, Usage
from warmroute_router.placement.placer import Placer
from warmroute_router.placement.policies import POLICIES
from warmroute_router.placement.tickets import Match, Ticket
from warmroute_router.request import Prompt
from warmroute_router.tenants import Stake
from warmroute_workers.core.simulated import SIMULATED_CACHE_TOKENS, SIMULATED_LIMITS

BLOCK_TOKENS = 128
LAYOUT = Layout.full_attention(BLOCK_TOKENS)
FULL_STEP_SECONDS = Speeds.step_seconds + Speeds().prefill_seconds(0, SIMULATED_LIMITS.tokens)
_MOST_UNANSWERED = 4000
"""Of one tenant. Admission refuses the rest."""


@dataclass(frozen=True)
class Traffic:
    name: str
    per_second: float
    prompt_tokens: int
    output_tokens: int
    shared_tokens: int = 0
    """The start that all of its prompts have."""
    weight: float = 1
    priority: int = 0
    spread: float = 0.5
    """Lengths vary by up to this part."""
    routers: tuple[int, ...] = (0,)


class _Prompt(Prompt, frozen=True):
    length: int = 0

    @property
    def tokens(self):
        return self.length


class _OverError(Exception):
    pass


class Flood:
    """Runs at once. Figures leave out the first `warm_up_seconds`."""

    def __init__(self, traffic, *, seconds, warm_up_seconds, workers=2, has_shares=True, heeds_priorities=False):
        self.waits = defaultdict(list)
        """By tenant, the time to each first token. One that never came counts until the end."""
        self.started = Counter()
        self.ended = Counter()
        self.tokens = Counter()
        self.seconds = seconds - warm_up_seconds
        self._from = warm_up_seconds
        self._stake = partial(Stake, heeds_priorities=heeds_priorities) if has_shares else lambda *_: None
        self._clock = Clock()
        self._index = Index(self._clock, 0, [f"worker-{number}".encode() for number in range(workers)])
        self._placers = [Placer(POLICIES["warm"]) for _ in range(1 + max(max(each.routers) for each in traffic))]
        self._alarms = [Alarm(self._clock, partial(self._assign, number)) for number in range(len(self._placers))]
        self._engines = {}
        self._jobs = {}
        self._unanswered = defaultdict(dict)
        self._names = {}
        self._numbers = itertools.count(1)
        for number in range(workers):
            self._add_worker(number)
        for each in traffic:
            self._plan_arrival(each, random.Random(each.name), next(self._numbers))
        self._clock.call_at(seconds, self._stop)
        try:
            self._clock.run()
        except _OverError:
            for name, jobs in self._unanswered.items():
                self.waits[name] += [seconds - job.arrived_at for job in jobs]

    def mean_wait(self, name):
        return statistics.fmean(self.waits[name])

    def _stop(self):
        raise _OverError

    def _add_worker(self, number):
        name = f"worker-{number}"
        on_progress = partial(self._report, number, name.encode())
        self._engines[name.encode()] = Engine(self._clock, LAYOUT, SIMULATED_CACHE_TOKENS, 0, Speeds(), on_progress)
        sizes = dict.fromkeys(("cache_tokens", "context_tokens"), SIMULATED_CACHE_TOKENS)
        for placer in self._placers:
            placer.add_worker(member(name, layout=LAYOUT, **sizes), Report(name.encode(), Load(), Gauges()))

    def _plan_arrival(self, traffic, rng, prefix):
        arrive = partial(self._arrive, traffic, rng, prefix)
        self._clock.call_at(self._clock.now + rng.expovariate(traffic.per_second), arrive)

    def _arrive(self, traffic, rng, prefix):
        self._plan_arrival(traffic, rng, prefix)
        if len(self._unanswered[traffic.name]) >= _MOST_UNANSWERED:
            return
        own_tokens, output_tokens = (
            max(1, round(tokens * rng.uniform(1 - traffic.spread, 1 + traffic.spread)))
            for tokens in (traffic.prompt_tokens - traffic.shared_tokens, traffic.output_tokens)
        )
        number = next(self._numbers)
        tokens = traffic.shared_tokens + own_tokens
        names = (prefix,) * (traffic.shared_tokens // BLOCK_TOKENS) + (number,) * (own_tokens // BLOCK_TOKENS + 2)
        request = TracedRequest(self._clock.now, tokens, output_tokens, names)
        keys = block_keys(request, BLOCK_TOKENS, BLOCK_TOKENS)
        units = self._index.look_up(keys)
        stake = self._stake(traffic.name, traffic.weight)
        prompt = _Prompt(
            b"", Sampling(4 * traffic.output_tokens), priority=traffic.priority, stake=stake, length=tokens
        )
        ticket = Ticket(prompt, Match({ChainKind(LAYOUT): b"".join(keys)}, units))
        router = rng.choice(traffic.routers)
        job = self._jobs[ticket] = Job(number, request, keys, ticket, router, self._clock.now)
        self._names[job] = traffic.name
        self._unanswered[traffic.name][job] = None
        self._placers[router].arrive([ticket])
        self._assign(router)

    def _assign(self, router):
        placer = self._placers[router]
        for assignment in placer.assign(self._clock.now):
            self._engines[assignment.offer.worker.report.worker_id].submit(self._jobs.pop(assignment.ticket))
        self._alarms[router].set(placer.wake_at)

    def _report(self, number, worker_id, started, ended):
        engine = self._engines[worker_id]
        now = self._clock.now
        if events := engine.cache.take_events():
            self._index.publish(number, events)
        for job in started:
            self._placers[job.router].prefilled(job.ticket, now)
            del self._unanswered[self._names[job]][job]
            if now > self._from:
                self.started[self._names[job]] += 1
                self.waits[self._names[job]].append(now - job.arrived_at)
        for job in ended:
            self._end(job)
        gauges = replace(engine.gauges, slots=SIMULATED_LIMITS.sequences)
        for router, placer in enumerate(self._placers):
            others = engine.load_beside(router) if len(self._placers) > 1 else Load()
            is_news = placer.workers[number].take_report(Report(worker_id, others, gauges))
            if placer.wake_at is not None and (is_news or started or ended):
                self._assign(router)

    def _end(self, job):
        request = job.request
        name = self._names.pop(job)
        placer = self._placers[job.router]
        placer.release(job.ticket, self._clock.now)
        used = PromptUsage(request.prompt_tokens, job.cached_tokens, job.cached_tokens, "")
        tokens = request.prompt_tokens + request.output_tokens
        placer.settle(job.ticket.prompt, Usage(request.prompt_tokens, request.output_tokens, tokens, 0, [used]))
        if self._clock.now > self._from:
            self.ended[name] += 1
            self.tokens[name] += tokens - job.cached_tokens
