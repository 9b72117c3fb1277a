import psutil
import pytest


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    """These tests run other people's programs, and take the fixed ports of docs/agents.md."""
    networks = [name for name, network in psutil.net_if_stats().items() if network.isup]
    assert networks == ["lo"], "run these tests through `make test-agents`, which leaves them only loopback"
