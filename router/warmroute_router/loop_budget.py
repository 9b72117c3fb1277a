"""Decides where a request is prepared: on the event loop if it is small, and else on a thread.

Long work on the loop would stall every stream, while short work costs less than the hop to a thread. A small request
takes the loop about 2.5 ms at most, even if none of it has been seen before. A long conversation's next turn takes
little more if little of it is new, which shows only while it is read.
"""

import asyncio
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from typing import TypeVar

from warmroute_host.garbage import postpone_full_collections
from warmroute_proto.token_ids import count_ids
from warmroute_router.errands import Errand, NeedsThreadError, current_errand
from warmroute_router.request import Chat, Content, PackedIds, Request

SMALL_CHARACTERS = 4096

_IDS_PER_CHARACTER = 8
"""So many ids are checked and hashed in the time that one character is tokenized."""
SMALL_IDS = SMALL_CHARACTERS * _IDS_PER_CHARACTER

_ITEM_CHARACTERS = 64
"""What a prompt or a message costs beside its text."""

_LONG_SECONDS = 0.01
_STALLED_SHARE = 0.005
"""Of the loop's time, the most that wrong guesses may take."""
_QUICK_SWITCH_SECONDS = 2e-5
_USUAL_SWITCH_SECONDS = sys.getswitchinterval()
_long_errands: set[Errand] = set()

_Result = TypeVar("_Result")

_GRAMMAR_THREADS = ThreadPoolExecutor(12, thread_name_prefix="grammars")
"""These mostly wait for another process. Requests without a grammar must not queue behind them."""


def is_small(request: Request) -> bool:
    """Schemas, tools and a template's settings may take any time, so a request with one of them is never small."""
    options = request.sampling
    if options.json_schema is not None or options.echo:
        return False
    characters = 0.0
    for content in request.prompts:
        characters += _ITEM_CHARACTERS + _characters_of(content)
        if characters > SMALL_CHARACTERS:
            return False
    return True


def may_need_grammar(request: Request) -> bool:
    has_tools = any(isinstance(content, Chat) and content.tools for content in request.prompts)
    return has_tools or request.sampling.json_schema is not None


async def spare_the_loop(compute: Callable[[], _Result], *, is_small: bool, has_grammar: bool = False) -> _Result:
    """If this is cancelled, `compute` ends at its next `stop_if_abandoned`."""
    if is_small:
        return compute()
    errand = Errand()
    context = copy_context()
    context.run(current_errand.set, errand)
    threads = _GRAMMAR_THREADS if has_grammar else None
    loop = asyncio.get_running_loop()
    alarm = loop.call_later(_LONG_SECONDS, _note_long, errand)
    try:
        return await loop.run_in_executor(threads, context.run, compute)
    finally:
        errand.is_abandoned = True
        alarm.cancel()
        if errand in _long_errands:
            _note_over(errand)


class LoopTries:
    """Tries work on the event loop that is likely to be brief. After a wrong guess, it uses threads for a while."""

    def __init__(self) -> None:
        self._paused_until = 0.0

    async def run(self, compute: Callable[[], _Result]) -> _Result:
        """If `compute` calls `leave_the_loop`, it begins again on a thread."""
        if time.monotonic() >= self._paused_until:
            with suppress(NeedsThreadError):
                return self._try(compute)
        return await spare_the_loop(compute, is_small=False)

    def _try(self, compute: Callable[[], _Result]) -> _Result:
        token = current_errand.set(Errand(is_on_loop=True))
        began_at = time.thread_time()
        try:
            return compute()
        finally:
            current_errand.reset(token)
            seconds = time.thread_time() - began_at
            if seconds > _LONG_SECONDS:
                self._paused_until = time.monotonic() + seconds / _STALLED_SHARE


def _note_long(errand: Errand) -> None:
    """The loop needs Python's lock anew for each event. Each time, a busy thread would keep it waiting for 5 ms."""
    _long_errands.add(errand)
    sys.setswitchinterval(_QUICK_SWITCH_SECONDS)
    postpone_full_collections()


def _note_over(errand: Errand) -> None:
    _long_errands.remove(errand)
    if not _long_errands:
        sys.setswitchinterval(_USUAL_SWITCH_SECONDS)


def _characters_of(content: Content) -> float:
    if isinstance(content, str):
        return len(content)
    if isinstance(content, PackedIds):
        return count_ids(content.token_ids) / _IDS_PER_CHARACTER
    if not isinstance(content, Chat):
        return len(content or ()) / _IDS_PER_CHARACTER
    messages = content.messages[: SMALL_CHARACTERS // _ITEM_CHARACTERS]
    if content.tools or content.template_kwargs or any(message.tool_calls for message in messages):
        return SMALL_CHARACTERS
    return sum(_ITEM_CHARACTERS + len(message.content) + len(message.reasoning) for message in messages)
