"""Keeps the index equal to one worker's cache, and holds the worker's lease.

Rules:

- Batches go one at a time, numbered from 1 under the worker's id. A retry is identical, and Redis ignores a
  repeat. Heartbeats carry the last number, so an idle worker notices a loss too.
- A batch renews the lease. A heartbeat is due whenever none has gone for a while, even if events keep coming: they may
  all be copies, which change nothing.
- Changes go in rounds: those that come during a round wait for the next. A busy worker would otherwise never
  catch up, and its removals, which go first, would starve its stores.
- Whatever the index has lost, the cure is the same: draw a new id and send everything again.
- A full Redis may refuse stores. Refused on its first try, a batch was never applied and is taken back, so
  that removals can pass. Refused on a later try it may have been applied, which counts as a loss.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NoReturn

from warmroute_index.errors import HistoryLostError, IndexFullError, IndexStoreError, IndexUnreachableError
from warmroute_index.events import BlockRemoved, CacheEvent
from warmroute_index.ledger import Batch, Ledgers
from warmroute_index.members import Member, WorkerId, new_worker_id
from warmroute_index.store import IndexStore
from warmroute_index.tiers import Tier

logger = logging.getLogger(__name__)

_BATCH_BLOCKS = 1024
_SETTLE_SECONDS = 1.0
_EARLY_SECONDS = 0.002
"""A timer may be this early."""
_SWEEP_HEARTBEATS = 10
_STABLE_HEARTBEATS = 60
_FREE_REPUBLISHES = 3


class Publisher:
    def __init__(
        self,
        store: IndexStore,
        member: Member,
        on_new_id: Callable[[], None] = lambda: None,
        *,
        heartbeat_seconds: float = 0.5,
    ) -> None:
        self.worker_id: WorkerId | None = None
        self.removed_blocks = self.republishes = 0
        self.stretch: Callable[[], float] = lambda: 1.0
        """How many times as rare as usual its heartbeats and sweeps may be."""
        self._behind_since: float | None = None
        self._store = store
        self._member = member
        self._on_new_id = on_new_id
        self._heartbeat_seconds = heartbeat_seconds
        self._ledger = Ledgers(member.layout, member.views)
        self._sequence = 0
        self._needs_new_ledger = self._needs_new_id = False
        self._joined_at = 0.0
        self._renewed_at = 0.0
        self._recent_republishes = 0
        self._changed = asyncio.Event()
        self._alarm: asyncio.TimerHandle | None = None
        self._queued: list[CacheEvent] = []
        self._recorded_events = self._published_events = 0
        self._round_ended = asyncio.Event()
        self._lagging = False
        self._trouble: type[IndexStoreError] | None = None
        self.tasks: list[asyncio.Task[NoReturn]] = []
        """One ends only by a fault of ours. The ledger may then be wrong, so the owner must not go on."""

    @property
    def lag_seconds(self) -> float:
        """The age of the oldest change that the index may lack."""
        return 0.0 if self._behind_since is None else time.monotonic() - self._behind_since

    @property
    def is_settled(self) -> bool:
        """Whether `settled` would return at once."""
        return self._lagging or self._published_events >= self._recorded_events

    async def start(self) -> None:
        """Join the cluster. Raises IndexStoreError if that fails; later faults are ridden out."""
        self._take_in_queued()
        await self._join()
        self._needs_new_id = False
        self.tasks = [
            asyncio.create_task(self._publish_forever(), name="publishing to the index"),
            asyncio.create_task(self._sweep_forever(), name="sweeping the index"),
        ]

    async def stop(self) -> None:
        for task in self.tasks:
            task.cancel()
        await asyncio.gather(*self.tasks, return_exceptions=True)
        self._lagging = True
        if self.worker_id is not None:
            with suppress(IndexStoreError):  # The lease then runs out by itself.
                await self._store.leave(self.worker_id)

    def record(self, events: Collection[CacheEvent]) -> None:
        """Note changes to the cache. This never waits for Redis."""
        if events:
            self._behind_since = self._behind_since or time.monotonic()
            self._queued += events
            self._recorded_events += len(events)
            self._changed.set()

    def describe(self, member: Member) -> None:
        """Use this record from the next join on."""
        if self.is_voided_by(member):
            self.start_over()
        self._member = member

    def is_voided_by(self, member: Member) -> bool:
        """Under another layout or other tiers, nothing that was recorded holds."""
        return member.layout != self._member.layout or member.views != self._member.views

    def start_over(self) -> None:
        """Hold nothing, under a new id."""
        self._queued.clear()
        self._needs_new_ledger = True
        self._recorded_events += 1
        self._changed.set()

    async def settled(self) -> None:
        """Wait until the index has all that was recorded, unless Redis is slow, full or down."""
        if self.is_settled:
            return
        awaited_events = self._recorded_events
        try:
            async with asyncio.timeout(_SETTLE_SECONDS):
                while self._published_events < awaited_events:
                    await self._round_ended.wait()
        except TimeoutError:
            self._lagging = True

    async def _publish_forever(self) -> NoReturn:
        while True:
            try:
                await self._publish_round()
            except HistoryLostError as error:
                await self._republish(error)
            except IndexStoreError as error:
                await self._pause(error)

    async def _publish_round(self) -> None:
        self._changed.clear()
        self._take_in_queued()
        round_events, began_at = self._recorded_events, time.monotonic()
        if self._needs_new_id:
            await self._join()
            self._needs_new_id = False
        while batch := self._ledger.next_batch(_BATCH_BLOCKS):
            await self._send(batch)
        self._published_events, self._lagging = round_events, False
        self._behind_since = began_at if self._queued else None
        self._round_ended.set()
        self._round_ended = asyncio.Event()
        if self._alarm is None:  # An earlier round's will do: if it rings too soon, the next round sets another.
            await self._keep_lease()
        await self._changed.wait()

    async def _keep_lease(self) -> None:
        if time.monotonic() >= self._find_heartbeat_time() - _EARLY_SECONDS:
            await self._heartbeat()
            if self._trouble:
                logger.warning("the index is up to date again")
                self._trouble = None
        self._alarm = asyncio.get_running_loop().call_later(self._find_heartbeat_time() - time.monotonic(), self._ring)

    def _find_heartbeat_time(self) -> float:
        """One that other publishers of this process share, so that their heartbeats go in one write."""
        step_seconds = self._heartbeat_seconds / 2
        return round(self._renewed_at / step_seconds + 2 * self.stretch()) * step_seconds

    def _ring(self) -> None:
        self._alarm = None
        self._changed.set()

    def _take_in_queued(self) -> None:
        if self._needs_new_ledger:
            self._ledger = Ledgers(self._member.layout, self._member.views)
            self._needs_new_ledger = False
            self._needs_new_id = True
        if not self._queued:
            return
        self._ledger.record(self._queued)
        self.removed_blocks += [event.tier for event in self._queued if type(event) is BlockRemoved].count(Tier.DEVICE)
        self._queued.clear()

    async def _send(self, batch: Batch) -> None:
        assert self.worker_id is not None
        first_try = True
        while True:
            try:
                await self._store.write(self.worker_id, self._sequence + 1, batch)
            except IndexUnreachableError as error:
                first_try = False
                await self._pause(error)
            except IndexFullError as error:
                if not first_try:
                    raise HistoryLostError("a store may or may not have been applied") from error
                self._ledger.take_back(batch)
                await self._heartbeat()
                raise
            else:
                self._sequence += 1
                self._renewed_at = time.monotonic()
                return

    async def _heartbeat(self) -> None:
        assert self.worker_id is not None
        await self._store.heartbeat(self.worker_id, self._sequence)
        self._renewed_at = time.monotonic()

    async def _republish(self, cause: HistoryLostError) -> None:
        logger.info("republishing the cache: %s", cause)
        self._lagging = True
        self._behind_since = self._behind_since or time.monotonic()
        self.republishes += 1
        stable_seconds = _STABLE_HEARTBEATS * self._heartbeat_seconds
        if time.monotonic() - self._joined_at > stable_seconds:
            self._recent_republishes = 0
        self._recent_republishes += 1
        if (excess := self._recent_republishes - _FREE_REPUBLISHES) > 0:
            logger.warning("Redis keeps losing the index; give it more memory and maxmemory-policy noeviction")
            await asyncio.sleep(min(excess * self._heartbeat_seconds, stable_seconds))
        while True:
            try:
                return await self._join()
            except IndexStoreError as error:
                await self._pause(error)

    async def _join(self) -> None:
        worker_id = new_worker_id()
        await self._store.join(worker_id, self._member, self.worker_id)
        self.worker_id, self._sequence, self._joined_at = worker_id, 0, time.monotonic()
        self._renewed_at = self._joined_at
        self._ledger.forget_sent()
        self._on_new_id()

    async def _pause(self, error: IndexStoreError) -> None:
        if self._trouble is not type(error):
            logger.warning("the index is falling behind this worker's cache: %s", error)
        self._trouble, self._lagging = type(error), True
        self._take_in_queued()  # The ledger is bounded by the cache. A queue would grow for as long as Redis is away.
        await asyncio.sleep(self._heartbeat_seconds / 2)

    async def _sweep_forever(self) -> NoReturn:
        while True:
            await asyncio.sleep(_SWEEP_HEARTBEATS * self._heartbeat_seconds * self.stretch())
            with suppress(IndexStoreError):  # Publishing reports the same fault.
                await self._store.sweep()
