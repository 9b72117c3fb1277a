"""A worker's end of the protocol: a connection from each router, with commands coming in and news going out."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from warmroute_index.members import Member
from warmroute_index.publisher import Publisher
from warmroute_index.store import IndexStore
from warmroute_proto.errors import EngineError, one_line
from warmroute_proto.link import wire
from warmroute_proto.link.channel import Channel, LinkError
from warmroute_proto.link.handshake import Handshake, new_challenge
from warmroute_proto.link.jobs import Command, Gauges, Load, Report
from warmroute_workers.progress import Engine, Outgoing, Progress

logger = logging.getLogger(__name__)

HANDSHAKE_SECONDS = 5.0


class WorkerService:
    engine: Engine
    """To be set before routers can connect."""

    def __init__(self, member: Member, store: IndexStore, secret: str = "") -> None:
        self.offer_server: Callable[[], wire.ServerAddress | None] = lambda: None
        """What a router is told to call itself."""
        self.on_fetch: Callable[[wire.Fetch, Callable[[wire.Fetched], None]], None] = _fetch_nothing
        """Takes a peer's request for KV, and the way to answer it."""
        self._secret = secret
        self._is_draining = False
        self._no_routers = asyncio.Event()
        self._no_routers.set()
        self.member = member
        self._latest = Progress([], [], {}, Gauges())
        self._refusal = ""
        self._owners = itertools.count()
        self._channels: dict[int, Channel[wire.ToWorker]] = {}
        self._endings: set[asyncio.Task[None]] = set()
        self.publisher = Publisher(store, _as_listed(member), on_new_id=self.report_to_all)
        self.crash: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Gets an EngineError once a task that the worker depends on has raised. The worker must then stop."""

    def depend_on(self, task: asyncio.Task[Any]) -> None:
        """The task's name says what it does."""
        task.add_done_callback(self._note_crash)

    def _note_crash(self, task: asyncio.Task[Any]) -> None:
        if task.cancelled() or not (error := task.exception()):
            return
        problem = f"{self.member.name}: {task.get_name()} crashed"
        logger.error("%s", problem, exc_info=error)
        if not self.crash.done():
            self.crash.set_exception(EngineError(f"{problem}: {one_line(error)}"))

    def describe(self, member: Member) -> None:
        """Change what the worker says of itself. With a new layout it holds nothing."""
        if member != self.member:
            self.member = member
            self.publisher.describe(_as_listed(member))
            self.report_to_all()

    def suspend(self, reason: str) -> None:
        """Drop every job and close every router's link, and turn routers away until `resume`."""
        self._refusal = self._refusal or reason
        for owner, channel in self._channels.items():
            self.engine.cancel_all(owner)
            _refuse(channel, self._refusal)

    def resume(self) -> None:
        self._refusal = ""

    async def serve(self, channel: Channel[wire.ToWorker], certificate: bytes) -> None:
        """Until the link ends. That cancels all that came over it. `certificate` is empty without TLS."""
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                proof = await self._admit(channel, certificate)
            if proof is None:
                _refuse(channel, "it admits only routers that have its --cluster-secret")
            elif self._is_draining or self._refusal:
                _refuse(channel, "it is stopping" if self._is_draining else self._refusal)
            else:
                await self._serve_router(channel, proof)
        except (LinkError, TimeoutError) as error:
            logger.debug("a router's link ended: %r", error)

    async def drain(self, seconds: float) -> None:
        """Leave the cluster, and wait until every router has finished or moved its jobs, for at most this long."""
        self._is_draining = True
        self.report_to_all()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.publisher.stop()
                await self._no_routers.wait()

    async def _admit(self, channel: Channel[wire.ToWorker], certificate: bytes) -> bytes | None:
        """This worker's proof, if the caller has given its own or needs none."""
        if not isinstance(hello := await channel.receive(), wire.Hello):
            raise LinkError("it did not start with a hello")
        if not self._secret:
            return b""
        if not hello.challenge:
            return None
        handshake = Handshake(self._secret, self.member.address, hello.challenge, new_challenge(), certificate)
        channel.send(wire.Hello(handshake.worker_challenge))
        answer = await channel.receive()
        is_proved = isinstance(answer, wire.Proof) and handshake.is_proved("router", answer.proof)
        return handshake.proof("worker") if is_proved else None

    async def _serve_router(self, channel: Channel[wire.ToWorker], proof: bytes) -> None:
        owner = next(self._owners)
        told_state, told_report = (self.member, False), self._report_for(owner)

        def tell_changes() -> None:
            nonlocal told_state, told_report
            state, report = (self.member, self._is_draining), self._report_for(owner)
            if state != told_state:
                channel.send(wire.Change(self.member.to_json(), self._is_draining))
            if (state, report) != (told_state, told_report):
                channel.send(report)
            told_state, told_report = state, report

        def take(messages: list[wire.ToWorker]) -> None:
            if commands := [message for message in messages if isinstance(message, Command)]:
                self.engine.send(owner, commands)
            if len(commands) < len(messages):
                for message in messages:
                    if isinstance(message, wire.Fetch):
                        self.on_fetch(message, channel.send)

        channel.send(wire.Greeting(self.member.to_json(), told_report, proof, self.offer_server()))
        channel.before_write, channel.max_frame_bytes = tell_changes, wire.MAX_FRAME_BYTES
        self._channels[owner] = channel
        self._no_routers.clear()
        try:
            await channel.pump(take)
        finally:
            del self._channels[owner]
            self.engine.cancel_all(owner)
            if not self._channels:
                self._no_routers.set()

    def _report_for(self, owner: int) -> Report:
        others = sum((load for other, load in self._latest.loads.items() if other != owner), Load())
        index = self.publisher
        # Any finer, and the usual lag of a moment would make every report news.
        counts = index.removed_blocks, index.republishes, round(index.lag_seconds, 2)
        return Report(index.worker_id or b"", others, self._latest.gauges, *counts)

    def report_to_all(self) -> None:
        for channel in self._channels.values():
            channel.wake()

    def on_progress(self, progress: Progress) -> None:
        self.publisher.record(progress.events)
        if progress.loads is not self._latest.loads:
            self._report_changed_loads(progress.loads)
        self._latest = progress
        if self.publisher.is_settled:
            self._send(progress.outgoing)
            return
        self._send([item for item in progress.outgoing if not item.ends_job])
        if endings := [item for item in progress.outgoing if item.ends_job]:
            task = asyncio.create_task(self._send_once_published(endings))
            self._endings.add(task)
            task.add_done_callback(self._endings.discard)

    def _report_changed_loads(self, loads: Mapping[int, Load]) -> None:
        """A router knows its own."""
        before = self._latest.loads
        changed = {owner for owner in loads.keys() | before.keys() if loads.get(owner) != before.get(owner)}
        for owner, channel in self._channels.items():
            if changed - {owner}:
                channel.wake()

    async def _send_once_published(self, endings: list[Outgoing]) -> None:
        """A caller's next turn may come at once and through any router, and must find this turn's blocks."""
        await self.publisher.settled()
        self._send(endings)

    def _send(self, outgoing: list[Outgoing]) -> None:
        for item in outgoing:
            if channel := self._channels.get(item.owner):
                channel.send(item.update)


def _fetch_nothing(fetch: wire.Fetch, send: Callable[[wire.Fetched], None]) -> None:
    send(wire.Fetched(fetch.number, []))


def _as_listed(member: Member) -> Member:
    """An outside server's URL stays out of Redis."""
    return replace(member, device="", pull_address="") if member.forwards else member


def _refuse(channel: Channel[wire.ToWorker], reason: str) -> None:
    channel.send(wire.Refusal(reason))
    channel.close()
