"""Follows the jobs on one rank of an outside server: counts their load, and tells the mirror of their prompts.

A router that calls the server itself says in notes how far each job has got. For any other router the job is relayed.

On some routes a server chooses the rank itself. The rank that stores the prompt's blocks is then the one that runs it.

A server may wait for a pull without end. Once computing the prompt would have been over, the router is told to move it.
"""

import asyncio
import time
from contextlib import ExitStack, suppress
from functools import partial

import msgspec
from msgspec.structs import replace

from warmroute_proto.link.jobs import Cancel, Command, Delta, Forward, Load, Note, Stage, Submit, Update
from warmroute_proto.link.outline import outline_of
from warmroute_proto.token_ids import count_ids
from warmroute_servers.backend import Reading
from warmroute_servers.caller import CalledJob, Caller
from warmroute_servers.watch import RankWatch
from warmroute_workers.bridge.mirror.rank_cache import RankCache
from warmroute_workers.bridge.mirror.rank_search import RankSearch
from warmroute_workers.bridge.mirror.recent_prompts import SentPrompt
from warmroute_workers.bridge.pace import Pace
from warmroute_workers.progress import Outgoing, Progress
from warmroute_workers.serving.service import WorkerService

_UNTIMED_TOKENS_PER_SECOND = 10_000.0
_PULL_SECONDS = 3.0
_STRAYS = -1
"""Owns the load of jobs that were sent to another rank. No router counts those as its own."""


class RankJobs:
    def __init__(self, service: WorkerService, cache: RankCache, caller: Caller, watch: RankWatch, pace: Pace) -> None:
        self.service = service
        self.cache = cache
        self.caller = caller
        self.watch = watch
        self.ranks_by_path: dict[str, list[RankJobs]] = {}
        """For the routes on which the server chooses the rank, all that it may choose."""
        self._jobs: dict[tuple[int, int], _Job] = {}
        self._loads: dict[int, Load] = {}
        self._gauges = cache.gauges
        self._heard_batches = 0
        self._pace = pace

    @property
    def is_busy(self) -> bool:
        """Or was at the last reading."""
        return bool(self._jobs or self._gauges.pinned_tokens or self._gauges.ailment)

    def send(self, owner: int, commands: list[Command]) -> None:
        for command in commands:
            key = owner, command.job_id
            job = self._jobs.get(key)
            if job is None and isinstance(command, Submit):
                if not self._jobs and self._pace.stretch() > 1:
                    self.watch.examine(())  # The time since it was last examined must not count as silence.
                job = self._jobs[key] = _Job(self, owner, command)
                self._pace.wake()
                job.task.add_done_callback(partial(self._forget, key))
            elif job and isinstance(command, Note):
                job.on_stage(command.stage)
            elif job and isinstance(command, Cancel):
                job.cancel()

    def cancel_all(self, owner: int) -> None:
        for job in self._jobs.values():
            if job.owner == owner:
                job.cancel()

    async def stop(self) -> None:
        for job in self._jobs.values():
            job.cancel()
        await asyncio.gather(*(job.task for job in self._jobs.values()), return_exceptions=True)

    def take_reading(self, reading: Reading) -> None:
        self.watch.take(reading, self.cache.facts.cache_tokens, self._engine_jobs())
        self._report_gauges()

    def examine(self) -> None:
        if self.cache.heard_batches != self._heard_batches:
            self._heard_batches = self.cache.heard_batches
            self.watch.note_events()
        self.watch.examine(self._engine_jobs())
        self._report_gauges()

    def report(self, *outgoing: Outgoing) -> None:
        self.service.on_progress(Progress([*outgoing], [], self._loads, self._gauges))

    def add_load(self, owner: int, change: Load) -> None:
        loads = {**self._loads, owner: self._loads.get(owner, Load()) + change}
        self._loads = {owner: load for owner, load in loads.items() if load.sequences}
        self.report()

    def queued_seconds(self, more_tokens: int = 0) -> float:
        """Until every prompt that was sent will have been computed."""
        tokens = sum([load.prefill_tokens for load in self._loads.values()]) + more_tokens
        return tokens / (self._gauges.prefill_tokens_per_second or _UNTIMED_TOKENS_PER_SECOND)

    def _engine_jobs(self) -> list["_Job"]:
        return [job for job in self._jobs.values() if job.runs_a_prompt]

    def _report_gauges(self) -> None:
        self.cache.server_gauges = self.watch.gauges
        gauges = self.cache.gauges
        if gauges != self._gauges:
            self._gauges = gauges
            self.report()
        self.service.report_to_all()  # The index's figures may have changed too.

    def _forget(self, key: tuple[int, int], task: asyncio.Task[Update]) -> None:
        job = self._jobs.pop(key)
        self._gauges = self.cache.gauges
        job.add_load(Load() - job.load)
        if not task.cancelled():
            self.report(Outgoing(job.owner, task.result(), ends_job=True))


