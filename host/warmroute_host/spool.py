"""Writes text to standard output or error on a thread, so that a reader who stops reading holds up nothing else."""

import os
import select
import threading
import time
from collections import deque
from functools import cache

STANDARD_OUTPUT = 1
STANDARD_ERROR = 2

_RETRY_SECONDS = 0.2


class Spool:
    """Threads may share one. Text that cannot be written, as on a full disk, waits until it can."""

    def __init__(self, descriptor: int) -> None:
        self.waiting_bytes = 0
        self._descriptor = descriptor
        self._waiting: deque[bytes] = deque()
        self._change = threading.Condition()
        threading.Thread(target=self._write_forever, name="spool", daemon=True).start()

    def put(self, text: str) -> None:
        data = text.encode(errors="backslashreplace")
        with self._change:
            self._waiting.append(data)
            self.waiting_bytes += len(data)
            self._change.notify_all()

    def flush(self, patience_seconds: float) -> None:
        with self._change:
            self._change.wait_for(lambda: not self._waiting, patience_seconds)

    def _write_forever(self) -> None:
        while True:
            with self._change:
                self._change.wait_for(lambda: self._waiting)
            self._write(self._waiting[0])
            with self._change:
                self.waiting_bytes -= len(self._waiting.popleft())
                self._change.notify_all()

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[write_some(self._descriptor, data) :]
            except BrokenPipeError:
                return
            except OSError:
                time.sleep(_RETRY_SECONDS)


spool_of = cache(Spool)
"""The process's one spool for a descriptor."""


def write_some(descriptor: int, data: bytes) -> int:
    """Like `os.write`, but it waits even if another process has made a shared pipe non-blocking."""
    try:
        return os.write(descriptor, data)
    except BlockingIOError:
        wait_until_writable(descriptor)
        return 0


def wait_until_writable(descriptor: int, seconds: float | None = None) -> bool:
    """Returns whether a write would now be taken or refused at once."""
    poll = select.poll()
    poll.register(descriptor, select.POLLOUT)
    return bool(poll.poll(None if seconds is None else 1000 * seconds))
