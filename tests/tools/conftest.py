import shutil

import pytest


@pytest.fixture
def program():
    return lambda name: shutil.which(name) or pytest.skip(f"{name} is not on PATH")
