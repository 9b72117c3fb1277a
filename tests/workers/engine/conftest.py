import pytest
import torch


@pytest.fixture(scope="session")
def device(request):
    name = request.config.getoption("--device")
    if name != "cpu" and not torch.cuda.is_available():
        pytest.exit(f"--device {name}: torch {torch.__version__} sees no GPU", returncode=1)
    return name
