"""The usage log's file or pipe, to which lines are added whole or not at all. Any call here may block."""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from warmroute_host.spool import STANDARD_OUTPUT, wait_until_writable, write_some

STANDARD_OUTPUT_PATH = "-"


class UsageFile:
    """It stays open, so that a router which has run out of descriptors still writes. Methods raise OSError."""

    def __init__(self, path: str) -> None:
        self._path = os.path.expanduser(path)
        self._descriptor = self._open()
        self._known_size = 0
        """When the file was last seen to end with a whole line."""

    def close(self) -> None:
        os.close(self._descriptor)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """For `append`. Processes that share the file take turns."""
        self._follow_rotation()
        self._lock()
        try:
            if self._is_torn():
                self.append(b"\n")
            yield
        finally:
            with suppress(OSError):
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def wait_for_room(self) -> None:
        """A pipe then takes a line of up to 4 KiB at once."""
        wait_until_writable(self._descriptor)

    def append(self, line: bytes) -> None:
        written = 0
        try:
            while written < len(line):
                written += write_some(self._descriptor, line[written:])
        except OSError:
            self._known_size = 0
            if written:  # A disk that fills takes part of a line, at which a reader of JSON would stop.
                self._take_back(written)
            raise
        self._known_size += written

    def _open(self) -> int:
        if self._path == STANDARD_OUTPUT_PATH:
            return os.dup(STANDARD_OUTPUT)
        return os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o640)

    def _follow_rotation(self) -> None:
        with suppress(FileNotFoundError):
            if self._path == STANDARD_OUTPUT_PATH or os.path.samestat(os.stat(self._path), os.fstat(self._descriptor)):
                return
        former, self._descriptor = self._descriptor, self._open()
        self._known_size = 0
        os.close(former)

    def _is_torn(self) -> bool:
        """Whether the file ends in half a line, as a crash may leave it."""
        status = os.fstat(self._descriptor)
        size = status.st_size
        is_torn = False
        if stat.S_ISREG(status.st_mode) and size not in (0, self._known_size) and self._path != STANDARD_OUTPUT_PATH:
            with suppress(OSError), open(self._path, "rb", buffering=0) as file:
                is_torn = os.pread(file.fileno(), 1, size - 1) not in (b"\n", b"")
            self._lock()  # Closing any of a file's descriptors has unlocked it.
        self._known_size = size
        return is_torn

    def _lock(self) -> None:
        with suppress(OSError):  # A file system without locks still takes the record.
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX)

    def _take_back(self, size: int) -> None:
        with suppress(OSError):
            end = os.lseek(self._descriptor, 0, os.SEEK_CUR)
            if end == os.fstat(self._descriptor).st_size:  # Else a writer that takes no lock has added to it.
                os.ftruncate(self._descriptor, end - size)
                os.lseek(self._descriptor, end - size, os.SEEK_SET)
