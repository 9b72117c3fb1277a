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
from warmroute_proto.handshake import CHALLENGE_HEADER, Handshake, find_challenge, new_challenge
from warmroute_proto.jobs import Cancel, Report, Sample, Submit, Update
from warmroute_proto.transport import Outbox, channel_options, is_loopback
from warmroute_proto.v1 import worker_pb2 as pb
from warmroute_proto.v1.worker_pb2_grpc import WorkerStub
from warmroute_router.request import Prompt

_GREETING_SECONDS = 5.0
_SILENT_SECONDS = 15
"""A worker reports each second. gRPC's pings find a frozen process sooner, but not a stuck interpreter."""

_FINISH_SECONDS = 5
"""How long jobs may stay on a draining worker. Most end by then, and moving one repeats its prefill."""


class LinkError(Exception):
    """The stream could not be opened, or has ended."""


class JobListener(Protocol):
    def on_update(self, update: Update) -> None: ...

    def on_worker_lost(self) -> None: ...

    def on_worker_draining(self) -> None:
        """Move the job to another worker, if it can go on there exactly. This is asked again each second."""


class WorkerLink:
    def __init__(self, call: grpc.aio.StreamStreamCall[pb.Commands, pb.Step], greeting: pb.Step) -> None:
        self.member = Member.from_json(greeting.member)
        self.first_report = wire.decode_report(greeting.report)
        self.is_draining = False
        self._call = call
        self._silent_seconds = 0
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
            prompt.forward,
        )
        self._outbox.put(wire.encode_command(submit))
        return job_id

    def forget(self, job_id: int, *, cancel: bool) -> None:
        """Hear no more of a job. Unless it ended by itself, `cancel` it."""
        if self._listeners.pop(job_id, None) and cancel:
            self._outbox.put(wire.encode_command(Cancel(job_id)))

    async def pump(self, on_report: Callable[[Report], None], on_draining: Callable[[], None] = lambda: None) -> None:
        """Move messages both ways. Listeners never make this wait, so one slow caller delays no other.

        Returns when the stream ends, or once a draining worker has no job of ours. Raises LinkError if it falls silent.
        """
        writer, clock = asyncio.create_task(self._write_commands()), asyncio.create_task(self._count_seconds())
        try:
            while isinstance(step := await self._call.read(), pb.Step):
                self._silent_seconds = 0
                if step.draining and not self.is_draining:
                    self.is_draining = True
                    on_draining()
                if step.member:
                    self.member = Member.from_json(step.member)
                if step.HasField("report"):
                    on_report(wire.decode_report(step.report))
                for update in step.updates:
                    if listener := self._listeners.get(update.job_id):
                        listener.on_update(wire.decode_update(update))
                if self.is_draining and not self._listeners:
                    return
        except asyncio.CancelledError:
            if self._silent_seconds < _SILENT_SECONDS:
                raise
            raise LinkError(f"it has said nothing for {_SILENT_SECONDS} s") from None
        finally:
            writer.cancel()
            clock.cancel()

    def abandon_jobs(self) -> None:
        for job_id in list(self._listeners):
            # One listener may end a request, and so forget that request's other jobs.
            if listener := self._listeners.pop(job_id, None):
                listener.on_worker_lost()

    async def _count_seconds(self) -> None:
        """By ticks and not by the clock, so that a pause of this process is not held against the worker."""
        draining_seconds = 0
        while self._silent_seconds < _SILENT_SECONDS:
            await asyncio.sleep(1)
            self._silent_seconds += 1
            draining_seconds += self.is_draining
            for job_id in list(self._listeners) if draining_seconds >= _FINISH_SECONDS else ():
                if listener := self._listeners.get(job_id):
                    listener.on_worker_draining()
        self._call.cancel()

    async def _write_commands(self) -> None:
        try:
            while True:
                await self._call.write(pb.Commands(commands=await self._outbox.take()))
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            pass  # The stream has ended, which the reader reports.


@asynccontextmanager
async def open_link(address: str, secret: str = "") -> AsyncIterator[WorkerLink]:
    """Raises LinkError, also for a stream that breaks inside the block."""
    async with grpc.aio.insecure_channel(address, channel_options(address, internal=True)) as channel:
        challenge = new_challenge()
        call = WorkerStub(channel).Connect(metadata=((CHALLENGE_HEADER, challenge),) if secret else ())
        try:
            try:
                async with asyncio.timeout(_GREETING_SECONDS):
                    link = WorkerLink(call, await _await_greeting(call, address, secret, challenge))
            except (TimeoutError, ValueError) as error:
                raise LinkError(f"no greeting from a worker ({one_line(error)})") from None
            yield link
        except grpc.aio.AioRpcError as error:
            raise LinkError(error.details() or error.code().name) from None


async def _await_greeting(
    call: grpc.aio.StreamStreamCall[pb.Commands, pb.Step], address: str, secret: str, challenge: str
) -> pb.Step:
    """A worker without the secret is used only on loopback: anyone who can write to Redis can list one."""
    theirs = find_challenge(await call.initial_metadata()) if secret else ""
    handshake = Handshake(secret, address, challenge, theirs)
    if theirs:
        await call.write(pb.Commands(proof=handshake.proof("router")))
    greeting = await call.read()
    if not isinstance(greeting, pb.Step):
        raise ValueError("it closed the stream")
    if (theirs or (secret and not is_loopback(address))) and not handshake.is_proved("worker", greeting.proof):
        raise LinkError("it does not have this router's --cluster-secret")
    return greeting
