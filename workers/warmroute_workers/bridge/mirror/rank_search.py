"""Finds the rank that runs a prompt, where the server has chosen it: the one whose events announce its last block."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

_LATE_SECONDS = 0.25

_Rank = TypeVar("_Rank")


class RankSearch(Generic[_Rank]):
    def __init__(self, stores: Mapping[_Rank, asyncio.Event], on_found: Callable[[_Rank], None]) -> None:
        """Each event is set once its rank holds the block. `on_found` is called once at most."""
        self._on_found = on_found
        self._is_found = False
        self._holders = [rank for rank, stored in stores.items() if stored.is_set()]
        self._waits = [
            asyncio.create_task(self._await(rank, stored)) for rank, stored in stores.items() if not stored.is_set()
        ]

    async def conclude(self) -> bool:
        """Whether the rank is known, now that the prompt has run. If none has stored it, its holder has run it."""
        if self._waits and not self._is_found:
            await asyncio.wait(self._waits, timeout=_LATE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        if len(self._holders) == 1:
            self._find(self._holders[0])
        return self._is_found

    def cancel(self) -> None:
        for wait in self._waits:
            wait.cancel()

    async def _await(self, rank: _Rank, stored: asyncio.Event) -> None:
        await stored.wait()
        self._find(rank)

    def _find(self, rank: _Rank) -> None:
        if not self._is_found:
            self._is_found = True
            self._on_found(rank)
