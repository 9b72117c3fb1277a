"""An *errand* is a request's work on a thread. No thread can be stopped from outside, so long work asks as it goes.

Work that is likely to be brief may be tried on the event loop first. It says so as soon as it turns out to be long.
"""

from contextvars import ContextVar
from dataclasses import dataclass


class AbandonedError(Exception):
    """Nobody waits for the result any more, so nobody sees this either."""


class NeedsThreadError(Exception):
    """The work is to begin again, off the event loop."""


@dataclass(eq=False)
class Errand:
    is_on_loop: bool = False
    is_abandoned: bool = False
    checked_bytes: int = 0
    """Of the grammars that have been checked for it, like the next."""
    checked_seconds: float = 0.0


current_errand: ContextVar[Errand | None] = ContextVar("errand", default=None)


def stop_if_abandoned() -> None:
    errand = current_errand.get()
    if errand and errand.is_abandoned:
        raise AbandonedError


def leave_the_loop() -> None:
    """Call it before long work, and before any change that must not be made twice."""
    errand = current_errand.get()
    if errand and errand.is_on_loop:
        raise NeedsThreadError
