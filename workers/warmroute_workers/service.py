"""The worker protocol: one stream per router, with commands coming in and updates and reports going out."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Protocol

import grpc

from warmroute_index.members import Member
from warmroute_index.publisher import Publisher
from warmroute_index.store import IndexStore
from warmroute_proto import wire
from warmroute_proto.handshake import CHALLENGE_HEADER, Handshake, find_challenge, new_challenge
from warmroute_proto.jobs import Command, Gauges, Load, Report
from warmroute_proto.transport import Outbox
from warmroute_proto.v1 import worker_pb2 as pb
from warmroute_proto.v1.worker_pb2_grpc import WorkerServicer
from warmroute_workers.core import Outgoing, Progress

_HANDSHAKE_SECONDS = 5.0
_QUIET_SECONDS = 0.5


class Engine(Protocol):
    """What runs jobs. It answers through the service's `on_progress`. An *owner* stands for one router's stream."""

    def send(self, owner: int, commands: list[Command]) -> None: ...

    def cancel_all(self, owner: int) -> None: ...


class WorkerService(WorkerServicer):
    engine: Engine
    """To be set before routers can connect."""

    def __init__(self, member: Member, store: IndexStore, secret: str = "") -> None:
        self._secret = secret
        self._is_draining = False
        self._no_streams = asyncio.Event()
        self._no_streams.set()
        self.member = member
        self._latest = Progress([], [], {}, Gauges())
        self._refusal: asyncio.Future[str] = asyncio.Future()
        self._owners = itertools.count()
        self._outboxes: dict[int, Outbox[pb.Update]] = {}
        self._endings: set[asyncio.Task[None]] = set()
        self.publisher = Publisher(store, member, on_new_id=self.report_to_all)

    def describe(self, member: Member) -> None:
        """Change what the worker says of itself. With a new layout it holds nothing."""
        if member != self.member:
            self.member = member
            self.publisher.describe(member)
            self.report_to_all()

    def suspend(self, reason: str) -> None:
        """Drop every job and end every router's stream, and turn routers away until `resume`."""
        if not self._refusal.done():
            self._refusal.set_result(reason)
        for owner in self._outboxes:
            self.engine.cancel_all(owner)

    def resume(self) -> None:
        if self._refusal.done():
            self._refusal = asyncio.Future()

    async def Connect(
        self,
        request_iterator: AsyncIterator[pb.Commands],
        context: grpc.aio.ServicerContext[pb.Commands, pb.Step],
    ) -> None:
        proof = await self._admit(request_iterator, context) if self._secret else b""
        if proof is None:
            await context.abort(
                grpc.StatusCode.UNAUTHENTICATED, "it admits only routers that have its --cluster-secret"
            )
        if self._is_draining:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "it is stopping")
        refusal = self._refusal
        if not refusal.done():
            await self._serve_router(request_iterator, context, proof)
        if refusal.done():
            await context.abort(grpc.StatusCode.UNAVAILABLE, refusal.result())

    async def _serve_router(
        self,
        messages: AsyncIterator[pb.Commands],
        context: grpc.aio.ServicerContext[pb.Commands, pb.Step],
        proof: bytes,
    ) -> None:
        owner = next(self._owners)
        self._outboxes[owner] = Outbox()
        self._no_streams.clear()
        reader = asyncio.create_task(self._read_commands(owner, messages))
        writer = asyncio.create_task(self._write_steps(owner, context, proof))
        pulse = asyncio.create_task(self._report_each_second(owner))
        try:
            await asyncio.wait([reader, self._refusal], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
            if reader.done():
                reader.result()
        finally:
            del self._outboxes[owner]
            self.engine.cancel_all(owner)
            if not self._outboxes:
                self._no_streams.set()
            for task in (reader, writer, pulse):
                task.cancel()
            await asyncio.gather(reader, writer, pulse, return_exceptions=True)

    async def drain(self, seconds: float) -> None:
        """Leave the cluster, and wait until every router has finished or moved its jobs, for at most this long."""
        self._is_draining = True
        self.report_to_all()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.publisher.stop()
                await self._no_streams.wait()

    async def _admit(
        self, requests: AsyncIterator[pb.Commands], context: grpc.aio.ServicerContext[pb.Commands, pb.Step]
    ) -> bytes | None:
        """This worker's proof, if the caller has given its own."""
        handshake = Handshake(
            self._secret, self.member.address, find_challenge(context.invocation_metadata()), new_challenge()
        )
        if handshake.router_challenge:
            await context.send_initial_metadata([(CHALLENGE_HEADER, handshake.worker_challenge)])
            with suppress(TimeoutError):
                async with asyncio.timeout(_HANDSHAKE_SECONDS):
                    if handshake.is_proved("router", (await anext(requests, pb.Commands())).proof):
                        return handshake.proof("worker")
        return None

    async def _read_commands(self, owner: int, messages: AsyncIterator[pb.Commands]) -> None:
        async for message in messages:
            self.engine.send(owner, [wire.decode_command(command) for command in message.commands])

    async def _report_each_second(self, owner: int) -> None:
        while True:
            await asyncio.sleep(1)
            self._outboxes[owner].wake()

    async def _write_steps(
        self, owner: int, context: grpc.aio.ServicerContext[pb.Commands, pb.Step], proof: bytes
    ) -> None:
        """A message costs CPU at both ends, so one without news goes only because a router takes silence for a hang."""
        outbox, told = self._outboxes[owner], (self.member, self._report_for(owner), False)
        await context.write(pb.Step(member=self.member.to_json(), report=wire.encode_report(told[1]), proof=proof))
        written_at = time.monotonic()
        while True:
            step = pb.Step(updates=await outbox.take(), draining=self._is_draining)
            state = self.member, self._report_for(owner), self._is_draining
            if state != told:
                step.report.CopyFrom(wire.encode_report(state[1]))
                step.member = b"" if state[0] is told[0] else self.member.to_json()
            elif not step.updates and time.monotonic() - written_at < _QUIET_SECONDS:
                continue
            told, written_at = state, time.monotonic()
            await context.write(step)

    def _report_for(self, owner: int) -> Report:
        others = sum((load for other, load in self._latest.loads.items() if other != owner), Load())
        index = self.publisher
        counts = index.removed_blocks, index.republishes, index.lag_seconds
        return Report(index.worker_id or b"", others, self._latest.gauges, *counts)

    def report_to_all(self) -> None:
        for outbox in self._outboxes.values():
            outbox.wake()

    def on_progress(self, progress: Progress) -> None:
        self.publisher.record(progress.events)
        if progress.loads != self._latest.loads:
            self.report_to_all()
        self._latest = progress
        self._send([item for item in progress.outgoing if not item.ends_job])
        if endings := [item for item in progress.outgoing if item.ends_job]:
            task = asyncio.create_task(self._send_once_published(endings))
            self._endings.add(task)
            task.add_done_callback(self._endings.discard)

    async def _send_once_published(self, endings: list[Outgoing]) -> None:
        """A caller's next turn may come at once and through any router, and must find this turn's blocks."""
        await self.publisher.settled()
        self._send(endings)

    def _send(self, outgoing: list[Outgoing]) -> None:
        for item in outgoing:
            if outbox := self._outboxes.get(item.owner):
                outbox.put(wire.encode_update(item.update))
