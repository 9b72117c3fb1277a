"""Runs a long command until it ends or is told to."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Coroutine
from typing import Any

import click
import uvloop

from warmroute_proto.errors import StartError


def progress(message: str) -> None:
    click.echo(message, err=True)


def run_until_signalled(work: Coroutine[Any, Any, None], *, signal_is_success: bool) -> None:
    """The first signal cancels `work`, whose clean-up is bounded. Later signals do not cut that short."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    received: list[int] = []

    async def main() -> None:
        task = asyncio.ensure_future(work)

        def on_signal(number: int) -> None:
            if not received:
                received.append(number)
                task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
        await asyncio.wait([task])
        if task.cancelled():
            # Everything has been stopped. A normal exit would still wait for the threads of a download.
            sys.stdout.flush()
            os._exit(0 if signal_is_success else 128 + received[0])
        task.result()

    try:
        uvloop.run(main())
    except StartError as error:
        raise click.ClickException(str(error)) from None
