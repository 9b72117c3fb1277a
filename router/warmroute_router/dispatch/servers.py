"""The outside servers that this router calls itself. It learns of each from a mirror, and keeps it if that goes.

    linked ---- the mirror's link breaks ----> unwatched ---- a mirror offers it again ----> linked
       |                                           |
       '-- it is down, or leaves the list --> dropped <-- a probe fails, or a returning mirror has left it out

An unwatched server is placed by what this router has sent it. It is not taken back once it has been down, since only a
mirror can tell that it still runs the same model.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from msgspec import structs

from warmroute_host.chores import keep_running
from warmroute_host.links import RefusedError
from warmroute_host.text_stream import Detokenizer
from warmroute_index.members import Member
from warmroute_proto.link.channel import LinkError
from warmroute_proto.link.jobs import Load, Report
from warmroute_proto.link.wire import ServerAddress
from warmroute_router.dispatch.departures import DRAINED, REPLACED, Cause
from warmroute_router.dispatch.link import WorkerLink
from warmroute_router.dispatch.server_link import ServerLink
from warmroute_router.placement.worker_state import WorkerState
from warmroute_servers.kinds import BACKENDS

logger = logging.getLogger(__name__)

_PROBE_SECONDS = 1.0
_GUESSING_SECONDS = 600.0
"""After a mirror's return. What it could not replay is not in the index, and conversations pause for this long."""

_UNWATCHED_NOTE = "its mirror is away, so prompts are routed by what this router has sent to it"

_Key = tuple[str, int | None]
"""A server's URL, and the rank."""


class Roster(Protocol):
    """The workers in use."""

    def enlist(self, link: ServerLink, member: Member, report: Report) -> WorkerState: ...

    def update(self, worker: WorkerState, member: Member, report: Report) -> None:
        """Raises RefusedError if the worker can no longer be used."""

    def withdraw(self, worker: WorkerState, cause: Cause | None) -> None: ...


@dataclass
class _Server:
    link: ServerLink
    worker: WorkerState
    _chore: asyncio.Task[None] | None = None

    def begin(self, chore: Coroutine[Any, Any, None] | None) -> None:
        """In place of the one before."""
        if self._chore:
            self._chore.cancel()
        self._chore = asyncio.create_task(chore) if chore else None


class DirectServers:
    def __init__(self, roster: Roster, detokenizer: Detokenizer) -> None:
        self._roster = roster
        self._detokenizer = detokenizer
        self._servers: dict[_Key, _Server] = {}

    async def use(self, mirror: WorkerLink, address: ServerAddress) -> None:
        """Call the server that a mirror offers. Returns when the mirror's link ends. Raises LinkError."""
        key = address.url, address.rank
        server = await self._take(key, mirror, address)
        link, worker = server.link, server.worker
        link.attach(mirror)

        def take_report(report: Report) -> None:
            link.member = mirror.member
            self._roster.update(worker, mirror.member, report)

        try:
            take_report(mirror.first_report)
            await mirror.pump(take_report, on_draining=partial(self._drop, key, server, None))
        except RefusedError as error:
            self._drop(key, server, Cause(str(error)))
            link.abandon_jobs()
            raise
        finally:
            link.detach()
            if self._servers.get(key) is server:
                self._keep_unwatched(key, server)

    def give_way_to(self, member: Member) -> None:
        """Drop an unwatched server whose place this relayed worker takes."""
        for key, server in list(self._servers.items()):
            if not server.link.mirror and server.link.address.url == member.device:
                self._drop(key, server, REPLACED)

    def close(self) -> None:
        for key, server in list(self._servers.items()):
            self._drop(key, server, DRAINED)
            server.link.abandon_jobs()

    async def _take(self, key: _Key, mirror: WorkerLink, address: ServerAddress) -> _Server:
        server = self._servers.get(key)
        if server and server.link.mirror:
            raise LinkError(f"the mirror at {server.link.member.address} already watches its server")
        if server and server.link.address.has_access_of(address) and server.link.member.engine == mirror.member.engine:
            server.begin(self._guess_for_a_while(server))
            server.link.address = address
            logger.warning("%r has a mirror again", mirror.member.name)
            return server
        if server:
            self._drop(key, server, REPLACED)
        if mirror.member.engine not in BACKENDS:
            raise LinkError(f"this router is too old for servers of the kind {mirror.member.engine!r}")
        link = ServerLink(address, mirror.member, self._detokenizer)
        try:
            if fault := await link.find_fault():
                raise LinkError(fault)
            if key in self._servers:
                raise LinkError("another mirror has just offered its server")
            server = _Server(link, self._roster.enlist(link, mirror.member, mirror.first_report))
        except BaseException:
            link.close()
            raise
        link.on_down = partial(self._drop_as_down, key, server)
        self._servers[key] = server
        return server

    def _keep_unwatched(self, key: _Key, server: _Server) -> None:
        """The index goes stale from now on, so its answers for this server are no longer used."""
        worker = server.worker
        member = replace(worker.member, follows_events=False, notes=(*worker.member.notes, _UNWATCHED_NOTE))
        gauges = structs.replace(worker.report.gauges, pinned_tokens=0)
        worker.history.is_needed = True
        self._roster.update(worker, member, Report(b"", Load(), gauges))
        server.begin(keep_running("probing a server", partial(self._probe, server)))

    async def _probe(self, server: _Server) -> None:
        await asyncio.sleep(_PROBE_SECONDS)
        logger.warning("%r: %s", server.worker.member.name, _UNWATCHED_NOTE)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._examine_forever(server))
            tasks.create_task(_repeat(server.link.read_metrics))
            tasks.create_task(_repeat(server.link.caller.check_server))

    async def _examine_forever(self, server: _Server) -> None:
        """Apart from the probes, which a hung server holds up."""
        worker = server.worker
        while True:
            await asyncio.sleep(_PROBE_SECONDS / 2)
            gauges = structs.replace(server.link.examine(), used_tokens=worker.report.gauges.used_tokens)
            self._roster.update(worker, worker.member, Report(b"", Load(), gauges))

    async def _guess_for_a_while(self, server: _Server) -> None:
        await asyncio.sleep(_GUESSING_SECONDS)
        server.worker.history.is_needed = False

    def drop_unlisted(self, offered: ServerAddress, mirror_address: str) -> None:
        """Drop what a returning process has taken off its list. It is known by one of its servers, or by its port."""
        for key, server in list(self._servers.items()):
            own = server.link.address
            has_returned = offered.url in own.listed_urls or mirror_address == server.link.member.address
            if not server.link.mirror and has_returned and own.url not in offered.listed_urls:
                self._drop(key, server, DRAINED)

    def _drop_as_down(self, key: _Key, server: _Server, fault: str) -> None:
        if self._servers.get(key) is server:
            logger.warning("not using worker %r: %s", server.worker.member.name, fault)
            self._drop(key, server, Cause(fault))
        if server.link.mirror:
            server.link.mirror.close()

    def _drop(self, key: _Key, server: _Server, cause: Cause | None) -> None:
        """It gets no new job. Without a `cause`, it drains."""
        if self._servers.get(key) is server:
            del self._servers[key]
            self._roster.withdraw(server.worker, cause)
            server.link.close()
            server.begin(None)


async def _repeat(probe: Callable[[], Awaitable[None]]) -> None:
    while True:
        await probe()
        await asyncio.sleep(_PROBE_SECONDS)
