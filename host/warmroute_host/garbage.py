"""Keeps Python's full collections of garbage, during which no stream moves, short and rare."""

import gc
import time

_POSTPONED_SECONDS = 10.0
_NEVER = 2**30


def exempt_what_exists() -> None:
    """For the end of start-up. A full collection would otherwise walk every imported module."""
    gc.freeze()


def postpone_full_collections() -> None:
    """Until a request that may make a million objects is likely gone. Young garbage is still collected.

    A call during a postponement does not extend it, so no run of such requests lets garbage pile up.
    """
    young, middle, old = gc.get_threshold()
    if old == _NEVER:
        return
    ends_at = time.monotonic() + _POSTPONED_SECONDS

    def end_if_due(*_: object) -> None:
        if time.monotonic() >= ends_at:
            gc.set_threshold(young, middle, old)
            gc.callbacks.remove(end_if_due)

    gc.set_threshold(young, middle, _NEVER)
    gc.callbacks.append(end_if_due)
