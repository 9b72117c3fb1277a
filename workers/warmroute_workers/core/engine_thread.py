"""Steps an engine on a thread of its own, so that a long step never holds up the sockets."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import cast

from warmroute_host.chores import keep_running
from warmroute_proto.errors import EngineError
from warmroute_proto.link.jobs import Cancel, Command, Submit
from warmroute_proto.link.wire import Fetch, Fetched
from warmroute_workers.core.engine_core import EngineCore
from warmroute_workers.progress import Progress

MIN_HANG_SECONDS = 30.0
_HANG_WARM_UPS = 200
"""On a slow device a full step at a long context may take this many times the short one that ran at start."""

_TICK_SECONDS = 0.5


class EngineThread:
    """Only that thread touches the core. Everything here is called from, and calls back on, the event loop."""

    def __init__(self, core: EngineCore, on_progress: Callable[[Progress], None]) -> None:
        self._core = core
        self._on_progress = on_progress
        self._loop = asyncio.get_running_loop()
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._stopping = False
        self.ended: asyncio.Future[None] = self._loop.create_future()
        """Done once the thread has ended, with the exception if it crashed, or once it is taken to hang."""
        self._turns = 0
        self._is_in_turn = False
        self._watchdog = asyncio.create_task(keep_running("the engine's watchdog", self._watch_for_hang))
        if core.loader:
            core.loader.wake_by(self._wake)
        threading.Thread(target=self._main, name="engine", daemon=True).start()

    def send(self, owner: int, commands: list[Command]) -> None:
        def apply() -> None:
            for command in commands:
                if isinstance(command, Submit):
                    self._core.submit(owner, command)
                elif isinstance(command, Cancel):
                    self._core.cancel(owner, command.job_id)

        self._inbox.put(apply)

    def cancel_all(self, owner: int) -> None:
        self._inbox.put(lambda: self._core.cancel_all(owner))

    def fetch(self, fetch: Fetch, send: Callable[[Fetched], None]) -> None:
        """Answer a peer."""

        def answer(payloads: list[memoryview]) -> None:
            with suppress(RuntimeError):  # A disk may answer after the event loop has closed.
                self._loop.call_soon_threadsafe(send, Fetched(fetch.number, cast(list[bytearray], payloads)))

        if loader := self._core.loader:
            self._inbox.put(lambda: loader.tiers.export(fetch.entries, answer))
        else:
            answer([])

    async def stop(self) -> None:
        """Wait for the current step, and run no more."""
        self._stopping = True
        self._wake()
        await asyncio.wait([self.ended])
        self._watchdog.cancel()

    def _wake(self) -> None:
        self._inbox.put(lambda: None)

    async def _watch_for_hang(self) -> None:
        """By ticks and not by the clock, so that a paused process is not taken for a hung one."""
        limit_seconds = max(MIN_HANG_SECONDS, _HANG_WARM_UPS * self._core.warm_up_seconds)
        stuck_seconds, turns = 0.0, self._turns
        while stuck_seconds < limit_seconds:
            await asyncio.sleep(_TICK_SECONDS)
            stuck_seconds = stuck_seconds + _TICK_SECONDS if self._is_in_turn and turns == self._turns else 0.0
            turns = self._turns
        self._stopping = True
        self._end(EngineError(f"the engine has hung: one step has taken more than {limit_seconds:.0f} s"))

    def _end(self, error: BaseException | None) -> None:
        if not self.ended.done():
            self.ended.set_exception(error) if error else self.ended.set_result(None)

    def _main(self) -> None:
        try:
            while not self._stopping:
                self._turn()
        except BaseException as error:
            self._loop.call_soon_threadsafe(self._end, error)
        else:
            self._loop.call_soon_threadsafe(self._end, None)

    def _turn(self) -> None:
        self._is_in_turn = False
        must_wait = self._core.is_idle or self._core.awaits_loads
        command = self._inbox.get() if must_wait or not self._inbox.empty() else None
        self._turns += 1
        self._is_in_turn = True
        if command:
            command()
            for _ in range(self._inbox.qsize()):
                self._inbox.get()()
            self._report()  # Other routers should see new load now, not after the step.
        if not self._core.is_idle and not self._stopping:
            self._core.step()
            self._report()

    def _report(self) -> None:
        self._loop.call_soon_threadsafe(self._on_progress, self._core.take_progress())
