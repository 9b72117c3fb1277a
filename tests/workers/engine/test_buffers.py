"""The memory behind copies of blocks."""

import random

from warmroute_workers.engine import buffers
from warmroute_workers.engine.buffers import Buffers


def test_memory_is_used_again_only_once_no_part_of_its_copy_is_held():
    pool = Buffers()
    pool.reserve(64, 1)
    first = pool.take(64)
    address = first.ctypes.data
    part = first.data[8:]
    del first
    other = pool.take(64)
    assert other.ctypes.data != address
    del part
    assert pool.take(64).ctypes.data == address


def test_copies_of_mixed_sizes_keep_their_bytes_and_spare_memory_stays_within_the_reserve(monkeypatch):
    monkeypatch.setattr(buffers, "_PASSING_BYTES", 0)
    rng = random.Random(0)
    pool = Buffers()
    pool.reserve(100, 10)
    copies = {}
    for _ in range(2000):
        number = rng.randrange(12)
        copies.pop(number, None)
        if rng.random() < 0.6:
            copies[number] = pool.take(rng.choice([100, 300]))
            copies[number][:] = number
            assert pool.held_bytes <= max(1000, sum(map(len, copies.values())))
        assert all((copy == number).all() for number, copy in copies.items())
