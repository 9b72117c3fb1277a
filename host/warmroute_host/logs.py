"""Log lines, plain or JSON, for every kind of process.

A record's `extra={"fields": {...}}` is written with it, and so is the id of the request being handled. No line waits
for its reader: lines queue up to a bound, and then are dropped and counted.
"""

import json
import logging
import os
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any, NoReturn

from warmroute_host.spool import STANDARD_ERROR, STANDARD_OUTPUT, spool_of

LOG_FORMATS = ("plain", "json")

MAX_WAITING_BYTES = 2**22
MAX_WAITING_ERROR_BYTES = 2**26
"""Errors have more room, since they include the records that the usage log could not take."""
_FLUSH_SECONDS = 1.0

current_request_id: ContextVar[str] = ContextVar("request_id", default="")


def configure_logs(log_format: str, **labels: str) -> None:
    """Write this process's log to standard error. `labels` go on every line."""
    handler = _SpoolHandler()
    handler.setFormatter((JsonFormatter if log_format == "json" else PlainFormatter)(labels))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    if log_format == "json":  # A terminal shows trouble only; a collector also gets the start and each request.
        for name in ("warmroute", "warmroute_router"):
            logging.getLogger(name).setLevel(logging.INFO)


def flush_logs() -> None:
    """Give what is queued a moment to be written. A normal exit does this by itself."""
    for handler in logging.root.handlers:
        handler.flush()


def exit_now(status: int) -> NoReturn:
    """Without waiting for any thread but, for a moment, those of the logs."""
    flush_logs()
    os._exit(status)


def logs_are_json() -> bool:
    return any(isinstance(handler.formatter, JsonFormatter) for handler in logging.root.handlers)


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class _SpoolHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._spool = spool_of(STANDARD_ERROR)
        self._output_spool = spool_of(STANDARD_OUTPUT)
        self._dropped_lines = 0

    def emit(self, record: logging.LogRecord) -> None:
        if self._spool.waiting_bytes > (
            MAX_WAITING_BYTES if record.levelno < logging.ERROR else MAX_WAITING_ERROR_BYTES
        ):
            self._dropped_lines += 1
            return
        self._tell_of_dropped_lines()
        try:
            self._spool.put(self.format(record) + "\n")
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        self._tell_of_dropped_lines()
        for spool in (self._output_spool, self._spool):
            spool.flush(_FLUSH_SECONDS)

    def _tell_of_dropped_lines(self) -> None:
        if count := self._dropped_lines:
            self._dropped_lines = 0
            message = f"{count} lines of this log were dropped, as it could not be written"
            self._spool.put(self.format(logging.LogRecord(__name__, logging.ERROR, "", 0, message, (), None)) + "\n")


class _FieldFormatter(logging.Formatter):
    def __init__(self, labels: dict[str, str]) -> None:
        super().__init__()
        self._labels = labels

    def fields(self, record: logging.LogRecord) -> dict[str, Any]:
        request = {"request_id": request_id} if (request_id := current_request_id.get()) else {}
        return self._labels | request | getattr(record, "fields", {})


class PlainFormatter(_FieldFormatter):
    """Nothing that a message or a field holds can start a line of its own."""

    def format(self, record: logging.LogRecord) -> str:
        message = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in record.getMessage())
        fields = (f"{name}={json.dumps(value)}" for name, value in self.fields(record).items())
        line = " ".join((timestamp(record.created), record.levelname, message, *fields))
        trace = self.formatException(record.exc_info).splitlines() if record.exc_info else []
        return "\n  ".join((line, *trace))


class JsonFormatter(_FieldFormatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": timestamp(record.created),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **self.fields(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)
