"""Slow, blocking steps of a start-up, such as fetching or loading a model."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_Result = TypeVar("_Result")


async def in_background(work: Callable[[], _Result]) -> _Result:
    """Like `asyncio.to_thread`, but on a daemon thread, so that Ctrl-C need not wait for the work to end."""
    result: Future[_Result] = Future()
    result.set_running_or_notify_cancel()

    def main() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=main, daemon=True).start()
    return await asyncio.wrap_future(result)
