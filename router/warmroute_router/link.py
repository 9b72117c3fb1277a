"""The router's one stream to a worker. The worker is usable exactly while this stream answers."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Protocol

import grpc

from warmroute_index.members import Member
from warmroute_proto import wire
from warmroute_proto.errors import one_line
from warmroute_proto.jobs import Cancel, Report, Sample, Submit, Update
from warmroute_proto.transport import Outbox, channel_options
from warmroute_proto.v1 import worker_pb2 as pb
from warmroute_proto.v1.worker_pb2_grpc import WorkerStub
from warmroute_router.request import Prompt

_GREETING_SECONDS = 5.0


class LinkError(Exception):
    """The stream could not be opened, or has ended."""


class JobListener(Protocol):
    def on_update(self, update: Update) -> None: ...

    def on_worker_lost(self) -> None: ...


class WorkerLink:
    def __init__(self, call: grpc.aio.StreamStreamCall[pb.Commands, pb.Step], greeting: pb.Step) -> None:
        self.member = Member.from_json(greeting.member)
        self.first_report = wire.decode_report(greeting.report)
        self._call = call
        self._job_ids = itertools.count()
        self._listeners: dict[int, JobListener] = {}
        self._outbox: Outbox[pb.Command] = Outbox()

    def submit(self, prompt: Prompt, samples: tuple[Sample, ...], listener: JobListener) -> int:
        job_id = next(self._job_ids)
        self._listeners[job_id] = listener
        submit = Submit(
            job_id,
            prompt.token_ids,
            prompt.sampling,
            samples,
            prompt.cache_key,
            prompt.adapter,
            prompt.score_from,
            prompt.generation_prompt_at,
        )
        self._outbox.put(wire.encode_command(submit))
        return job_id

    def forget(self, job_id: int, *, cancel: bool) -> None:
        """Hear no more of a job. Unless it ended by itself, `cancel` it."""
        if self._listeners.pop(job_id, None) and cancel:
            self._outbox.put(wire.encode_command(Cancel(job_id)))

    async def pump(self, on_report: Callable[[Report], None]) -> None:
        """Move messages both ways. Listeners never make this wait, so one slow caller delays no other."""
        writer = asyncio.create_task(self._write_commands())
        try:
            while isinstance(step := await self._call.read(), pb.Step):
                on_report(wire.decode_report(step.report))
                for update in step.updates:
                    if listener := self._listeners.get(update.job_id):
                        listener.on_update(wire.decode_update(update))
        finally:
            writer.cancel()

    def abandon_jobs(self) -> None:
        for job_id in list(self._listeners):
            # One listener may end a request, and so forget that request's other jobs.
            if listener := self._listeners.pop(job_id, None):
                listener.on_worker_lost()

    async def _write_commands(self) -> None:
        try:
            while True:
                await self._call.write(pb.Commands(commands=await self._outbox.take()))
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            pass  # The stream has ended, which the reader reports.


@asynccontextmanager
async def open_link(address: str) -> AsyncIterator[WorkerLink]:
    """Raises LinkError, also for a stream that breaks inside the block."""
    async with grpc.aio.insecure_channel(address, channel_options(address, internal=True)) as channel:
        call = WorkerStub(channel).Connect()
        try:
            try:
                async with asyncio.timeout(_GREETING_SECONDS):
                    greeting = await call.read()
                link = WorkerLink(call, greeting if isinstance(greeting, pb.Step) else pb.Step())
            except (TimeoutError, ValueError) as error:
                raise LinkError(f"no greeting from a worker ({one_line(error)})") from None
            yield link
        except grpc.aio.AioRpcError as error:
            raise LinkError(error.details() or error.code().name) from None
