"""Finds workers in the index and keeps a link to each. Once linked, a worker stays usable without Redis."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, NoReturn

from warmroute_host.checkpoint import Checkpoint
from warmroute_host.chores import keep_running
from warmroute_host.links import RefusedError
from warmroute_index.errors import IndexStoreError
from warmroute_index.members import Member
from warmroute_index.store import IndexStore
from warmroute_proto.errors import one_line
from warmroute_proto.link.channel import LinkError
from warmroute_proto.link.jobs import Report
from warmroute_proto.link.wire import ServerAddress
from warmroute_router.config import RouterConfig
from warmroute_router.dispatch.departures import Cause, Departures
from warmroute_router.dispatch.link import JobTaker, WorkerLink, open_link
from warmroute_router.dispatch.rotation import Rotation
from warmroute_router.dispatch.servers import DirectServers
from warmroute_router.observing.metrics import Metrics
from warmroute_router.placement.placer import Placer
from warmroute_router.placement.worker_state import WorkerState
from warmroute_router.text.tokenizer import TextTokenizer
from warmroute_servers.kinds import BACKENDS

logger = logging.getLogger(__name__)

DISCOVERY_SECONDS = 0.25
_FIRST_LINKS_SECONDS = 1.0
_SWEEP_SECONDS = 5.0
_REFILL_SECONDS = 10.0
"""How long workers may take to refill an index that has been away."""


class Surroundings(NamedTuple):
    """What a router gives one of its models."""

    store: IndexStore
    metrics: Metrics
    on_change: Callable[[], None]
    """Called when a worker becomes usable, changes, or stops being usable."""
    discovery_seconds: Callable[[], float]
    on_offer: Callable[[ServerAddress, str], None]
    """Gets each server that a mirror offers, and that mirror's address."""
    founder: Member | None = None
    """The worker that told the router which files to read, if it was not given them."""
    load_tokenizer: Callable[[Checkpoint], TextTokenizer] = TextTokenizer.load


