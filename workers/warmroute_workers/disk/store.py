"""Keeps entries on a disk, without ever making the engine wait for it.

Rules:

- An entry is held from the moment that its write is queued. Until the file exists, reads take the queued bytes.
- One thread writes and deletes, in order, so the files never take more than the size. Others read.
- An entry that could not be written, or read in time, is dropped. It is a miss from then on.
- When the disk is full, the cache makes do with a little less than it has, and tries for its own size again later.
"""

import errno
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from warmroute_index.events import BlockStored
from warmroute_index.tiers import Tier
from warmroute_workers.cache.pool import BlockName
from warmroute_workers.cache.stores import KvStore, Transfer, name_of
from warmroute_workers.disk.folder import Folder
from warmroute_workers.disk.readers import Readers, start_thread

logger = logging.getLogger(__name__)

_BACKLOG_BYTES = 2**29
"""Entries are passed over while this much waits to be written."""

_GATHERED_BYTES = 2**24
_GATHERING_SECONDS = 0.5
"""Writes wait for either of these. Each time that their thread wakes, it holds up a model that runs on all cores."""

_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT)
_FULL_SHARE = 0.9
_RETRY_SECONDS = 60.0
_WARNING_SECONDS = 60.0
_CLOSE_SECONDS = 2.0


class DiskStore(KvStore):
    tier = Tier.DISK

    def __init__(
        self,
        folder: Folder,
        capacity_bytes: int,
        entry_bytes: tuple[int, ...],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """It starts with what the folder holds, and owns the folder from now on."""
        super().__init__(capacity_bytes, entry_bytes)
        self._folder = folder
        self._clock = clock
        self._full_bytes = capacity_bytes
        self._retry_at = 0.0
        self._warn_at = 0.0
        self._unwritten: dict[BlockName, memoryview] = {}
        self._queued_bytes = 0  # Two totals, since two threads count.
        self._written_bytes = 0
        self._failures: deque[tuple[BlockName, OSError]] = deque()
        self._writes: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._has_gathered = threading.Event()
        for entry in _oldest_first(folder.scan()):
            self._add(entry)
        self._shrink_to(capacity_bytes)
        self._writer = start_thread("disk writer", self._write_in_order)
        self._readers = Readers(self._read_entry, self._fail)

    @property
    def backlog_bytes(self) -> int:
        return self._queued_bytes - self._written_bytes

    def close(self) -> None:
        """Finish the queued writes, as far as a short wait allows."""
        self._writes.put(None)
        self._has_gathered.set()
        self._readers.close()
        threads = [self._writer, *self._readers.threads]
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        if self._writer.is_alive():
            logger.warning("the disk is too slow to take the last %d MiB of the cache", self.backlog_bytes >> 20)
        if not any(thread.is_alive() for thread in threads):
            self._folder.close()

    def drop_failed(self) -> None:
        is_full = False
        while self._failures:
            name, error = self._failures.popleft()
            is_full |= error.errno in _FULL_ERRORS
            if name in self:
                self._drop(name)
                self._warn(error)
        if is_full:
            self._retry_at = self._clock() + _RETRY_SECONDS
            self.capacity_bytes = min(self.capacity_bytes, int(_FULL_SHARE * self.used_bytes))
            self._shrink_to(self.capacity_bytes)

    def read(self, names: list[BlockName], transfer: Transfer) -> None:
        for name in reversed(names):
            self._names.move_to_end(name)
        self._readers.begin(names, transfer)

    def _accepts(self, size_bytes: int) -> bool:
        if self._clock() >= self._retry_at:
            self.capacity_bytes = self._full_bytes
        return self.backlog_bytes < _BACKLOG_BYTES and super()._accepts(size_bytes)

    def _write(self, entry: BlockStored, payload: memoryview) -> None:
        self._unwritten[name_of(entry)] = payload
        self._queued_bytes += self.entry_bytes[entry.group]
        self._writes.put(partial(self._write_file, entry, payload))
        if self.backlog_bytes >= _GATHERED_BYTES:
            self._has_gathered.set()

    def _erase(self, name: BlockName) -> None:
        self._writes.put(partial(self._folder.delete, name))

    def _write_in_order(self) -> None:
        has_rested = True
        while task := self._writes.get():
            if has_rested:
                self._has_gathered.wait(_GATHERING_SECONDS)
                self._has_gathered.clear()
            task()
            has_rested = self._writes.empty()

    def _write_file(self, entry: BlockStored, payload: memoryview) -> None:
        name = name_of(entry)
        try:
            self._folder.write(entry, payload)
        except OSError as error:
            self._folder.delete(name)
            self._fail([name], error)
        if self._unwritten.get(name) is payload:
            del self._unwritten[name]
        self._written_bytes += self.entry_bytes[entry.group]

    def _read_entry(self, name: BlockName) -> memoryview:
        return self._unwritten.get(name) or self._folder.read(name)

    def _fail(self, names: list[BlockName], error: OSError) -> None:
        self._failures.extend([(name, error.with_traceback(None)) for name in names])
        self.on_failure()

    def _warn(self, error: OSError) -> None:
        if self._clock() >= self._warn_at:
            self._warn_at = self._clock() + _WARNING_SECONDS
            cause = error.strerror or error
            logger.warning("the disk cache in %s has lost a block: %s", self._folder.path, cause)


def _oldest_first(found: list[tuple[BlockStored, int]]) -> list[BlockStored]:
    """A prefix was written from its start, and must go from its end. So a parent is as young as its children."""
    deepest_first = sorted(found, key=lambda item: -item[0].end_tokens)
    youngest: dict[bytes | None, int] = {}
    for entry, written_at in deepest_first:
        digest = entry.digests[-1]
        youngest[digest] = max(youngest.get(digest, written_at), written_at)
        youngest[entry.parent] = max(youngest.get(entry.parent, written_at), youngest[digest])
    return sorted((entry for entry, _ in deepest_first), key=lambda entry: youngest[entry.digests[-1]])
