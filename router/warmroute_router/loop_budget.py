"""Keeps long work off the event loop, and short work off threads, since the hop costs more than such work.

How long a request takes to prepare shows only on the way: a text may be known to the tokenizer's cache, or new. So
work starts on the loop, and each costly step first says what it expects to take. Past the budget, the work starts
again on a thread. It must therefore be safe to repeat.
"""

import asyncio
import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

_BUDGET_MICROSECONDS = 2500

_left_microseconds: ContextVar[float] = ContextVar("left_microseconds", default=math.inf)
_Result = TypeVar("_Result")


class _OverBudget(BaseException):
    """No error, so nothing on the way may catch it as one."""


def spend(microseconds: float = _BUDGET_MICROSECONDS + 1) -> None:
    """Call this before a costly step, with no figure if its cost cannot be told."""
    if (left := _left_microseconds.get() - microseconds) < 0:
        raise _OverBudget
    _left_microseconds.set(left)


async def spare_the_loop(compute: Callable[[], _Result]) -> _Result:
    token = _left_microseconds.set(_BUDGET_MICROSECONDS)
    try:
        return compute()
    except _OverBudget:
        pass
    finally:
        _left_microseconds.reset(token)
    return await asyncio.to_thread(compute)
