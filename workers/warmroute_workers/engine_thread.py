"""Steps an engine on a thread of its own, so that a long step never holds up the sockets."""

import asyncio
import threading
from collections.abc import Callable
from queue import SimpleQueue

from warmroute_proto.jobs import Command, Submit
from warmroute_workers.core import EngineCore, Progress


class EngineThread:
    """Only that thread touches the core. Everything here is called from, and calls back on, the event loop."""

    def __init__(self, core: EngineCore, on_progress: Callable[[Progress], None]) -> None:
        self._core = core
        self._on_progress = on_progress
        self._loop = asyncio.get_running_loop()
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._stopping = False
        self.ended: asyncio.Future[None] = self._loop.create_future()
        """Done once the thread has ended, with the exception if it crashed."""
        threading.Thread(target=self._main, name="engine", daemon=True).start()

    def send(self, owner: int, commands: list[Command]) -> None:
        def apply() -> None:
            for command in commands:
                if isinstance(command, Submit):
                    self._core.submit(owner, command)
                else:
                    self._core.cancel(owner, command.job_id)

        self._inbox.put(apply)

    def cancel_all(self, owner: int) -> None:
        self._inbox.put(lambda: self._core.cancel_all(owner))

    async def stop(self) -> None:
        """Wait for the current step, and run no more."""
        self._stopping = True
        self._inbox.put(lambda: None)
        await asyncio.wait([self.ended])

    def _main(self) -> None:
        try:
            while not self._stopping:
                self._turn()
        except BaseException as error:
            self._loop.call_soon_threadsafe(self.ended.set_exception, error)
        else:
            self._loop.call_soon_threadsafe(self.ended.set_result, None)

    def _turn(self) -> None:
        if self._core.is_idle or not self._inbox.empty():
            self._inbox.get()()
            for _ in range(self._inbox.qsize()):
                self._inbox.get()()
            self._report()  # Other routers should see new load now, not after the step.
        if not self._core.is_idle and not self._stopping:
            self._core.step()
            self._report()

    def _report(self) -> None:
        self._loop.call_soon_threadsafe(self._on_progress, self._core.take_progress())
