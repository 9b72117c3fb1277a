"""What a router knows of one worker: its last report, and what this router has sent it."""

import math
from dataclasses import dataclass, field

from warmroute_index.members import Member
from warmroute_index.tiers import view_id
from warmroute_proto.link.jobs import Load, Report, Speeds
from warmroute_router.placement.health import Health
from warmroute_router.placement.loads import Loader
from warmroute_router.placement.sent_chains import SentChains
from warmroute_router.placement.sent_history import SentHistory
from warmroute_router.placement.speeds import TimingAge
from warmroute_router.placement.tickets import Standard, Ticket


class PrefillQueue:
    """Estimates when the prompts sent will have been computed. Only their first tokens tell for certain."""

    def __init__(self) -> None:
        self.done_at = -math.inf
        self._seconds: dict[Ticket, float] = {}
        self._total_seconds = self._first_began_at = 0.0

    def __len__(self) -> int:
        return len(self._seconds)

    def add(self, ticket: Ticket, seconds: float, now: float) -> None:
        if not self._seconds:
            self._first_began_at = now
        self._seconds[ticket] = seconds
        self._total_seconds += seconds
        self.done_at = max(self.done_at, now) + seconds

    def reach(self, ticket: Ticket, now: float) -> None:
        """A first token has come. Workers prefill in order, so only what was sent later is left."""
        if ticket in self._seconds:
            while ticket in self._seconds:
                self._pop(next(iter(self._seconds)), now)
            self.done_at = now + self._total_seconds

    def discard(self, ticket: Ticket, now: float) -> None:
        if ticket in self._seconds:
            self._pop(ticket, now)
            self.done_at = min(self.done_at, now + self._total_seconds)

    @property
    def unstarted_seconds(self) -> float:
        """Of all but the first, whatever the time."""
        return self._total_seconds - next(iter(self._seconds.values()), 0.0)

    def seconds_left(self, now: float) -> float:
        """Only the first prompt can be under way. Once it is late, it is expected to take as long again."""
        if not self._seconds:
            return 0.0
        first = next(iter(self._seconds.values()))
        return self._total_seconds - first + min(first, abs(self._first_began_at + first - now))

    def _pop(self, ticket: Ticket, now: float) -> None:
        if ticket is next(iter(self._seconds)):
            self._first_began_at = now
        seconds = self._seconds.pop(ticket)
        self._total_seconds = self._total_seconds - seconds if self._seconds else 0.0


