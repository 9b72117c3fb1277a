"""These tests run the kernel on a GPU with `make test-gpu`, and in Triton's interpreter with `make test-kernel`."""

import os

import pytest

from tests.workers.engine.conftest import device  # noqa: F401
from warmroute_workers.engine import attention


@pytest.fixture(autouse=True)
def _kernel(request, monkeypatch):
    pytest.importorskip("triton")
    if request.getfixturevalue("device") == "cpu":
        if os.environ.get("TRITON_INTERPRET") != "1":
            pytest.skip("on a CPU the kernel needs TRITON_INTERPRET=1")
        monkeypatch.setattr(attention, "_KERNEL_DEVICES", ("cpu",))
