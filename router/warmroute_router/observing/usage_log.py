"""Appends each request's record to a file, as one line of JSON."""

import json
import os
import sys

import msgspec

from warmroute_proto.errors import StartError
from warmroute_router.observing.records import UsageRecord

STANDARD_OUTPUT = "-"


class UsageLog:
    """Nothing is buffered, so a killed router loses no record. The file is opened for each, so it can be rotated."""

    def __init__(self, path: str) -> None:
        """Raises StartError."""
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
        try:
            while line:  # A disk that fills takes part of a line, which must not spoil the next.
                line = line[os.write(descriptor, line) :]
                self._may_end_torn = bool(line)
        finally:
            os.close(descriptor)
