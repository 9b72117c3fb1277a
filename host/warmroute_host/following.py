"""Follows a file that may change while a command runs, such as the config or a key file."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import TypeVar

from warmroute_host.background import in_background
from warmroute_proto.errors import StartError

logger = logging.getLogger(__name__)

_Value = TypeVar("_Value")
_POLL_SECONDS = 2.0
_SETTLE_SECONDS = 0.25
"""A change counts once two readings this far apart agree, since half of a file may be a valid one."""


class Follower:
    def __init__(self) -> None:
        self._wish = asyncio.Event()

    def read_again(self) -> None:
        """Without waiting for the next poll."""
        self._wish.set()
        self._wish = asyncio.Event()

    async def changes(self, read: Callable[[], _Value], in_force: _Value) -> AsyncIterator[_Value]:
        """Each new value that `read` gives. A StartError from it is logged once, and changes nothing."""
        last: _Value | _Fault = in_force
        wish = self._wish
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await wish.wait()
            wish = self._wish
            found = await _try(read)
            if found == last:
                continue
            await asyncio.sleep(_SETTLE_SECONDS)
            if found != await _try(read):
                continue
            last = found
            if isinstance(found, _Fault):
                logger.error("keeping the last good version: %s", found)
            else:
                yield found


class _Fault(str):
    pass


async def _try(read: Callable[[], _Value]) -> _Value | _Fault:
    try:
        return await in_background(read)
    except StartError as error:
        return _Fault(error)
