"""The parent's end of `--processes`: it keeps each router process running, and adds up their figures.

No request passes through here. Each process listens on both ports itself, and the kernel deals connections among them.
"""

import asyncio
import logging
import signal
import sys
from asyncio.subprocess import Process
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from warmroute.local.child import run_child_on_socket
from warmroute.local.line import Line
from warmroute.local.router_messages import AwaitLinks, Reconfigure, Start, TellFigures
from warmroute.local.tally import Tally
from warmroute_index.members import Member
from warmroute_proto.errors import StartError
from warmroute_router.config import RouterConfig
from warmroute_router.observing.figures import Figures, Wanted, newest_of
from warmroute_router.observing.records import UsageRecord

logger = logging.getLogger(__name__)

_COMMAND = (sys.executable, "-P", "-m", "warmroute.local.router_main")
_POLL_SECONDS = 1.0
"""A process that is killed takes the counts of at most this long with it."""
_ANSWER_SECONDS = 1.0
_PATIENCE_POLLS = 30
"""A process that hangs is still dealt connections, while health checks pass on the others."""
_RESTART_SECONDS = 1.0
_MAX_RESTART_SECONDS = 30.0


@dataclass(frozen=True)
class _Child:
    process: Process
    line: Line


class RouterProcesses:
    def __init__(self, start: Start) -> None:
        self._start = start
        self._tally = Tally()
        self._serving: dict[int, _Child] = {}  # By number.
        self._keepers: list[asyncio.Task[None]] = []
        self._is_draining = False

    async def start(self) -> int:
        """Returns how many workers all of them have. Raises StartError."""
        starts = [asyncio.Future[int]() for _ in range(self._start.config.processes)]
        self._keepers = [asyncio.create_task(self._keep_running(*each)) for each in enumerate(starts)]
        return min(await asyncio.gather(*starts))

    async def stop(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)

    async def wait_for_links(self, members: list[Member]) -> None:
        """Raises StartError."""
        await asyncio.gather(*(_ask(child.line, AwaitLinks(members)) for child in self._serving.values()))

    async def reconfigure(self, config: RouterConfig) -> None:
        """A process that starts later gets it too."""
        self._start = replace(self._start, config=config)
        await asyncio.gather(*(_in_time(child.line.ask(Reconfigure(config))) for child in self._serving.values()))

    async def drain(self, seconds: float) -> None:
        self._is_draining = True
        for child in self._serving.values():
            _signal(child.process, signal.SIGTERM)
        for number, keeper in enumerate(self._keepers):
            if number not in self._serving:
                keeper.cancel()
        await asyncio.wait(self._keepers, timeout=seconds)

    async def _keep_running(self, number: int, first_start: asyncio.Future[int]) -> None:
        pause_seconds = _RESTART_SECONDS
        while True:
            try:
                problem = await self._run_once(number, first_start)
                pause_seconds = _RESTART_SECONDS
            except Exception as error:
                if not isinstance(error, StartError | OSError):
                    logger.exception("watching router process %d crashed", number)
                if not first_start.done():
                    first_start.set_exception(StartError(str(error)))
                    return
                problem = f"did not start ({error})"
                pause_seconds = min(2 * pause_seconds, _MAX_RESTART_SECONDS)
            if self._is_draining:
                return
            logger.warning("router process %d %s; starting it again in %g s", number, problem, pause_seconds)
            await asyncio.sleep(pause_seconds)
            self._tally.forget(number)

    async def _run_once(self, number: int, first_start: asyncio.Future[int]) -> str:
        """Returns how the process ended. Raises StartError and OSError."""
        async with run_child_on_socket(*_COMMAND, str(number)) as (process, reader, writer):
            line = Line(reader, writer)
            serving = asyncio.create_task(line.serve(self._gather_figures))
            start = self._start
            workers = await _ask(line, start)
            if workers is None:
                raise StartError("a router process ended while it was starting")
            if not first_start.done():
                first_start.set_result(workers)
            self._serving[number] = _Child(process, line)
            try:
                if start is not self._start:
                    await line.ask(Reconfigure(self._start.config))
                await self._watch(number, serving)
            finally:
                del self._serving[number]
        status = process.returncode or 0
        return f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"

    async def _watch(self, number: int, serving: asyncio.Task[None]) -> None:
        """Until the line closes. Silence is counted in polls, so that a pause of the parent is not held against it."""
        child = self._serving[number]
        missed_polls = 0
        while not serving.done():
            has_answered = await _in_time(self._poll(number, child, None, []))
            missed_polls = 0 if has_answered else missed_polls + 1
            if missed_polls == _PATIENCE_POLLS:
                logger.warning("router process %d does not answer; killing it", number)
                _signal(child.process, signal.SIGKILL)
            await asyncio.wait([serving], timeout=_POLL_SECONDS)

    async def _gather_figures(self, question: TellFigures) -> Figures:
        children = dict(self._serving)
        found: list[UsageRecord] = []
        polls = [_in_time(self._poll(number, child, question.wanted, found)) for number, child in children.items()]
        answers = await asyncio.gather(*polls)
        answering = [number for number, has_answered in zip(children, answers, strict=True) if has_answered]
        total = self._tally.total(question.wanted, answering)
        return replace(total, requests=newest_of(found)) if question.wanted and question.wanted.request_id else total

    async def _poll(self, number: int, child: _Child, wanted: Wanted | None, found: list[UsageRecord]) -> bool:
        """Returns whether the process answered. The requests that it told of are added to `found`."""
        figures = await child.line.ask(TellFigures(wanted))
        if figures:
            self._tally.add(number, wanted, figures)
            found += figures.requests
        return bool(figures)


async def _in_time(poll: Awaitable[object]) -> bool:
    """A late poll is left to finish, since a process tells its counts only once."""
    with suppress(TimeoutError):
        return bool(await asyncio.wait_for(asyncio.shield(poll), _ANSWER_SECONDS))
    return False


async def _ask(line: Line, question: Start | AwaitLinks) -> Any:
    answer = await line.ask(question)
    if isinstance(answer, StartError):
        raise answer
    return answer


def _signal(process: Process, number: signal.Signals) -> None:
    with suppress(ProcessLookupError):
        process.send_signal(number)
