import sys
from types import SimpleNamespace

import psutil
import pytest

from warmroute.cli.huge_pages import use_huge_pages

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has them")


@pytest.fixture
def asked(monkeypatch):
    """The ranges of memory that the kernel is asked to move."""
    ranges = []
    library = SimpleNamespace(madvise=lambda start, size, _: ranges.append(range(start, start + size)))
    monkeypatch.setattr("ctypes.CDLL", lambda _: library)
    return ranges


def test_memory_in_use_is_moved(asked):
    data = b"x" * 2**29
    use_huge_pages()
    assert any(id(data) + len(data) // 2 in area for area in asked)


def test_a_sandbox_that_hides_the_memory_map_costs_only_speed(asked, monkeypatch):
    def refuse(*_, **__):
        raise psutil.AccessDenied

    monkeypatch.setattr(psutil.Process, "memory_maps", refuse)
    use_huge_pages()
    assert not asked
