"""Keeps the index, and the worker's description, in step with what is known of one rank's cache.

Rules:

- Events say what is held. A prompt that was sent is claimed only where there are none, none has ever arrived, or
  they cannot be located.
- The outline of a forwarded request is claimed always: a later turn may have to be placed by it.
- Events carry the server's own token ids. So a prompt's blocks show up in them exactly if its ids are the server's.
  The router of a forwarded request is told whether they did.
"""

import asyncio
import bisect
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from enum import Enum
from typing import Any, NamedTuple

import msgspec
import zmq

from warmroute_index.events import CacheEvent
from warmroute_index.hit_rule import registration_bound
from warmroute_index.known_chains import KnownChains
from warmroute_index.members import Adapter, Capability, ModelMarks, RenderingMarks
from warmroute_index.tiers import Tier, TierSpace
from warmroute_proto.link.jobs import Gauges, TierGauges
from warmroute_servers.backend import Backend, Event, RankFacts, ServerFacts
from warmroute_workers.bridge.mirror.feed import EventFeed
from warmroute_workers.bridge.mirror.recent_prompts import RecentPrompts, SentPrompt
from warmroute_workers.bridge.mirror.sent_blocks import SentBlocks
from warmroute_workers.bridge.mirror.sequencing import Break
from warmroute_workers.bridge.mirror.translation import EventCounts, Translator
from warmroute_workers.serving.service import WorkerService

logger = logging.getLogger(__name__)

_EVENT_SECONDS = 0.25
"""vLLM sends a step's events before its output, so they rarely come after a reply."""
_KNOWN_BYTES_PER_TOKEN = 16
"""Of the server's cache. That is enough for the ids and hashes of all that it holds, as prompts and as outlines."""
_MAX_KNOWN_BYTES = 2**26
_NO_PULLS_SECONDS = 300.0
_STALLED_PULL = (
    "a pull has stalled, so it takes none for five minutes; "
    "each server's URL must spell its host just as its p2p tier does"
)


class _Events(Enum):
    NONE = "the server sends none, or their socket cannot be opened"
    EXPECTED = "none has arrived, and none was due"
    MISSING = "none has arrived, though the last prompt has stored blocks"
    ON_TIME = "they arrive, and those of the last prompt came with its reply"
    LATE = "they arrive, but those of the last prompt did not"


_HEARD = (_Events.ON_TIME, _Events.LATE)
_AFTER_NEWS = {_Events.EXPECTED: _Events.ON_TIME, _Events.MISSING: _Events.LATE}


class _Awaited(NamedTuple):
    stored: asyncio.Event
    outline: SentPrompt | None


