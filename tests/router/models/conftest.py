from contextlib import AsyncExitStack

import pytest

from tests.support.chat import write_chat_model
from tests.support.fleets import Fleet


@pytest.fixture
async def fleet(redis_server, tmp_path):
    model, _ = write_chat_model(tmp_path / "model")
    async with AsyncExitStack() as stack:
        yield Fleet(redis_server, model, stack)
