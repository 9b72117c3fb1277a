import pytest
import torch

from warmroute_workers.engine.cpu import compiler


@pytest.fixture(scope="session")
def device(request):
    name = request.config.getoption("--device")
    if name != "cpu" and not torch.cuda.is_available():
        pytest.exit(f"--device {name}: torch {torch.__version__} sees no GPU", returncode=1)
    return name


@pytest.fixture
def without_cpu_kernels(monkeypatch):
    monkeypatch.setattr(compiler, "_can_compile", lambda: False)