class Fleet:
    def __init__(
        self,
        config: RouterConfig,
        around: Surroundings,
        placer: Placer,
        tokenizer: TextTokenizer,
        on_opening: Callable[[], None],
    ) -> None:
        """`on_opening` is called when a waiting prompt may have somewhere new to go, or nowhere any more."""
        self.links: dict[WorkerState, JobTaker] = {}
        self.known_members: list[Member] = []
        """`members`, or what they last were. While no worker is left, these say what the model is called and takes."""
        self.index_reachable = True
        self.departures = Departures()
        self.is_listed = False
        """Whether Redis has any worker of the cluster."""
        self.rotation = Rotation(self.links, placer, around.metrics, on_opening)
        self._refilled_at = 0.0
        self._around = around
        self._store = around.store
        self._placer = placer
        self._cluster = config.cluster
        self._secret = config.cluster_secret
        self._authorities = config.cluster_authorities
        self._tokenizer_digest = tokenizer.vocabulary.digest
        if around.founder and tokenizer.is_missing:  # Servers then tokenize, so workers need only agree with another.
            self._tokenizer_digest = around.founder.tokenizer_digest
        self._servers = DirectServers(self, tokenizer.vocabulary.detokenizer)
        self._on_opening = on_opening
        self._change = asyncio.Event()
        self._listed: list[Member] = []
        self._problems: dict[str, str] = {}  # By address, why a listed worker is not in use.
        self._followers: dict[str, asyncio.Task[None]] = {}
        self._chores: list[asyncio.Task[None]] = []

    @property
    def members(self) -> list[Member]:
        """The kinds of worker in use. Each request is checked against them."""
        return self._placer.members

    @property
    def is_index_refilling(self) -> bool:
        """Whether Redis has come back so lately that it may not know yet what the workers hold."""
        return time.monotonic() < self._refilled_at

    @property
    def needs_other_files(self) -> bool:
        """Whether no worker or mirror is linked, and one is listed that has read other files than this router."""
        others = [] if self._followers else filter(self._has_other_files, self._listed)
        return any(not self._find_conflict(member) for member in others)

    async def start(self) -> None:
        """Raises IndexStoreError. Returns once the listed workers are linked, or have had a moment to answer."""
        self._listed = list((await self._store.roster()).values())
        self._follow_listed()
        self._chores = [
            asyncio.create_task(keep_running("the search for workers", self._discover_forever)),
            asyncio.create_task(keep_running("sweeping the index", self._sweep_forever)),
            asyncio.create_task(keep_running("the review of workers' health", self.rotation.review_forever)),
        ]
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_LINKS_SECONDS):
                while len(self.links) < len(self._followers):
                    await self.changed()

    async def stop(self) -> None:
        tasks = [*self._chores, *self._followers.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._servers.close()

    def drop_unlisted(self, offered: ServerAddress, mirror_address: str) -> None:
        self._servers.drop_unlisted(offered, mirror_address)

    async def changed(self) -> None:
        """Wait until a worker next becomes usable or stops being so."""
        await self._change.wait()

    def describe_lack_of_workers(self) -> str:
        reasons = [f"worker {each.member.name!r}: {each.health.reason}" for each in self.links if each.health.is_out]
        problem = next(iter([*reasons, *self._problems.values()]), None)
        return f"no worker of cluster {self._cluster!r} can serve now" + (f" ({problem})" if problem else "")

    async def _discover_forever(self) -> NoReturn:
        while True:
            pause_seconds = self._around.discovery_seconds()
            self._placer.speeds_stretch = pause_seconds / DISCOVERY_SECONDS
            await asyncio.sleep(pause_seconds)
            try:
                self._listed = list((await self._store.roster()).values())
            except IndexStoreError as error:
                if self.index_reachable:
                    logger.warning("routing without the index: %s", error)
                self.index_reachable = False
            else:
                if not self.index_reachable:
                    logger.warning("the index answers again")
                    self._refilled_at = time.monotonic() + _REFILL_SECONDS
                self.index_reachable = True
            self._follow_listed()

    async def _sweep_forever(self) -> NoReturn:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            with suppress(IndexStoreError):  # Discovery reports the same fault.
                await self._store.sweep()

    def _follow_listed(self) -> None:
        listed = {member.address: member for member in self._listed}
        if bool(listed) != self.is_listed:
            self.is_listed = bool(listed)
            self._around.on_change()
        self._problems = {address: problem for address, problem in self._problems.items() if address in listed}
        for address, member in listed.items():
            if address in self._followers:
                continue
            if problem := self._find_mismatch(member):
                self._note_problem(member, problem)
            else:
                self._followers[address] = asyncio.create_task(self._follow(member))

    async def _follow(self, listed: Member) -> None:
        try:
            async with open_link(listed.address, self._secret, self._authorities) as link:
                self._check(link.member)  # The record may be stale, and another worker may have taken the address.
                await self._use(link)
            if link.is_draining:
                self._listed = [member for member in self._listed if member != listed]
                # Its record may outlast the link by a moment. Being refused there is then no news.
                self._problems[listed.address] = f"worker {listed.name!r}: it is stopping"
            else:
                self._note_problem(listed, "it closed the connection")
        except LinkError as error:
            self._note_problem(listed, str(error))
        except Exception as error:  # Discovery opens a new link.
            logger.exception("the link to worker %r crashed", listed.name)
            self._note_problem(listed, f"its link crashed: {one_line(error)}")
        finally:
            del self._followers[listed.address]
            self.departures.note_end_of_link(listed.address)

    async def _use(self, link: WorkerLink) -> None:
        if link.server and link.member.engine in BACKENDS:
            self._around.on_offer(link.server, link.member.address)
            await self._servers.use(link, link.server)
            return
        self._servers.give_way_to(link.member)
        worker = self.enlist(link, link.member, link.first_report)
        try:
            await link.pump(lambda report: self.update(worker, link.member, report), lambda: self.withdraw(worker))
        except LinkError as error:
            self.withdraw(worker, Cause(str(error)))
            raise
        finally:
            self.withdraw(worker, Cause("it closed the connection"))
            link.abandon_jobs()

    def enlist(self, link: JobTaker, member: Member, report: Report) -> WorkerState:
        """Raises RefusedError."""
        self._check(member)
        worker = self._placer.add_worker(member, report)
        self.links[worker] = link
        self.departures.note_arrival(member)
        self._problems.pop(member.address, None)
        logger.info("worker %r at %r joined", member.name, member.address)
        self.announce_change()
        return worker

    def update(self, worker: WorkerState, member: Member, report: Report) -> None:
        """Raises RefusedError."""
        if worker.member is not member:
            self._check(member)  # A busy server's marks come late.
            self._placer.set_member(worker, member)
            self.announce_change()
        if worker.take_report(report):
            self._on_opening()

    def withdraw(self, worker: WorkerState, cause: Cause | None = None) -> None:
        """Without a `cause`, it drains until its link ends."""
        if self.links.pop(worker, None):
            if cause:
                self.departures.note_gone(worker.member, cause)
            else:
                self.departures.note_draining(worker)
            self._placer.remove_worker(worker)
            self.announce_change()

    def announce_change(self) -> None:
        self.known_members = self.members or self.known_members
        self._change.set()
        self._change = asyncio.Event()
        self._around.on_change()
        self._on_opening()

    def _check(self, member: Member) -> None:
        if problem := self._find_mismatch(member):
            raise RefusedError(problem)

    def _find_mismatch(self, member: Member) -> str | None:
        if member.cluster != self._cluster:
            return f"it belongs to cluster {member.cluster!r}"
        if member.uses_tls and not self._authorities:
            return "it uses TLS, so this router needs --cluster-tls-ca"
        if self._authorities and not member.uses_tls:
            return "this router has --cluster-tls-ca, so the worker needs --cluster-tls-cert"
        if member.tokenizer_digest != self._tokenizer_digest:
            return f"its tokenizer is {member.tokenizer_digest}, and this router's is {self._tokenizer_digest}"
        if not self.links and self._has_other_files(member):
            return "its model is being loaded"
        for other in self.members:
            if not member.may_run_model_of(other):
                return f"its model is {member.model_digest}, and the other workers have {other.model_digest}"
        return self._find_conflict(member)

    def _find_conflict(self, member: Member) -> str | None:
        return member.marks.find_conflict({f"worker {w.member.name!r}": w.member.marks for w in self.links})

    def _has_other_files(self, member: Member) -> bool:
        founder = self._around.founder
        if founder is None:
            return False
        is_same_model = member.may_run_model_of(founder) and member.tokenizer_digest == founder.tokenizer_digest
        return not is_same_model or member.source != founder.source

    def _note_problem(self, member: Member, problem: str) -> None:
        is_in_use = any(worker.member.address == member.address for worker in self.links)  # Without its mirror.
        if member.address not in self._problems and not is_in_use:
            logger.warning("not using worker %r at %r: %s", member.name, member.address, problem)
        self._problems[member.address] = f"worker {member.name!r}: {problem}"
