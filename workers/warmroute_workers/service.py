"""The worker protocol: one stream per router, with commands coming in and updates and reports going out."""

import asyncio
import itertools
from collections.abc import AsyncIterator

import grpc

from warmroute_index.members import Member
from warmroute_index.publisher import Publisher
from warmroute_index.store import IndexStore
from warmroute_proto import wire
from warmroute_proto.jobs import Load, Report
from warmroute_proto.transport import Outbox
from warmroute_proto.v1 import worker_pb2 as pb
from warmroute_proto.v1.worker_pb2_grpc import WorkerServicer
from warmroute_workers.core import EngineCore, Outgoing, Progress
from warmroute_workers.engine_thread import EngineThread


class WorkerService(WorkerServicer):
    def __init__(self, core: EngineCore, member: Member, store: IndexStore) -> None:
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
        owner = next(self._owners)
        self._outboxes[owner] = Outbox()
        writer = asyncio.create_task(self._write_steps(owner, context))
        try:
            async for message in request_iterator:
                self.engine.send(owner, [wire.decode_command(command) for command in message.commands])
        finally:
            del self._outboxes[owner]
            self.engine.cancel_all(owner)
            writer.cancel()
            await asyncio.gather(writer, return_exceptions=True)

    async def _write_steps(self, owner: int, context: grpc.aio.ServicerContext[pb.Commands, pb.Step]) -> None:
        outbox = self._outboxes[owner]
        await context.write(pb.Step(member=self._member.to_json(), report=self._report_for(owner)))
        while True:
            updates = await outbox.take()
            await context.write(pb.Step(updates=updates, report=self._report_for(owner)))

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
