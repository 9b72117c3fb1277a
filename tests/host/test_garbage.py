import gc
import time

import pytest

from warmroute_host import garbage


@pytest.fixture
def generations(monkeypatch):
    """Of each collection so far. The clock stands still."""
    monkeypatch.setattr(time, "monotonic", lambda: float("inf"))
    gc.collect()  # This ends any postponement that another test has left.
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    seen = []
    gc.callbacks.append(note := lambda _, info: seen.append(info["generation"]))
    yield seen
    gc.callbacks.remove(note)


def make_many_objects():
    """Python makes a full collection only after the heap has grown by a quarter."""
    return [[] for _ in range(len(gc.get_objects()) // 2 + 500_000)]


def test_full_collections_wait_for_a_bounded_time_however_often_they_are_postponed(generations, monkeypatch):
    usual = gc.get_threshold()
    garbage.postpone_full_collections()
    kept = [make_many_objects()]
    assert set(generations) == {0, 1}

    monkeypatch.setattr(time, "monotonic", lambda: 9.0)
    garbage.postpone_full_collections()
    monkeypatch.setattr(time, "monotonic", lambda: 11.0)
    kept.append(make_many_objects())
    assert 2 in generations
    assert gc.get_threshold() == usual