@dataclass(eq=False)
class WorkerState:
    member: Member
    report: Report
    own_load: Load = field(default_factory=Load)
    sent_keys: SentChains = field(default_factory=SentChains)
    history: SentHistory = field(default_factory=SentHistory)
    prefills: PrefillQueue = field(default_factory=PrefillQueue)
    health: Health = field(default_factory=Health)
    timing_age: TimingAge = field(default_factory=TimingAge)
    loader: Loader = field(default_factory=Loader)
    last_cold_at: float = -math.inf
    next_guard_at: float = -math.inf
    """When a flood may again be held back here for a light prompt. See fairness.py."""
    has_other_routers: bool = False
    """Whether it has ever reported the load of any."""
    turnover: float = 1.0
    """How fast new tokens have lately gone through its cache, where 1 is the pace of all caches together."""
    recent_use: float = 0.0
    """The part of its device's cache that running sequences have lately read. It is kept only if it has tiers."""
    notes: set[str] = field(default_factory=set)
    """What this router has found its server to lack, and the cure."""
    estimated_paths: set[str] = field(default_factory=set)
    """The routes for which its server has left this router without a request's token ids."""
    open_questions: int = 0
    """How many requests its server is being asked the token ids of."""
    closed_until: dict[str, float] = field(default_factory=dict)
    """By a route that gives token ids, when to see again whether its server has it."""
    silent_until: float = -math.inf
    """When to ask its server for token ids again, after it gave no answer."""

    @property
    def holder_id(self) -> bytes:
        """The id under which the index lists what it holds in all its tiers together."""
        return view_id(self.report.worker_id, self.member.whole_view) if self.member.tiers else self.report.worker_id

    @property
    def load(self) -> Load:
        return self.own_load + self.report.others

    @property
    def sent_tokens(self) -> int:
        """The KV that this router's prompts pin, or soon will. It is not known for windows and states."""
        layout = self.member.layout
        return self.sent_keys.distinct_units * layout.hash_unit_tokens if layout.is_plain else 0

    def prefill_seconds(self, tokens: int) -> float:
        """What a prompt's first `tokens` take here. 0 until the worker has timed a prefill."""
        gauges = self.report.gauges
        if gauges.speeds:
            return gauges.speeds.prefill_seconds(0, tokens)
        return tokens / gauges.prefill_tokens_per_second if gauges.prefill_tokens_per_second else 0.0

    def note_sent(self, ticket: Ticket) -> None:
        member = self.member
        self.history.add(ticket.chain_on(member), member.cache_tokens // member.layout.hash_unit_tokens)

    def is_fit_for(self, ticket: Ticket) -> bool:
        """Whether it is well enough, and has not failed this very prompt."""
        has_failed = ticket.standard >= Standard.UNTRIED and self.member.address in ticket.failed_at
        return not has_failed and self.meets(ticket.standard)

    def meets(self, standard: Standard) -> bool:
        if standard is Standard.WELL:
            return len(self.prefills) < self.health.allowed_prompts
        return not (self.health.is_asleep if standard is Standard.AWAKE else self.health.is_stalled)

    def take_report(self, report: Report) -> bool:
        """Returns whether the worker has lost load or gained room, which matters to waiting prompts."""
        before, self.report = self.report, report
        self.has_other_routers |= report.others.sequences > 0
        return (
            report.gauges.pinned_tokens < before.gauges.pinned_tokens
            or report.others.sequences < before.others.sequences
            or report.others.prefill_tokens < before.others.prefill_tokens
        )

    def others_prefill_seconds(self, speeds: Speeds) -> float:
        others = self.report.others
        start = max(0, others.context_tokens / max(1, others.sequences) - others.prefill_tokens)
        return speeds.prefill_seconds(start, start + others.prefill_tokens)

    def unpinned_tokens(self, ticket: Ticket) -> int:
        """The part of a prompt that none of this router's prompts in flight here has too."""
        shared_units = self.sent_keys.shared_units(ticket.chain_on(self.member))
        return ticket.prompt.tokens - shared_units * self.member.layout.hash_unit_tokens

    def unknown_parting_tokens(self, ticket: Ticket) -> int:
        """Where the prompt parts from one that is being computed here, if no window or state would be kept. Else 0."""
        if self.member.layout.is_plain or not self.prefills:
            return 0
        chain = ticket.chain_on(self.member)
        units = self.sent_keys.shared_units(chain)
        if units <= ticket.match.units.get(self.holder_id, 0) or self.sent_keys.part_at(chain, units):
            return 0
        return units * self.member.layout.hash_unit_tokens

    def may_have_room(self, ticket: Ticket, hit_tokens: int) -> bool:
        """Whether running sequences leave enough of the cache for the prompt, as far as a router can tell."""
        others = self.report.others
        if not self.own_load.sequences and not others.sequences:
            return True
        needed_tokens = self.unpinned_tokens(ticket)
        wanted_tokens = max(self.sent_tokens, self.report.gauges.pinned_tokens) + needed_tokens
        # Other routers' prompts may have pinned this very hit. Counted twice, a large one would never fit.
        if others.context_tokens >= hit_tokens > self.member.cache_tokens / 2:
            wanted_tokens -= max(0, needed_tokens - (ticket.prompt.tokens - hit_tokens))
        return wanted_tokens <= self.member.cache_tokens
