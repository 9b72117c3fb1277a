"""Reads entries on several threads, and gives up on a disk that has stopped answering.

A load holds room on the device, and other sequences may wait for its entries. So every reading must end.
"""

import errno
import threading
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue

from warmroute_workers.cache.pool import BlockName
from warmroute_workers.cache.stores import Transfer

_READERS = 4

_DELIVERY_BYTES = 2**23
"""Each delivery wakes the engine."""

_PATIENCE_SECONDS = 3.0
"""A reading that gets no further from one look to the next is given up."""


@dataclass(eq=False)
class _Reading:
    names: list[BlockName]
    transfer: Transfer
    has_begun: bool = False
    has_moved: bool = True
    """Since the last look."""


class Readers:
    def __init__(
        self, read: Callable[[BlockName], memoryview], on_failure: Callable[[list[BlockName], OSError], None]
    ) -> None:
        """`read` raises OSError. `on_failure` gets the entries to drop, before their transfer ends."""
        self._read = read
        self._on_failure = on_failure
        self._queue: SimpleQueue[_Reading | None] = SimpleQueue()
        self._open: set[_Reading] = set()
        self._lock = threading.Lock()
        self._queue_has_moved = False
        self._closed = threading.Event()
        self.threads = [start_thread("disk reader", self._work) for _ in range(_READERS)]
        start_thread("disk watchdog", self._watch)

    def begin(self, names: list[BlockName], transfer: Transfer) -> None:
        reading = _Reading(names, transfer)
        with self._lock:
            self._open.add(reading)
        self._queue.put(reading)

    def close(self) -> None:
        """The `threads` end once the queue is empty."""
        self._closed.set()
        for _ in self.threads:
            self._queue.put(None)

    def _work(self) -> None:
        while reading := self._queue.get():
            reading.has_moved = reading.has_begun = True
            self._read_all(reading)

    def _read_all(self, reading: _Reading) -> None:
        payloads: list[memoryview] = []
        payload_bytes = 0
        for name in reading.names:
            if reading.transfer.is_cancelled or reading not in self._open:
                break
            if payload_bytes >= _DELIVERY_BYTES:
                self._deliver(reading, payloads, is_last=False)
                payloads = []
                payload_bytes = 0
            try:
                payloads.append(self._read(name))
            except OSError as error:
                self._on_failure([name], error)
                break
            reading.has_moved = self._queue_has_moved = True
            payload_bytes += len(payloads[-1])
        self._deliver(reading, payloads, is_last=True)

    def _deliver(self, reading: _Reading, payloads: list[memoryview], *, is_last: bool) -> None:
        """Nothing follows the last delivery, though a reader may wake long after it."""
        with self._lock:
            if reading in self._open:
                if is_last:
                    self._open.remove(reading)
                reading.transfer.deliver(payloads, is_last=is_last)

    def _watch(self) -> None:
        while not self._closed.wait(_PATIENCE_SECONDS):
            queue_has_moved, self._queue_has_moved = self._queue_has_moved, False
            with self._lock:
                readings = list(self._open)
            for reading in readings:
                if reading.has_moved or (queue_has_moved and not reading.has_begun):
                    reading.has_moved = False
                else:
                    self._give_up(reading)

    def _give_up(self, reading: _Reading) -> None:
        if not reading.transfer.is_cancelled:
            error = OSError(errno.ETIMEDOUT, f"the disk gave no answer in {_PATIENCE_SECONDS:g} s")
            self._on_failure(reading.names, error)
        self._deliver(reading, [], is_last=True)


def start_thread(name: str, work: Callable[[], None]) -> threading.Thread:
    """A daemon, so that a disk that hangs does not keep the process from ending."""
    thread = threading.Thread(target=work, name=name, daemon=True)
    thread.start()
    return thread
