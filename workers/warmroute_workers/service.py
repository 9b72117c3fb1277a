"""The worker protocol: one stream per router, with commands coming in and updates and reports going out."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import suppress

import grpc

from warmroute_index.members import Member
from warmroute_index.publisher import Publisher
from warmroute_index.store import IndexStore
from warmroute_proto import wire
from warmroute_proto.handshake import CHALLENGE_HEADER, Handshake, find_challenge, new_challenge
from warmroute_proto.jobs import Load, Report
from warmroute_proto.transport import Outbox
from warmroute_proto.v1 import worker_pb2 as pb
from warmroute_proto.v1.worker_pb2_grpc import WorkerServicer
from warmroute_workers.core import EngineCore, Outgoing, Progress
from warmroute_workers.engine_thread import EngineThread

_HANDSHAKE_SECONDS = 5.0


class WorkerService(WorkerServicer):
    def __init__(self, core: EngineCore, member: Member, store: IndexStore, secret: str = "") -> None:
        self._secret = secret
        self._is_draining = False
        self._no_streams = asyncio.Event()
        self._no_streams.set()
        self._member = member
        self._latest = core.take_progress()
        self._owners = itertools.count()
        self._outboxes: dict[int, Outbox[pb.Update]] = {}
        self._endings: set[asyncio.Task[None]] = set()
        self.publisher = Publisher(store, member, on_new_id=self._report_to_all)
        self.engine = EngineThread(core, self._on_progress)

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
        owner = next(self._owners)
        self._outboxes[owner] = Outbox()
        self._no_streams.clear()
        writer = asyncio.create_task(self._write_steps(owner, context, proof))
        pulse = asyncio.create_task(self._report_each_second(owner))
        try:
            async for message in request_iterator:
                self.engine.send(owner, [wire.decode_command(command) for command in message.commands])
        finally:
            del self._outboxes[owner]
            self.engine.cancel_all(owner)
            if not self._outboxes:
                self._no_streams.set()
            writer.cancel()
            pulse.cancel()
            await asyncio.gather(writer, pulse, return_exceptions=True)

    async def drain(self) -> None:
        """Leave the cluster, and wait until every router has finished or moved its jobs."""
        self._is_draining = True
        self._report_to_all()
        await self.publisher.stop()
        await self._no_streams.wait()

    async def _admit(
        self, requests: AsyncIterator[pb.Commands], context: grpc.aio.ServicerContext[pb.Commands, pb.Step]
    ) -> bytes | None:
        """This worker's proof, if the caller has given its own."""
        handshake = Handshake(
            self._secret, self._member.address, find_challenge(context.invocation_metadata()), new_challenge()
        )
        if handshake.router_challenge:
            await context.send_initial_metadata([(CHALLENGE_HEADER, handshake.worker_challenge)])
            with suppress(TimeoutError):
                async with asyncio.timeout(_HANDSHAKE_SECONDS):
                    if handshake.is_proved("router", (await anext(requests, pb.Commands())).proof):
                        return handshake.proof("worker")
        return None

    async def _report_each_second(self, owner: int) -> None:
        """A router takes silence for a hang."""
        while True:
            await asyncio.sleep(1)
            self._outboxes[owner].wake()

    async def _write_steps(
        self, owner: int, context: grpc.aio.ServicerContext[pb.Commands, pb.Step], proof: bytes
    ) -> None:
        outbox = self._outboxes[owner]
        await context.write(pb.Step(member=self._member.to_json(), report=self._report_for(owner), proof=proof))
        while True:
            updates = await outbox.take()
            await context.write(pb.Step(updates=updates, report=self._report_for(owner), draining=self._is_draining))

    def _report_for(self, owner: int) -> pb.Report:
        others = sum((load for other, load in self._latest.loads.items() if other != owner), Load())
        return wire.encode_report(Report(self.publisher.worker_id or b"", others, self._latest.gauges))

    def _report_to_all(self) -> None:
        for outbox in self._outboxes.values():
            outbox.wake()

    def _on_progress(self, progress: Progress) -> None:
        self.publisher.record(progress.events)
        if progress.loads != self._latest.loads:
            self._report_to_all()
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
