"""These tests run the kernels on a GPU with `make test-gpu`, and in Triton's interpreter with `make test-kernel`."""

import importlib.util
import os

import pytest
import torch

from tests.workers.engine.conftest import device  # noqa: F401
from warmroute_workers.engine.gpu import support

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]


@pytest.fixture(autouse=True)
def _kernels(request, monkeypatch):
    if request.getfixturevalue("device") == "cpu":
        if os.environ.get("TRITON_INTERPRET") != "1":
            pytest.skip("on a CPU the kernels need TRITON_INTERPRET=1")
        monkeypatch.setattr(support, "_KERNEL_DEVICES", ("cpu",))
        mend_interpreter(monkeypatch)


def mend_interpreter(monkeypatch):
    """Triton 3.6 takes a loop's bound from an array of one number in a way that numpy 2.4 and later refuse."""
    import triton
    from triton.runtime import interpreter

    if triton.__version__.startswith("3.6."):
        patch = interpreter._patch_lang_tensor

        def patch_and_mend(tensor, scope):
            patch(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda value: value.handle.data.item())

        monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_and_mend)


@pytest.fixture
def tolerances(request):
    """By dtype, for results of about 1. The interpreter's bfloat16 arithmetic is wrong."""
    on_gpu = {} if request.getfixturevalue("device") == "cpu" else {torch.bfloat16: 4e-2}
    return {torch.float32: 2e-5, torch.float16: 5e-3} | on_gpu
