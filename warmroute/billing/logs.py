"""Reads usage logs, plain or gzipped, a line at a time.

A line is usually one record. It may also have a prefix, as from `kubectl logs --prefix`, or follow a torn record on the
same line. A line of a router's JSON error log counts too, if it holds a record that the usage log could not take.
"""

import codecs
import gzip
import os
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import datetime
from functools import partial
from typing import IO, Annotated

import msgspec

from warmroute_router.observing.records import Outcome

STANDARD_INPUT = "-"

_GZIP_START = b"\x1f"
_MAX_LINE_BYTES = 2**24
_FORM = "a usage log is UTF-8 text with one JSON record on each line"
_BEFORE_RECORD = re.compile(rb'(?=\{\s*"time")')
_Tokens = Annotated[int, msgspec.Meta(ge=0)]


class LogError(Exception):
    """A log that cannot be billed from. The message names it."""


class Record(msgspec.Struct, gc=False):
    """The fields that a bill needs, which every release writes."""

    time: Annotated[datetime, msgspec.Meta(tz=True)]
    key_name: str | None
    model: str | None
    outcome: Outcome
    prompt_tokens: _Tokens
    cached_tokens: _Tokens | None
    completion_tokens: _Tokens
    is_estimate: bool = False

    def __post_init__(self) -> None:
        if (self.cached_tokens or 0) > self.prompt_tokens:
            raise ValueError("it has more cached tokens than prompt tokens")


class _Message(msgspec.Struct):
    """A line of a router's error log."""

    level: str
    message: str
    record: Record | None = None


_decode_record = msgspec.json.Decoder(Record, strict=False).decode
_decode_message = msgspec.json.Decoder(_Message, strict=False).decode


class Log:
    def __init__(self, path: str) -> None:
        self.name = "standard input" if path == STANDARD_INPUT else path
        self.skipped_lines = 0
        self.damaged_lines = 0
        """Those of the skipped ones that are not a router's messages, and so may have been records."""
        self.first_damage = ""
        self._path = path

    def records(self) -> Iterator[Record]:
        """Raises LogError."""
        has_records = False
        for number, line in enumerate(self._lines(), start=1):
            try:
                records = [_decode_record(line)]
            except ValueError:
                records = self._salvage(line, number)
            has_records = has_records or bool(records)
            yield from records
        if self.damaged_lines and self.damaged_lines == self.skipped_lines and not has_records:
            raise LogError(f"{self.name} has no record ({self.first_damage}); {_FORM}")

    def _lines(self) -> Iterator[bytes]:
        try:
            with ExitStack() as stack:
                for line in iter(partial(self._open(stack).readline, _MAX_LINE_BYTES), b""):
                    if len(line) == _MAX_LINE_BYTES:
                        raise LogError(f"{self.name} has a line of over {_MAX_LINE_BYTES >> 20} MiB; {_FORM}")
                    yield line
        except (OSError, EOFError, zlib.error) as error:
            raise LogError(f"cannot read {self.name}: {getattr(error, 'strerror', None) or error}") from None

    def _open(self, stack: ExitStack) -> IO[bytes] | gzip.GzipFile:
        source = sys.stdin.fileno() if self._path == STANDARD_INPUT else os.path.expanduser(self._path)
        file = stack.enter_context(open(source, "rb", closefd=self._path != STANDARD_INPUT))  # noqa: SIM115
        return stack.enter_context(gzip.GzipFile(fileobj=file)) if file.peek(1).startswith(_GZIP_START) else file

    def _salvage(self, line: bytes, number: int) -> list[Record]:
        """The records in a line that is not just one."""
        line = line.replace(codecs.BOM_UTF8, b"").strip()
        without_prefix = line[max(line.find(b"{"), 0) :]
        try:
            record = _decode_message(without_prefix).record
        except ValueError:
            return self._take_apart(without_prefix, number)
        self.skipped_lines += record is None
        return [record] if record else []

    def _take_apart(self, line: bytes, number: int) -> list[Record]:
        records = []
        damage = ""
        for part in filter(None, _BEFORE_RECORD.split(line)):
            try:
                records.append(_decode_record(part))
            except ValueError as error:
                damage = damage or f"line {number}: {error}"
        if damage:
            self.skipped_lines += 1
            self.damaged_lines += 1
            self.first_damage = self.first_damage or damage
        return records
