import itertools
import random
from collections import Counter

import pytest

from warmroute_index import chain as chain_module
from warmroute_index.chain import Chain

PATHS = [bytes(path) for path in itertools.product(b"ab", repeat=6)]


@pytest.mark.parametrize("max_run_units", [1, 2, 3, 256])
def test_changes_are_exact_and_ordered_however_runs_are_cut(max_run_units, monkeypatch):
    monkeypatch.setattr(chain_module, "_MAX_RUN_UNITS", max_run_units)
    rng, chain, copies, told = random.Random(0), Chain(), Counter(), {b""}
    for _ in range(1500):
        path, (first, last) = rng.choice(PATHS), sorted(rng.choices(range(1, 7), k=2))
        units = [path[:depth] for depth in range(rng.choice([1, first]), last + 1)]
        if rng.random() < 0.3:
            copies += Counter(units)
            for unit in chain.add(units, units[0][:-1] or None):
                assert unit[:-1] in told
                told.add(unit)
        else:
            copies -= Counter(units)
            for unit in chain.remove(units[:: rng.choice([1, -1])]):
                assert told.isdisjoint([unit + b"a", unit + b"b"])
                told.remove(unit)
        whole = {unit for unit in copies if all(unit[:depth] in copies for depth in range(1, len(unit)))}
        listed = [b"", *chain.unbroken()]
        assert told == set(listed) == {b"", *whole}
        assert all(unit[:-1] in listed[:at] for at, unit in enumerate(listed) if unit)
        assert set(filter(chain.is_unbroken, copies)) == whole
    chain.remove(copies.elements())
    assert not any(vars(chain).values())
