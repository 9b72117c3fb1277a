"""Child processes that never outlive their parent.

A child must exit when its standard input closes. That happens on purpose in `run_child`, and by itself if the
parent is killed. Each has its own session, so a terminal's Ctrl-C reaches the parent alone, which then stops
things in order.
"""

import asyncio
import os
import socket
import time
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress

import psutil

_EXIT_SECONDS = 15.0
_POLL_SECONDS = 0.05


@asynccontextmanager
async def run_child(*command: str, env: Mapping[str, str] | None = None) -> AsyncIterator[Process]:
    process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, env=env, start_new_session=True)
    try:
        yield process
    finally:
        assert process.stdin is not None
        process.stdin.close()
        await _see_out(process)


@asynccontextmanager
async def run_child_on_socket(
    *command: str,
) -> AsyncIterator[tuple[Process, asyncio.StreamReader, asyncio.StreamWriter]]:
    """The child's standard input is a socket, which works both ways. That leaves it our standard output."""
    ours, theirs = socket.socketpair()
    with theirs:
        reader, writer = await asyncio.open_connection(sock=ours)
        process = await asyncio.create_subprocess_exec(*command, stdin=theirs.fileno(), start_new_session=True)
    try:
        yield process, reader, writer
    finally:
        writer.close()
        await _see_out(process)


async def _see_out(process: Process) -> None:
    await _wait_while(lambda: process.returncode is None)
    await _wait_while(lambda: _kill_session(process.pid))


async def _wait_while(condition: Callable[[], bool]) -> None:
    """By polling, since `Process.wait` also waits for every descendant that holds one of the pipes."""
    deadline = time.monotonic() + _EXIT_SECONDS
    while condition() and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(_POLL_SECONDS)


def _kill_session(leader: int) -> bool:
    """Kill what is left of a child and its descendants, orphans included. Returns whether there was any."""
    found = False
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if process.pid and os.getsid(process.pid) == leader and process.status() != psutil.STATUS_ZOMBIE:
                process.kill()
                found = True
    return found
