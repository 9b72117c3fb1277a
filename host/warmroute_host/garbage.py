"""Keeps Python's full collections of garbage, during which no stream moves, short and rare."""

import gc
import threading

_THRESHOLDS = (10_000, 2, 10)
"""Python 3.11 collects after 700 new objects, which a few requests in flight exceed without leaving any garbage."""

_POSTPONED_SECONDS = 10.0
_NEVER = 2**30


def make_collections_brief() -> None:
    """For the end of start-up. A full collection would otherwise walk every imported module."""
    gc.freeze()
    gc.set_threshold(*_THRESHOLDS)


def postpone_full_collections() -> None:
    """Until a request that may make a million objects is likely gone. Young garbage is still collected.

    A call during a postponement does not extend it, so no run of such requests lets garbage pile up.
    """
    young, middle, old = gc.get_threshold()
    if old == _NEVER:
        return
    gc.set_threshold(young, middle, _NEVER)
    ending = threading.Timer(_POSTPONED_SECONDS, gc.set_threshold, (young, middle, old))
    ending.daemon = True
    ending.start()
