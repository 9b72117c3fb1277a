"""The router's own calls to one rank of an outside server, and what it tells that server's mirror of them.

Rules:

- No request waits for the mirror to start, and none fails with it. It hears of each job, and of the job's stages.
- A job's end is held until the mirror has published its blocks, since the caller's next turn may come at once.
- A mirror that returns hears of every job that is still running, and so has this router's whole load.
"""

import asyncio
import itertools
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from warmroute_host.text_stream import Detokenizer
from warmroute_index.members import Member
from warmroute_proto.errors import UpstreamError
from warmroute_proto.link.jobs import Delta, Gauges, Note, Sample, Stage, Submit, Update
from warmroute_proto.link.wire import ServerAddress
from warmroute_proto.token_ids import count_ids
from warmroute_router.dispatch.link import OutputListener, WorkerLink, job_of
from warmroute_router.request import Prompt
from warmroute_servers.backend import Reading, Server
from warmroute_servers.caller import Caller
from warmroute_servers.kinds import BACKENDS
from warmroute_servers.upstream import ServerLostError, Upstream
from warmroute_servers.watch import RankWatch

HOLD_SECONDS = 0.5
"""The longest that a job's end waits for the mirror."""


class ServerLink:
    def __init__(self, address: ServerAddress, member: Member, detokenizer: Detokenizer) -> None:
        self.address = address
        self.member = member
        self.mirror: WorkerLink | None = None
        self.on_down: Callable[[str], None] = lambda _: None
        """Gets the cause, when a failed call has shown that the server is down."""
        self._upstream = Upstream(Server(address.url, api_key=address.api_key, authorities=address.authorities))
        self._backend = BACKENDS[member.engine](self._upstream)
        self.caller = Caller(self._upstream, self._backend, address.rank, detokenizer, self._check_server)
        self.watch = RankWatch(lambda: self._backend.try_engine(self.member.served_names[0], address.rank))
        """Of use only while no mirror watches the server."""
        self._job_ids = itertools.count()
        self._jobs: dict[int, _Job] = {}
        self._check: asyncio.Task[None] | None = None

    def submit(self, prompt: Prompt, samples: tuple[Sample, ...], listener: OutputListener) -> int:
        job_id = next(self._job_ids)
        job = self._jobs[job_id] = _Job(self, job_of(job_id, prompt, samples), listener)
        job.tell_mirror()
        return job_id

    def forget(self, job_id: int, *, cancel: bool) -> None:
        """Hear no more of a job, and abort it if it still runs."""
        if job := self._jobs.pop(job_id, None):
            job.stop()

    def attach(self, mirror: WorkerLink) -> None:
        self.watch.stop()
        self.mirror = mirror
        self.member = mirror.member
        for job in self._jobs.values():
            job.tell_mirror()

    def detach(self) -> None:
        mirror, self.mirror = self.mirror, None
        if mirror:
            mirror.abandon_jobs()

    def abandon_jobs(self) -> None:
        for job_id in list(self._jobs):
            # One listener may end a request, and so forget that request's other jobs.
            if job := self._jobs.get(job_id):
                job.abandon()

    def tell_of_stall(self) -> None:
        for job_id in list(self._jobs):
            if job := self._jobs.get(job_id):
                job.on_worker_stalled()

    async def read_metrics(self) -> None:
        with suppress(ServerLostError):
            readings = [reading for _, reading in sorted((await self._backend.read_ranks()).items())]
            reading = next(iter(readings[self.address.rank or 0 :]), Reading())
            self.watch.take(reading, self.member.cache_tokens, self._jobs.values())

    def examine(self) -> Gauges:
        self.watch.examine(self._jobs.values())
        return self.watch.gauges

    def close(self) -> None:
        """Jobs that are under way run to their end."""
        self.watch.stop()
        self._upstream.close()

    async def find_fault(self) -> str | None:
        """Why the server cannot be used from here, if that is so."""
        label = f"{self._backend.traits.name} at {self.address.url}"
        try:
            await self._backend.check_health()
        except ServerLostError as error:
            return f"this router cannot reach {label}: {error}"
        except UpstreamError as error:
            return f"{label} answers with status {error.status}"
        self.watch.note_health()
        return None

    async def _check_server(self) -> None:
        """Jobs that fail together share one check."""
        if self._check is None:
            self._check = asyncio.create_task(self._check_once())
        await asyncio.shield(self._check)

    async def _check_once(self) -> None:
        fault = await self.find_fault()
        self._check = None
        if fault:
            self.on_down(fault)
            self.abandon_jobs()


