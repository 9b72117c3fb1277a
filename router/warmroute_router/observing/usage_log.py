"""Appends each request's record to a file, as one line of JSON. A thread writes, so a slow file holds up no request.

A record that the file refuses, or does not take in time, goes to the error log instead. Whoever takes a record out of
the queue answers for it, so it reaches exactly one of the two.
"""

import asyncio
import json
import logging
import threading
import time
from collections import deque

import msgspec

from warmroute_proto.errors import StartError
from warmroute_router.observing.metrics import Metrics
from warmroute_router.observing.records import UsageRecord
from warmroute_router.observing.usage_file import UsageFile

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 2.0
_LATE = "it is not being read, or its disk hangs"


def open_usage_file(path: str) -> UsageFile:
    """Raises StartError."""
    try:
        return UsageFile(path)
    except OSError as error:
        raise StartError(f"cannot write --usage-log {path}: {error.strerror}") from None


class UsageLog:
    def __init__(self, file: UsageFile, metrics: Metrics) -> None:
        self._file = file
        self._metrics = metrics
        self._change = threading.Condition()
        self._queue: deque[tuple[float, UsageRecord]] = deque()
        """With the time by which each must be written."""
        self._in_hand: UsageRecord | None = None
        self._is_closed = False
        self._alarm: asyncio.TimerHandle | None = None
        self._writer = threading.Thread(target=self._write_until_closed, name="usage-log", daemon=True)
        self._writer.start()

    def write(self, record: UsageRecord) -> None:
        if self._is_closed:
            self._divert(record, "the router has stopped")
            return
        with self._change:
            self._queue.append((time.monotonic() + PATIENCE_SECONDS, record))
            self._change.notify()
        if self._alarm is None:
            self._divert_the_late()

    async def close(self) -> None:
        with self._change:
            self._is_closed = True
            self._change.notify()
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._writer.is_alive() and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.002)
        if self._alarm:
            self._alarm.cancel()
        while record := self._take():
            self._divert(record, _LATE)
        if record := self._let_go():
            self._divert(record, _LATE)

    def _divert_the_late(self) -> None:
        now = time.monotonic()
        with self._change:
            while self._queue and self._queue[0][0] < now:
                self._divert(self._queue.popleft()[1], _LATE)
            is_waiting = bool(self._queue)
        loop = asyncio.get_running_loop()
        self._alarm = loop.call_later(PATIENCE_SECONDS / 4, self._divert_the_late) if is_waiting else None

    def _take(self) -> UsageRecord | None:
        with self._change:
            return self._queue.popleft()[1] if self._queue else None

    def _let_go(self) -> UsageRecord | None:
        with self._change:
            record, self._in_hand = self._in_hand, None
        return record

    def _write_until_closed(self) -> None:
        while count := self._wait_for_records():
            try:
                self._write(count)
            except OSError as error:
                if record := self._let_go() or self._take():
                    self._divert(record, error.strerror)
        self._file.close()

    def _wait_for_records(self) -> int:
        with self._change:
            self._change.wait_for(lambda: self._queue or self._is_closed)
            return len(self._queue)

    def _write(self, count: int) -> None:
        with self._file.turn():
            for _ in range(count):
                self._file.wait_for_room()
                with self._change:
                    record = self._in_hand = self._take()
                if record is None:
                    return
                self._file.append(json.dumps(msgspec.to_builtins(record)).encode() + b"\n")
                self._let_go()

    def _divert(self, record: UsageRecord, cause: str | None) -> None:
        with self._change:
            self._metrics.unwritten_records += 1
        fields = {"request_id": record.id, "record": msgspec.to_builtins(record)}
        logger.error("the usage log could not take a record: %s", cause, extra={"fields": fields})
