"""Child processes that never outlive their parent.

A child must exit when its standard input closes. That happens on purpose in `run_child`, and by itself if the
parent is killed. Each has its own session, so a terminal's Ctrl-C reaches the parent alone, which then stops
things in order.
"""

import asyncio
import time
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Mapping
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
        await _stop(process)


async def _stop(process: Process) -> None:
    assert process.stdin is not None
    family: set[psutil.Process] = set()
    deadline = time.monotonic() + _EXIT_SECONDS
    while process.returncode is None and time.monotonic() < deadline:
        with suppress(psutil.Error):
            child = psutil.Process(process.pid)
            family.update([child, *child.children(recursive=True)])
        process.stdin.close()
        await asyncio.sleep(_POLL_SECONDS)
    for member in family:
        with suppress(psutil.Error):
            member.kill()  # psutil checks that the id still belongs to the same process.
    deadline = time.monotonic() + _EXIT_SECONDS
    while any(map(_is_alive, family)) and time.monotonic() < deadline:  # noqa: ASYNC110 - Not our children.
        await asyncio.sleep(_POLL_SECONDS)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
