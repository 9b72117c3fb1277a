import pytest
import torch

from warmroute_workers.engine.cpu import support as cpu_support
from warmroute_workers.engine.gpu import support as gpu_support


@pytest.fixture(scope="session")
def device(request):
    name = request.config.getoption("--device")
    if name != "cpu" and not torch.cuda.is_available():
        pytest.exit(f"--device {name}: torch {torch.__version__} sees no GPU", returncode=1)
    return name


@pytest.fixture
def without_kernels(monkeypatch):
    monkeypatch.setattr(cpu_support, "_can_compile", lambda: False)
    monkeypatch.setattr(gpu_support, "_KERNEL_DEVICES", ())
