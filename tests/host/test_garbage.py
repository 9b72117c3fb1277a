import gc
import threading
from types import SimpleNamespace

import pytest

from warmroute_host import garbage


@pytest.fixture
def endings(monkeypatch):
    """Each makes the time of one postponement run out."""
    for thread in threading.enumerate():  # Other tests may have left one.
        if isinstance(thread, threading.Timer) and thread.function is gc.set_threshold:
            thread.cancel()
            gc.set_threshold(*thread.args)
    started = []

    def timer(_seconds, end, arguments):
        return SimpleNamespace(start=lambda: started.append(lambda: end(*arguments)))

    monkeypatch.setattr(threading, "Timer", timer)
    return started


def collected_generations():
    """Python makes a full collection only after the heap has grown by a quarter."""
    seen = set()
    gc.callbacks.append(note := lambda _, info: seen.add(info["generation"]))
    kept = [[] for _ in range(len(gc.get_objects()) // 2 + 500_000)]
    gc.callbacks.remove(note)
    del kept
    return seen


def test_each_postponement_holds_full_collections_back_and_none_is_extended(endings):
    for _ in range(2):
        garbage.postpone_full_collections()
        assert collected_generations() == {0, 1}
        garbage.postpone_full_collections()
        endings.pop()()
        assert not endings
    assert collected_generations() == {0, 1, 2}
