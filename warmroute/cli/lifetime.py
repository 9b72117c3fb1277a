"""Runs a long command until it ends or is told to."""

import asyncio
import logging
import signal
import sys
from collections.abc import Awaitable, Callable, Coroutine
from functools import cache
from typing import Any

import click
import uvloop

from warmroute_host.following import Follower
from warmroute_host.garbage import make_collections_brief
from warmroute_host.logs import configure_logs, exit_now, flush_logs, logs_are_json
from warmroute_host.open_files import raise_file_limit
from warmroute_host.spool import STANDARD_ERROR, STANDARD_OUTPUT, spool_of, wait_until_writable
from warmroute_proto.errors import EngineError, StartError

logger = logging.getLogger("warmroute")


def progress(message: str) -> None:
    announce(message, err=True)


def announce(message: str, *, err: bool = False) -> None:
    """Text for people, which becomes a line of the log where programs read that."""
    if logs_are_json():
        logger.info("%s", message)
    else:
        spool_of(STANDARD_ERROR if err else STANDARD_OUTPUT).put(f"{message}\n")


class Lifetime:
    """How a server command logs, and how it drains once it has started to serve."""

    def __init__(self, log_format: str = "plain") -> None:
        self.log_format = log_format
        self.drain: Callable[[], Awaitable[None]] | None = None
        """What SIGTERM awaits before the command stops."""
        self.follower = Follower()
        """Of the files that SIGHUP has it read again."""

    def start_serving(self, drain: Callable[[], Awaitable[None]] | None) -> None:
        self.drain = drain
        make_collections_brief()


def run_until_signalled(
    work: Coroutine[Any, Any, None], *, signal_is_success: bool, lifetime: Lifetime | None = None
) -> None:
    """Runs `work` until it ends or a signal cancels it. Later signals do not cut its bounded clean-up short.

    A first SIGTERM drains before it cancels, until the drain is done or another signal comes.
    """
    configure_logs(lifetime.log_format if lifetime else "plain")
    raise_file_limit()
    received: list[int] = []

    async def main() -> None:
        task = asyncio.ensure_future(work)

        stop = cache(task.cancel)  # Only the first call cancels.

        def on_signal(number: int) -> None:
            if number == signal.SIGHUP and lifetime:
                lifetime.follower.read_again()
                return
            received.append(number)
            if received == [signal.SIGTERM] and lifetime and lifetime.drain:
                asyncio.ensure_future(lifetime.drain()).add_done_callback(lambda _: stop())
            else:
                stop()

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            is_ignored = number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN  # As under nohup.
            if lifetime or not is_ignored:
                asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
        await asyncio.wait([task])
        if task.cancelled():
            # Everything has been stopped. A normal exit would still wait for the threads of a download.
            sys.stdout.flush()
            exit_now(0 if signal_is_success else 128 + received[0])
        task.result()

    try:
        uvloop.run(main())
    except (StartError, EngineError) as error:
        if logs_are_json():
            logger.error("%s", error)
            sys.exit(1)
        flush_logs()
        if not wait_until_writable(STANDARD_ERROR, seconds=1):  # Click would wait for ever, and nothing be restarted.
            sys.exit(1)
        raise click.ClickException(str(error)) from None
