import pytest

from warmroute_workers.bridge import bridge, supervisor
from warmroute_workers.bridge.mirror import feed


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(feed, "_IDLE_SECONDS", 0.01)
    monkeypatch.setattr(bridge, "_POLL_SECONDS", 0.05)
    monkeypatch.setattr(supervisor, "_RETRY_SECONDS", 0.02)
