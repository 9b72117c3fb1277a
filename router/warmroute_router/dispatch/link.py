"""The router's one connection to a worker. The worker is usable exactly while it answers here."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Protocol

from warmroute_host.chores import keep_running
from warmroute_host.links import as_error, call_worker, read_member
from warmroute_index.members import Member
from warmroute_proto.link import wire
from warmroute_proto.link.channel import Channel
from warmroute_proto.link.jobs import Cancel, Note, Report, Sample, Submit, Update
from warmroute_router.request import Prompt

_FINISH_SECONDS = 5
"""How long jobs may stay on a draining worker. Most end by then, and moving one repeats its prefill."""


class JobListener(Protocol):
    def on_update(self, update: Update) -> None: ...

    def on_worker_lost(self) -> None: ...

    def on_worker_draining(self) -> None:
        """Move the job to another worker, if it can go on there exactly. This is asked again each second."""

    def on_worker_stalled(self) -> None:
        """Move the job, unless its output still flows. This is asked again for as long as the worker is stalled."""


class OutputListener(JobListener, Protocol):
    @property
    def pass_on(self) -> Callable[[bytes], bool]:
        """See `Output.pass_on`."""


class JobTaker(Protocol):
    """A worker's link, or the router's own calls to a server."""

    def submit(self, prompt: Prompt, samples: tuple[Sample, ...], listener: OutputListener) -> int: ...

    def forget(self, job_id: int, *, cancel: bool) -> None: ...

    def tell_of_stall(self) -> None: ...


def job_of(job_id: int, prompt: Prompt, samples: tuple[Sample, ...]) -> Submit:
    return Submit(
        job_id,
        prompt.token_ids,
        prompt.sampling,
        samples,
        prompt.cache_key,
        prompt.adapter,
        prompt.score_from,
        prompt.generation_prompt_at,
        prompt.forward,
        is_seeded=prompt.is_seeded,
        priority=prompt.priority,
        is_moved=prompt.is_moved,
        pull=prompt.pull,
        is_prefill_leg=prompt.is_prefill_leg,
        handoff=prompt.handoff,
    )


class WorkerLink:
    def __init__(self, channel: Channel[wire.ToRouter], greeting: wire.Greeting, member: Member) -> None:
        self.member = member
        self.first_report = greeting.report
        self.server = greeting.server
        self.is_draining = False
        self._channel = channel
        self._job_ids = itertools.count()
        self._listeners: dict[int, JobListener] = {}

    def submit(self, prompt: Prompt, samples: tuple[Sample, ...], listener: JobListener) -> int:
        job_id = next(self._job_ids)
        self.send_job(job_of(job_id, prompt, samples), listener)
        return job_id

    def send_job(self, submit: Submit, listener: JobListener) -> None:
        self._listeners[submit.job_id] = listener
        self._channel.send(submit)

    def note(self, note: Note) -> None:
        self._channel.send(note)

    def close(self) -> None:
        self._channel.close()

    def forget(self, job_id: int, *, cancel: bool) -> None:
        """Hear no more of a job. Unless it ended by itself, `cancel` it."""
        if self._listeners.pop(job_id, None) and cancel:
            self._channel.send(Cancel(job_id))

    async def pump(self, on_report: Callable[[Report], None], on_draining: Callable[[], None] = lambda: None) -> None:
        """Hand the worker's news on. Listeners never make this wait, so one slow caller delays no other.

        Returns when the worker closes, or once it drains and has no job of ours. Raises LinkError.
        """

        def take(messages: list[wire.ToRouter]) -> None:
            for message in messages:
                if isinstance(message, Update):
                    if listener := self._listeners.get(message.job_id):
                        listener.on_update(message)
                elif isinstance(message, Report):
                    on_report(message)
                elif isinstance(message, wire.Change):
                    self.member = read_member(message.member)
                    if message.is_draining and not self.is_draining:
                        self.is_draining = True
                        on_draining()
                        movers.append(asyncio.create_task(keep_running("moving jobs", self._move_jobs)))
                else:
                    raise as_error(message)
            if self.is_draining and not self._listeners:
                self._channel.close()

        movers: list[asyncio.Task[None]] = []
        try:
            await self._channel.pump(take)
        finally:
            for mover in movers:
                mover.cancel()

    def abandon_jobs(self) -> None:
        for job_id in list(self._listeners):
            # One listener may end a request, and so forget that request's other jobs.
            if listener := self._listeners.pop(job_id, None):
                listener.on_worker_lost()

    def tell_of_stall(self) -> None:
        for job_id in list(self._listeners):
            if listener := self._listeners.get(job_id):
                listener.on_worker_stalled()

    async def _move_jobs(self) -> None:
        await asyncio.sleep(_FINISH_SECONDS)
        while True:
            for job_id in list(self._listeners):
                if listener := self._listeners.get(job_id):
                    listener.on_worker_draining()
            await asyncio.sleep(1)


@asynccontextmanager
async def open_link(address: str, secret: str = "", authorities: bytes = b"") -> AsyncIterator[WorkerLink]:
    """Over TLS, if there are `authorities` to trust. Raises LinkError."""
    async with call_worker(address, secret, authorities, caller="router") as (channel, greeting, member):
        yield WorkerLink(channel, greeting, member)
