"""Appends each request's record to a file, as one line of JSON."""

import fcntl
import json
import os
import sys
from contextlib import suppress

import msgspec

from warmroute_proto.errors import StartError
from warmroute_router.observing.records import UsageRecord

STANDARD_OUTPUT = "-"


class UsageLog:
    """Nothing is buffered, so a killed router loses no record. The file is opened for each, so it can be rotated."""

    def __init__(self, path: str, *, is_shared: bool = False) -> None:
        """`is_shared` if other processes of this router write there too. Raises StartError."""
        self._is_shared = is_shared
        self._path = os.path.expanduser(path)
        self._may_end_torn = False
        try:
            self._append(b"")
        except OSError as error:
            raise StartError(f"cannot write --usage-log {path}: {error.strerror}") from None

    def write(self, record: UsageRecord) -> None:
        """Raises OSError."""
        line = b"\n" * self._may_end_torn + json.dumps(msgspec.to_builtins(record)).encode() + b"\n"
        self._append(line)

    def _append(self, line: bytes) -> None:
        if self._path == STANDARD_OUTPUT:
            descriptor = os.dup(sys.stdout.fileno())
        else:
            descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o640)
        written = 0
        try:
            if self._is_shared and line:
                _lock_until_closed(descriptor)
            while written < len(line):  # A disk that fills takes part of a line, which must not spoil the next.
                written += os.write(descriptor, line[written:])
                self._may_end_torn = written < len(line)
        except OSError:
            if self._is_shared and written:  # The next line may come from a process that knows nothing of this.
                self._take_back(descriptor, written)
            raise
        finally:
            os.close(descriptor)

    def _take_back(self, descriptor: int, size: int) -> None:
        with suppress(OSError):
            start = os.lseek(descriptor, -size, os.SEEK_CUR)
            os.ftruncate(descriptor, start)
            self._may_end_torn = False


def _lock_until_closed(descriptor: int) -> None:
    """A pipe takes a long line in pieces, between which another process could write."""
    with suppress(OSError):  # A file system without locks still takes the record.
        fcntl.lockf(descriptor, fcntl.LOCK_EX)
