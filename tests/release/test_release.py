"""A program written against the last release keeps working. `released.txt` lists what that release offered."""

from pathlib import Path

import pytest

from tests.release.record import offered_lines

RELEASED = set(Path(__file__).with_name("released.txt").read_text().splitlines())


@pytest.fixture(scope="module")
def offered():
    return offered_lines()


@pytest.mark.parametrize("kind", ["python", "command", "proto", "chart", "http", "metric", "printed", "usage-log"])
def test_nothing_that_was_released_is_lost(offered, kind):
    promised = {line for line in RELEASED if line.startswith(f"{kind} ") and " needs " not in line}
    assert promised
    assert sorted(promised - offered) == []


def test_nothing_that_was_released_needs_more_than_it_did(offered):
    def subject(line):
        return tuple(line.split()[:2])

    released_subjects = set(map(subject, RELEASED))
    assert [line for line in offered - RELEASED if " needs " in line and subject(line) in released_subjects] == []
