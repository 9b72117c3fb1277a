"""Log lines, plain or JSON, for every kind of process.

A record's `extra={"fields": {...}}` is written with it, and so is the id of the request being handled.
"""

import json
import logging
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

LOG_FORMATS = ("plain", "json")

current_request_id: ContextVar[str] = ContextVar("request_id", default="")


def configure_logs(log_format: str, **labels: str) -> None:
    """Write this process's log to standard error. `labels` go on every line."""
    handler = logging.StreamHandler()
    handler.setFormatter((JsonFormatter if log_format == "json" else PlainFormatter)(labels))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    if log_format == "json":  # A terminal shows trouble only; a collector also gets the start and each request.
        for name in ("warmroute", "warmroute_router"):
            logging.getLogger(name).setLevel(logging.INFO)


def logs_are_json() -> bool:
    return any(isinstance(handler.formatter, JsonFormatter) for handler in logging.root.handlers)


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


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