class _Job:
    """It listens to its call as a `CallListener`, and to the mirror as a `JobListener`."""

    def __init__(self, link: ServerLink, submit: Submit, listener: OutputListener) -> None:
        self._link = link
        self._submit = submit
        self._listener = listener
        self._stages: list[Stage] = []
        self._held: tuple[Update, asyncio.TimerHandle] | None = None
        self._is_released = False
        self.is_pinned = link.address.rank is None or not submit.forward
        self.began_at = time.monotonic()
        self.prompt_tokens = self.prefill_tokens = count_ids(submit.prompt)
        self.on_output = listener.on_update
        self.pass_on = listener.pass_on
        self.on_worker_draining = listener.on_worker_draining
        self._call = link.caller.start(submit, link.member, self)

    def tell_mirror(self) -> None:
        if mirror := self._link.mirror:
            forward = self._submit.forward and replace(self._submit.forward, body=b"", headers=())
            mirror.send_job(replace(self._submit, forward=forward, is_called=True), self)
            for stage in self._stages:
                mirror.note(Note(self._submit.job_id, stage))

    def stop(self) -> None:
        self._call.cancel()
        del self._call  # It points back here. Left to the collector, whole requests would pile up.
        if self._held:
            self._held[1].cancel()
            self._held = None
        if mirror := self._link.mirror:
            mirror.forget(self._submit.job_id, cancel=not self._is_released)

    def abandon(self) -> None:
        """A reply that is already whole still stands."""
        if self._held:
            self._release()
        else:
            self._listener.on_worker_lost()

    def on_worker_stalled(self) -> None:
        if not self._held:
            self._listener.on_worker_stalled()

    def on_stage(self, stage: Stage) -> None:
        if stage is Stage.ACCEPTED and self._link.member.follows_events and not self._submit.forward:
            return  # The mirror would claim nothing for it.
        self._stages.append(stage)
        if mirror := self._link.mirror:
            mirror.note(Note(self._submit.job_id, stage))
        elif stage is Stage.PREFILLED:
            self._link.watch.note_work(self)
        else:
            self._give_up_on_events()

    def on_end(self, update: Update, *, is_answered: bool) -> None:
        if is_answered and self._link.mirror:
            self._held = update, asyncio.get_running_loop().call_later(HOLD_SECONDS, self._release)
            self.on_stage(Stage.ANSWERED)
            return
        if is_answered and self._submit.sampling.max_tokens:
            self._link.watch.note_work(self)
        self._listener.on_update(update)

    def on_update(self, update: Update) -> None:
        """From the mirror: a delta once a forwarded request's prefill is over, and none once the job is published."""
        if update.is_pull_stalled:
            if not self._held:
                self._listener.on_update(update)
        elif update.deltas:
            self._listener.on_update(update)
        else:
            self._release(update.were_ids_stored)

    def on_worker_lost(self) -> None:
        """It is the mirror that was lost."""
        if self._held:
            self._release()
        elif self._stages:
            self._give_up_on_events()

    def _give_up_on_events(self) -> None:
        """Only events show the end of a forwarded request's prefill. Without them, its acceptance must stand for it."""
        if self._submit.forward:
            self._listener.on_update(Update(self._submit.job_id, deltas=(Delta(0, (), ""),)))

    def _release(self, were_ids_stored: bool | None = None) -> None:
        if self._held:
            self._is_released = True
            self._listener.on_update(replace(self._held[0], were_ids_stored=were_ids_stored))
