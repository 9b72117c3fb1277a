import itertools
import random
from collections import Counter

import pytest

from tests.index.blocks import key, prefixes, random_event, reachable, removed, stored
from warmroute_index.layout import Layout
from warmroute_index.ledger import Batch, Ledger

PATHS = {key(path): path for depth in range(1, 5) for path in map("".join, itertools.product("ab", repeat=depth))}


def drain(ledger, *events):
    for event in events:
        ledger.record(event)
    return list(iter(lambda: ledger.next_batch(100), None))


def batch(is_store, *paths):
    return Batch(is_store, tuple(map(key, paths)))


def test_a_block_stored_twice_and_removed_once_is_still_held():
    ledger = Ledger(Layout.full_attention(16))
    assert drain(ledger, stored("a"), stored("a")) == [batch(True, "a")]
    assert drain(ledger, removed("a")) == []
    assert drain(ledger, removed("a")) == [batch(False, "a")]


def test_a_hole_withdraws_the_blocks_behind_it_until_it_is_filled():
    ledger = Ledger(Layout.full_attention(16))
    drain(ledger, *map(stored, prefixes("aaaa")))
    assert drain(ledger, removed("aa")) == [batch(False, "aaaa", "aaa", "aa")]
    assert drain(ledger, stored("aa")) == [batch(True, "aa", "aaa", "aaaa")]


def test_only_differences_are_sent_and_removals_go_first():
    ledger = Ledger(Layout.full_attention(16))
    drain(ledger, stored("a"), stored("aa"))
    events = stored("b"), stored("bb"), removed("bb"), removed("a"), stored("a"), removed("aa"), removed("unknown")
    assert drain(ledger, *events) == [batch(False, "aa"), batch(True, "b")]


@pytest.mark.parametrize("seed", range(20))
def test_the_index_always_holds_unbroken_chains_and_ends_equal_to_the_cache(seed):
    rng, ledger, copies, index = random.Random(seed), Ledger(Layout.full_attention(16)), Counter(), set()
    for _ in range(400):
        taken = ledger.next_batch(rng.randint(1, 3))
        for _ in range(rng.randint(0, 4)):  # The cache changes while a batch is under way.
            ledger.record(random_event(rng, copies))
        if taken and taken.is_store and rng.random() < 0.3:
            ledger.take_back(taken)
        elif taken:
            paths = {PATHS[block] for block in taken.items}
            assert paths.isdisjoint(index) if taken.is_store else paths <= index
            index ^= paths
        if rng.random() < 0.02:
            ledger.forget_sent()
            index = set()
        assert all(prefix in index for path in index for prefix in prefixes(path))
    for rest in drain(ledger):
        index ^= {PATHS[block] for block in rest.items}
    assert index == reachable(copies)


@pytest.mark.parametrize("seed", range(20))
def test_whole_runs_of_blocks_leave_unbroken_chains_that_equal_the_cache(seed):
    rng, ledger, copies, index = random.Random(seed), Ledger(Layout.full_attention(16)), Counter(), set()
    for _ in range(200):
        events = []
        for _ in range(rng.randint(1, 3)):
            path = rng.choice([*PATHS.values()])
            run = list(prefixes(path))[rng.choice([0, rng.randrange(len(path))]) :]
            if rng.random() < 0.3:
                events += map(stored, run)
                copies += Counter(run)
            else:
                events += map(removed, reversed(run))
                copies -= Counter(run)
        ledger.record(*events)
        while taken := ledger.next_batch(1):
            index ^= {PATHS[block] for block in taken.items}
            assert all(prefix in index for path in index for prefix in prefixes(path))
        assert index == reachable(copies)


def test_a_republished_chain_has_parents_first_although_they_came_last():
    ledger = Ledger(Layout.full_attention(16))
    drain(ledger, *map(stored, ["aaa", "bb", "aa", "a"]))
    ledger.forget_sent()
    assert drain(ledger) == [batch(True, "a", "aa", "aaa")]
