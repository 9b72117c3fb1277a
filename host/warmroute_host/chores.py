"""Tasks that run for as long as their process serves, and that nothing awaits."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

logger = logging.getLogger(__name__)

_PAUSE_SECONDS = 1.0


async def keep_running(purpose: str, chore: Callable[[], Awaitable[None]]) -> None:
    """Run `chore` until it returns. Whenever it raises, log that and start it again.

    This is for a chore that can start afresh. One that may leave broken state behind must take its owner down instead.
    """
    while True:
        try:
            return await chore()
        except Exception:
            logger.exception("%s crashed, and starts again in %g s", purpose, _PAUSE_SECONDS)
        await asyncio.sleep(_PAUSE_SECONDS)