class _Job:
    """It is a `CallListener`, whether the call is made here or in a router."""

    def __init__(self, rank: RankJobs, owner: int, submit: Submit) -> None:
        self.owner = owner
        self._rank = rank
        self._submit = submit
        forward = submit.forward
        token_ids = forward.rendered_ids(submit.prompt) if forward else submit.prompt
        self._prompt = SentPrompt(token_ids, submit.adapter, submit.cache_key)
        """Empty for a forwarded request whose ids the router has not even guessed."""
        self._outline = SentPrompt(_outline(submit, forward), submit.adapter, submit.cache_key) if forward else None
        self._is_guess = forward is not None and forward.token_ids is not None
        self._ending: asyncio.Future[tuple[Update, bool]] = asyncio.get_running_loop().create_future()
        self._call: CalledJob | None = None

        tokens = count_ids(submit.prompt)
        samples = len(submit.samples)
        held_tokens = max(rank.cache.held_tokens(sent) for sent in (self._prompt, self._outline) if sent)
        self.load = Load()
        self._host = rank  # The rank that runs it, as far as is known.
        self.runs_a_prompt = submit.sampling.max_tokens > 0
        self._ranks = rank.ranks_by_path.get(forward.target.partition("?")[0], []) if forward else []
        self.is_pinned = len(self._ranks) < 2
        self.began_at = time.monotonic()
        self.prompt_tokens = tokens
        self.prefill_tokens = max(tokens - held_tokens, 0)
        """Unlike the load, this does not end by an estimate."""
        fetched_tokens = submit.pull.tokens if submit.pull else tokens * bool(submit.handoff)
        self.add_load(Load(samples, min(self.prefill_tokens, max(tokens - fetched_tokens, 1)), samples * tokens))
        self.task = asyncio.create_task(self._follow())
        if not submit.is_called:
            self._call = rank.caller.start(submit, rank.service.member, self)

    def add_load(self, change: Load) -> None:
        self.load += change
        self._host.add_load(self.owner if self._host is self._rank else _STRAYS, change)

    def cancel(self) -> None:
        self.task.cancel()
        if self._call:
            self._call.cancel()
            self._call = None

    def on_stage(self, stage: Stage) -> None:
        if stage is Stage.ACCEPTED:
            self._rank.cache.note_accepted(self._prompt, self._outline, is_guess=self._is_guess)
        elif stage is Stage.PREFILLED:
            self._rank.watch.note_work(self)
            self._note_prefilled()
        else:
            self.on_end(Update(self._submit.job_id), is_answered=True)

    def pass_on(self, piece: bytes) -> bool:
        return False

    def on_output(self, update: Update) -> None:
        self._rank.report(Outgoing(self.owner, update, ends_job=False))

    def on_end(self, update: Update, *, is_answered: bool) -> None:
        self._call = None
        if is_answered and self.runs_a_prompt:
            self._rank.watch.note_work(self)
        if not self._ending.done():
            self._ending.set_result((update, is_answered))

    async def _follow(self) -> Update:
        """Returns the job's last update, once the events of its prompt have come."""
        forward = self._submit.forward
        others = {rank: rank.cache for rank in self._ranks if rank is not self._rank}
        with self._rank.cache.running(self._prompt, self._outline) as stored, ExitStack() as stack:
            search = None
            if others:
                stores = {
                    rank: stack.enter_context(cache.running(self._prompt, None)) for rank, cache in others.items()
                }
                search = RankSearch({self._rank: stored, **stores}, self._move_to)
                stack.callback(search.cancel)
            if self._submit.pull:
                stack.callback(asyncio.create_task(self._watch_pull(stored)).cancel)
            prefill = asyncio.create_task(self._await_prefill(stored)) if forward else None
            try:
                last, is_answered = await self._ending
            finally:
                if prefill:
                    prefill.cancel()
            if not is_answered:
                return last
            if self.load.prefill_tokens:  # The wait for its events must not make an idle server look busy.
                self._tell_prefilled()
            if search and not await search.conclude():
                return last
            were_stored = await self._host.cache.note_answered(self._prompt, self._outline, is_guess=self._is_guess)
            if self._host is not self._rank:
                await self._host.service.publisher.settled()
        return replace(last, were_ids_stored=were_stored) if forward else last

    def _move_to(self, rank: RankJobs) -> None:
        if rank is not self._rank:
            self._note_prefilled()
            load = self.load
            self.add_load(Load() - load)
            self._host = rank
            self.add_load(load)
            self.on_output(Update(self._submit.job_id, deltas=(Delta(0, (), ""),), ran_at=rank.service.member.address))

    async def _await_prefill(self, stored: asyncio.Event) -> None:
        """Tell when a prefill ends: by the events, or else by the server's speed. A whole reply does not show it."""
        seconds = self._rank.queued_seconds()
        if self._submit.pull or self._submit.handoff:  # Routers time the link by this, so no guess may come first.
            seconds = _PULL_SECONDS + self._rank.queued_seconds(self.prefill_tokens)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await stored.wait()
        self._tell_prefilled()
        if self.prefill_tokens > self._rank.cache.facts.settings.block_tokens:
            await stored.wait()
            self._rank.watch.note_work(self)

    async def _watch_pull(self, stored: asyncio.Event) -> None:
        await asyncio.sleep(_PULL_SECONDS + self._rank.queued_seconds(self.prefill_tokens))
        while self.prefill_tokens and not stored.is_set() and not self._ending.done():
            if self._rank.watch.has_deferred_jobs:
                self._rank.cache.pause_pulls()
                self.on_output(Update(self._submit.job_id, is_pull_stalled=True))
                return
            await asyncio.sleep(_PULL_SECONDS / 6)

    def _tell_prefilled(self) -> None:
        """A forwarded request has no token ids to send, so an empty delta stands for its first."""
        self._note_prefilled()
        if self._submit.forward:
            self.on_output(Update(self._submit.job_id, deltas=(Delta(0, (), ""),)))

    def _note_prefilled(self) -> None:
        if tokens := self.load.prefill_tokens:
            self.add_load(Load(prefill_tokens=-tokens))


def _outline(submit: Submit, forward: Forward) -> bytes:
    """A forwarded request's outline. An older router makes it only to place by it."""
    if forward.outline is not None:
        return forward.outline
    if forward.token_ids is None:
        try:
            return outline_of(msgspec.json.decode(forward.body), forward.outline_tokens)
        except (ValueError, RecursionError):  # The job must still end, with whatever fault the body leads to.
            return b""
    return submit.prompt if forward.outline_tokens else b""
