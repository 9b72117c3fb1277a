"""An *errand* is a request's work on a thread. No thread can be stopped from outside, so long work asks as it goes."""

from contextvars import ContextVar
from dataclasses import dataclass


class AbandonedError(Exception):
    """Nobody waits for the result any more, so nobody sees this either."""


@dataclass(eq=False)
class Errand:
    is_abandoned: bool = False
    checked_bytes: int = 0
    """Of the grammars that have been checked for it, like the next."""
    checked_seconds: float = 0.0


current_errand: ContextVar[Errand | None] = ContextVar("errand", default=None)


def stop_if_abandoned() -> None:
    errand = current_errand.get()
    if errand and errand.is_abandoned:
        raise AbandonedError
