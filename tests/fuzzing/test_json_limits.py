"""Against what Python's own reader of JSON builds. The limits are made small, so that cases straddle them."""

import json
from typing import NamedTuple

from tests.support.fuzzing import JSON_SPLINTERS, any_spelling, any_value, spoilt
from warmroute_router import json_slices, limits


class Size(NamedTuple):
    depth: int
    items: int
    values: int


def size_of(value):
    """An object comes as a tuple of pairs, so that a repeated key counts."""
    if not isinstance(value, list | tuple):
        return Size(0, int(isinstance(value, str)), 1)
    keys = len(value) if isinstance(value, tuple) else 0
    parts = [size_of(part[1] if keys else part) for part in value] or [Size(0, 0, 1)]
    depths, items, values = zip(*parts, strict=True)
    return Size(1 + max(depths), 1 + keys + sum(items), sum(values))


def is_refused(text):
    try:
        limits.check_json_limits(text)
    except ValueError:
        return True
    return False


def test_json_limits(cases, monkeypatch):
    for name in ("MAX_DEPTH", "MAX_ITEMS", "MAX_VALUES"):
        monkeypatch.setattr(limits, name, 1000)
    monkeypatch.setattr(limits, "LARGE_BYTES", 0)
    monkeypatch.setattr(json_slices, "SLICE_BYTES", 0)
    for rng in cases:
        json_slices.SLICE_BYTES = rng.choice([7, 50, 1000])
        limits.LARGE_BYTES = rng.choice([0, 2**21])
        text = spoilt(rng, any_spelling(rng, [any_value(rng, 6)]), JSON_SPLINTERS)
        try:
            size = size_of(json.loads(text.decode(), object_pairs_hook=tuple))
        except ValueError:
            is_refused(text)  # Either answer will do, but no other error.
            continue
        most = Size(*(max(figure + rng.choice([-1, 0, 0, 1, 1000]), 1) for figure in size))
        if limits.LARGE_BYTES:  # A text that is not large can only be too deep.
            most = size._replace(depth=most.depth)
        limits.MAX_DEPTH, limits.MAX_ITEMS, limits.MAX_VALUES = most
        assert is_refused(text) == any(figure > limit for figure, limit in zip(size, most, strict=True)), (text, most)
