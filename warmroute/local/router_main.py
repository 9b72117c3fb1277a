"""One of the router processes of `--processes`. Its argument is its number.

Standard input is the line to its parent. The settings come that way, so that no secret shows in its arguments. It stops
when the line closes, and drains first after SIGTERM.
"""

import asyncio
import logging
import os
import signal
import socket
import sys
from contextlib import AsyncExitStack, suppress

import uvloop

from warmroute.local.line import Line
from warmroute.local.links import wait_for_links
from warmroute.local.router_messages import AwaitLinks, Reconfigure, Start, TellFigures
from warmroute_host.garbage import make_collections_brief
from warmroute_host.logs import configure_logs, exit_now
from warmroute_proto.errors import StartError, UnavailableError
from warmroute_router.front.overview import FigureTeller
from warmroute_router.observing.figures import Figures, Wanted
from warmroute_router.server import RunningRouter, Share, run_router

logger = logging.getLogger("warmroute")

_PARENT_SECONDS = 5.0


class _RouterProcess:
    _running: RunningRouter
    _teller: FigureTeller

    def __init__(self, number: int, line: Line) -> None:
        self._number = number
        self._line = line
        self._stack = AsyncExitStack()
        self._is_stopping = asyncio.Event()

    async def run(self) -> None:
        serving = asyncio.create_task(self._line.serve(self._answer))
        serving.add_done_callback(lambda _: self._is_stopping.set())
        async with self._stack:
            await self._is_stopping.wait()
        if serving.done():
            serving.result()  # A crash is shown, and the parent starts another process.

    async def _answer(self, question: Start | Reconfigure | AwaitLinks | TellFigures) -> object:
        try:
            match question:
                case Start():
                    return await self._start(question)
                case Reconfigure(config):
                    self._running.reconfigure(config)
                    return None
                case AwaitLinks(members):
                    await wait_for_links(self._running, members)
                    return None
                case TellFigures(wanted):
                    return self._teller.tell(wanted)
        except StartError as error:
            return error
        except Exception:  # Unanswered, the parent would wait for ever.
            logger.exception("a router process failed")
            exit_now(1)

    async def _start(self, start: Start) -> int:
        configure_logs(start.log_format, process=str(self._number))
        share = Share(self._number, start.checkpoint, self._ask_all)
        self._running = await self._stack.enter_async_context(run_router(start.config, share))
        self._teller = FigureTeller(self._running.router)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, lambda: asyncio.create_task(self._drain()))
        make_collections_brief()
        return len(self._running.router.workers)

    async def _drain(self) -> None:
        await self._running.drain(self._running.config.drain_seconds)
        with suppress(UnavailableError):
            await self._ask_all(None)  # This makes the parent fetch the last counts.
        self._is_stopping.set()

    async def _ask_all(self, wanted: Wanted | None) -> Figures:
        with suppress(TimeoutError):
            figures = await asyncio.wait_for(self._line.ask(TellFigures(wanted)), _PARENT_SECONDS)
            if isinstance(figures, Figures):
                return figures
        raise UnavailableError("the process that adds up the routers' figures does not answer")


async def _main(number: int) -> None:
    reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=os.dup(sys.stdin.fileno())))
    await _RouterProcess(number, Line(reader, writer)).run()
    exit_now(0)  # Everything has been stopped. A normal exit would still wait for threads that tokenize.


if __name__ == "__main__":
    uvloop.run(_main(int(sys.argv[1])))