class RankCache:
    def __init__(
        self,
        service: WorkerService,
        rank: RankFacts,
        backend: Backend,
        on_break: Callable[[], None],
        stretch: Callable[[], float],
    ) -> None:
        """`stretch` tells how many times as rarely as usual the server may be asked for events that it has sent."""
        self.server_gauges = Gauges()
        self.heard_batches = 0
        self._service = service
        self._backend = backend
        self._on_break = on_break
        self._stretch = stretch
        self._recent = RecentPrompts()
        self._counts = EventCounts()
        self._awaited: dict[SentPrompt, _Awaited] = {}
        self._server_notes: list[str] = []
        self._tier_hints: Mapping[Tier, str] = {}
        self._pull_hint = ""
        self._pull_stalled_at = -math.inf
        self._described_grounds: tuple[object, ...] = ()
        self._follow(rank)

    def _follow(self, facts: RankFacts) -> None:
        self.facts = facts
        self._events = _Events.EXPECTED if facts.source else _Events.NONE
        self._why_no_events = "none has arrived"
        self._translator = Translator(facts.settings, self._recent, self._counts)
        self._sent = SentBlocks(self._translator.layout, facts.cache_tokens)
        self._known = KnownChains(min(facts.cache_tokens * _KNOWN_BYTES_PER_TOKEN, _MAX_KNOWN_BYTES))
        self._feed = facts.source and EventFeed(
            facts.source, self._backend, self._on_news, self._awaits_blocks, self._stretch
        )
        self._following = asyncio.create_task(self._run_feed(), name="reading the KV events")
        self._service.depend_on(self._following)

    @property
    def gauges(self) -> Gauges:
        used_tokens = self._translator.used_tokens(Tier.DEVICE) if self._events in _HEARD else self._sent.used_tokens
        return msgspec.structs.replace(
            self.server_gauges,
            used_tokens=min(used_tokens, self.facts.cache_tokens),
            malformed_events=self._counts.malformed,
            ignored_events=self._counts.ignored,
            tiers=self._tier_gauges(),
        )

    def _tier_gauges(self) -> tuple[TierGauges, ...]:
        if not self._translator.tiers:
            return self.server_gauges.tiers
        by_source = {gauges.source: gauges for gauges in self.server_gauges.tiers}
        for tier in self._tiers:
            loads = by_source.get(tier) or TierGauges(tier.value)
            by_source[tier] = msgspec.structs.replace(loads, used_tokens=self._translator.used_tokens(tier))
        return tuple(by_source.values())

    @property
    def _tiers(self) -> list[Tier]:
        return [tier for tier in Tier if tier in self._translator.tiers]

    @property
    def _is_exact(self) -> bool:
        return self._events not in (_Events.NONE, _Events.MISSING) and not self._translator.is_blind

    @property
    def _takes_pulls(self) -> bool:
        return time.monotonic() - self._pull_stalled_at > _NO_PULLS_SECONDS

    async def caught_up(self) -> None:
        if self._feed:
            await self._feed.caught_up.wait()
        self._describe()

    async def stop(self) -> None:
        self._following.cancel()
        await asyncio.wait([self._following])

    async def adopt(
        self, server: ServerFacts, facts: RankFacts, marks: ModelMarks, rendering: RenderingMarks, notes: list[str]
    ) -> None:
        """Take in what the server says of itself now."""
        if facts != self.facts or marks.differs_from(self._service.member.marks):
            await self.stop()
            self._follow(facts)
            self._service.publisher.start_over()
        self._server_notes = notes
        self._tier_hints = server.tier_hints
        self._pull_hint = server.pull_hint
        adapters = tuple(Adapter(name, name) for name in server.adapters)
        self._describe(
            context_tokens=server.context_tokens,
            served_names=server.names,
            marks=marks,
            adapters=adapters,
            version=server.version,
            resumes_replies=server.resumes_replies,
            takes_handoffs=server.takes_handoffs,
            omits_zero_hits=server.omits_zero_hits,
            rendering=rendering,
        )

    def pause_pulls(self) -> None:
        if self._takes_pulls:
            logger.warning("%s: %s", self._service.member.name, _STALLED_PULL)
        self._pull_stalled_at = time.monotonic()
        self._describe()

    def forget_sent(self) -> None:
        self._service.publisher.record(self._sent.clear())

    def held_tokens(self, prompt: SentPrompt) -> int:
        """A quick estimate of a prompt's hit, for the load that other routers see."""
        layout = self._translator.layout
        stride = layout.scheduler_block_tokens // layout.hash_unit_tokens
        digests = prompt.digests(layout, self._known)
        block_ends = range(stride - 1, len(digests), stride)

        def is_missing(end: int) -> bool:
            digest = digests[end]
            is_held = self._translator.claims(digest) or self._translator.copies.holds(digest)
            return not (is_held or self._sent.holds(digest))

        return bisect.bisect_left(block_ends, True, key=is_missing) * layout.scheduler_block_tokens

    @contextmanager
    def running(self, prompt: SentPrompt, outline: SentPrompt | None) -> Iterator[asyncio.Event]:
        """Count a prompt as running. The event is set once the server has announced its blocks."""
        stored = asyncio.Event()
        self._awaited[prompt] = _Awaited(stored, outline)
        self._check_awaited(prompt)
        try:
            with self._recent.running(prompt):
                if self._feed and prompt in self._awaited:
                    self._feed.expect()
                yield stored
        finally:
            self._awaited.pop(prompt, None)

    def note_accepted(self, prompt: SentPrompt, outline: SentPrompt | None, *, is_guess: bool) -> None:
        """If the prompt's own blocks are sure to come, its outline waits to share their call to Redis."""
        are_due = self._events is _Events.ON_TIME and self._is_exact and not is_guess and prompt in self._awaited
        if not (are_due and self._last_block(prompt)):
            self._claim_sent(prompt, outline)

    async def note_answered(self, prompt: SentPrompt, outline: SentPrompt | None, *, is_guess: bool) -> bool | None:
        """Wait a moment for a prompt's blocks, since the caller's next turn may come at once. Call it in `running`.

        Returns whether they came, if that says anything about the prompt's ids. Those of a guess may never come.
        """
        if self._feed:
            self._feed.hurry()
        awaited = self._awaited.get(prompt)
        were_stored = None
        if self._feed and self.facts.prefix_caching and self._last_block(prompt):
            is_due = self._events is _Events.EXPECTED or (self._events is _Events.ON_TIME and not is_guess)
            if awaited and is_due and not self._translator.is_blind:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_EVENT_SECONDS):
                        await awaited.stored.wait()
            have_come = prompt not in self._awaited
            if self._events in _HEARD:
                were_stored = have_come if self._is_exact else None
                if have_come or not is_guess:
                    self._events = _Events.ON_TIME if have_come else _Events.LATE
            elif self._events is not _Events.NONE:
                self._events = _Events.EXPECTED if have_come else _Events.MISSING
            self._describe_if_changed()
        self._claim_sent(prompt, outline)
        return were_stored

    async def _run_feed(self) -> None:
        try:
            if self._feed:
                await self._feed.run()
        except zmq.ZMQError as error:
            self._events = _Events.NONE
            self._why_no_events = str(error)
            self._on_news(Break.GAP)

    def _on_news(self, news: list[Event] | Break) -> None:
        self.heard_batches += 1
        malformed, clearings = self._counts.malformed, self._counts.clearings
        try:
            changes = self._translator.start_over() if isinstance(news, Break) else self._translator.translate(news)
        except Exception as error:  # No event may end the bridge, nor leave it with claims that it cannot vouch for.
            logger.exception("%s: cannot translate a batch of events", self._service.member.name)
            self._counts.add_malformed(repr(error))
            changes = []
            self._translator = Translator(self.facts.settings, self._recent, self._counts)
            self._sent = SentBlocks(self._translator.layout, self.facts.cache_tokens)
            self._service.publisher.start_over()
        if isinstance(news, Break):
            logger.info("%s: %s", self._service.member.name, news.value)
            self._on_break()
        if malformed == 0 < self._counts.malformed:
            logger.warning("%s: skipping a malformed event: %s", self._service.member.name, self._counts.last_problem)
        if clearings != self._counts.clearings or self._events not in _HEARD:
            self.forget_sent()
        self._events = _AFTER_NEWS.get(self._events, self._events)
        self._publish(changes)

    def _publish(self, changes: list[CacheEvent]) -> None:
        self._describe_if_changed()
        self._service.publisher.record(changes)
        if changes:
            for prompt in list(self._awaited):
                self._check_awaited(prompt)

    def _claim_sent(self, prompt: SentPrompt, outline: SentPrompt | None) -> None:
        if outline:
            self._claim(outline)
        if not self._is_exact:
            self._claim(prompt)

    def _claim(self, prompt: SentPrompt) -> None:
        if self.facts.prefix_caching:
            self._service.publisher.record(self._sent.add(prompt.digests(self._sent.layout, self._known)))

    def _check_awaited(self, prompt: SentPrompt) -> None:
        if (digest := self._last_block(prompt)) and self._translator.claims(digest):
            awaited = self._awaited.pop(prompt)
            awaited.stored.set()
            prompt.is_announced = True
            if awaited.outline:
                self._claim(awaited.outline)

    def _awaits_blocks(self) -> bool:
        return any(map(self._last_block, self._awaited))

    def _last_block(self, prompt: SentPrompt) -> bytes | None:
        """The hash of the deepest whole block that running the prompt is sure to store."""
        layout = self._translator.layout
        group = layout.groups[layout.chain_group or 0]
        bound = registration_bound(layout, group, max(0, prompt.tokens - 1))
        units = (bound - bound % group.block_tokens) // layout.hash_unit_tokens
        return prompt.digests(layout, self._known)[units - 1] if units else None

    def _grounds(self) -> tuple[object, ...]:
        """All that a description rests on and that changes between two calls of `adopt`."""
        translator = self._translator
        return (
            translator.layout,
            len(translator.tiers),
            translator.has_evicted,
            translator.copies.chunk_tokens,
            len(translator.copies.heard),
            len(translator.groups.unknown_kinds),
            translator.is_blind,
            self._events,
            self._counts.ignored > 0,
            self._feed and self._feed.replay_fails,
            self._takes_pulls,
        )

    def _describe_if_changed(self) -> None:
        if self._grounds() != self._described_grounds:
            self._describe()

    def _describe(self, **changes: Any) -> None:
        self._described_grounds = self._grounds()
        pulls = self.facts.pulls
        capabilities = self._service.member.capabilities - {Capability.PULL}
        member = replace(
            self._service.member,
            layout=self._translator.layout,
            cache_tokens=self.facts.cache_tokens,
            prefix_caching=self.facts.prefix_caching,
            follows_events=self._is_exact,
            notes=self._notes(),
            hints=tuple(filter(None, self._hints())),
            tiers=self._spaces(),
            capabilities=capabilities | {Capability.PULL} if pulls and self._takes_pulls else capabilities,
            loads_whole_prompts=self._backend.traits.loads_whole_prompts and not self._translator.copies.chunk_tokens,
            kv_token_bytes=self.facts.kv_token_bytes,
            kv_digest=pulls.kv_digest if pulls else "",
            pull_address=pulls.address if pulls else "",
            offered_tiers=(Tier.HOST,) if pulls and pulls.address else (),
            **changes,
        )
        if self._service.publisher.is_voided_by(member):
            self._sent = SentBlocks(member.layout, member.cache_tokens)
        self._service.describe(member)

    def _spaces(self) -> tuple[TierSpace, ...]:
        return tuple(TierSpace(tier, chunk_tokens=self._translator.copies.chunk_tokens) for tier in self._tiers)

    def _hints(self) -> Iterator[str]:
        """For the next tier that it lacks. By its first eviction, a tier that sends events has done so."""
        translator = self._translator
        if not self._counts.ignored and not translator.copies.chunk_tokens:  # Else it has a cache of another make.
            present = translator.copies.heard if translator.has_evicted else translator.tiers
            yield next((hint for tier, hint in self._tier_hints.items() if tier not in present), "")
        yield self._pull_hint

    def _notes(self) -> tuple[str, ...]:
        return (*self._server_notes, *self._own_notes())

    def _own_notes(self) -> Iterator[str]:
        source = self.facts.source
        if self._translator.is_blind:
            yield "without full attention, its events do not say which blocks it keeps, so predictions are estimates"
        elif source and not self._is_exact:
            problem = f"its KV events at {source.events} are not used ({self._why_no_events})"
            yield f"{problem}; check that port, or give --vllm-events"
        if source and self._feed and self._feed.replay_fails:
            yield f"its replay socket at {source.replay} does not answer; check that port, or give --vllm-replay"
        if not self._takes_pulls:
            yield _STALLED_PULL
        if kinds := self._translator.groups.unknown_kinds:
            yield f"predictions leave out its {', '.join(sorted(kinds))} layers, and may be too high"
