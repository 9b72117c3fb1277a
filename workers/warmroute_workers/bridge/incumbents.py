"""Keeps a name with its model when bridges start again. Otherwise a server that was left out could win the race."""

import asyncio
import time
from contextlib import suppress

from warmroute_index.errors import IndexStoreError
from warmroute_index.members import ModelMarks
from warmroute_index.store import IndexStore
from warmroute_workers.bridge.models import SharedModel

_HEAD_START_SECONDS = 15.0
"""A busy server may take 10 to answer its probe."""
_CHECK_SECONDS = 0.1


class Incumbents:
    def __init__(self, redis_url: str, store: IndexStore) -> None:
        self._store = store
        self._redis_url = redis_url
        self._unsettled_at = time.monotonic()

    def note_unsettled(self) -> None:
        """Bridges are about to start again."""
        self._unsettled_at = time.monotonic()

    async def give_way(self, model: SharedModel, marks: ModelMarks) -> None:
        """A server that differs from the model's last ones waits a while for those."""
        due_at = self._unsettled_at + _HEAD_START_SECONDS
        if model.marks or time.monotonic() >= due_at:
            return
        last = await self._exchange(model, None)
        while last and marks.differs_from(last) and not model.marks and time.monotonic() < due_at:  # noqa: ASYNC110
            await asyncio.sleep(_CHECK_SECONDS)

    async def record(self, model: SharedModel, marks: ModelMarks) -> None:
        if marks.are_telling:
            await self._exchange(model, marks)

    async def _exchange(self, model: SharedModel, marks: ModelMarks | None) -> ModelMarks | None:
        with suppress(IndexStoreError):  # Joining reports the same fault.
            return await IndexStore(self._redis_url, model.cluster, beside=self._store).incumbent(marks)
        return None
