"""Each test here gives one of our own parsers and a library the same bytes, and compares what they read."""

import itertools
import random
import time

import pytest

QUICK_CASES = 600


@pytest.fixture
def cases(request):
    """A generator of random numbers for each case. A failure prints the last one's seed."""
    seed, seconds = request.config.getoption("--fuzz-seed"), request.config.getoption("--fuzz-seconds")
    began_at, cpu_before, count = time.monotonic(), time.process_time(), 0

    def generate():
        nonlocal count
        for count in itertools.count(1):
            yield random.Random(f"{seed}/{count}")
            if count >= QUICK_CASES and time.monotonic() - began_at >= seconds:
                return

    yield generate()
    print(f"\n{request.node.name}: to case {seed}/{count} in {time.process_time() - cpu_before:.0f} CPU seconds")
