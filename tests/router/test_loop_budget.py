import threading

import pytest

from warmroute_host.checkpoint import Checkpoint
from warmroute_router.intake.prompts import Intake
from warmroute_router.loop_budget import spare_the_loop
from warmroute_router.request import Request, SamplingOptions


@pytest.fixture
def runs_on_the_loop(toy_model):
    intake = Intake(Checkpoint.open(toy_model), ("toy",))

    async def prepare(*prompts, **options):
        request = Request(prompts, SamplingOptions(**options))
        _, thread = await spare_the_loop(lambda: (intake.prepare(request, []), threading.current_thread()))
        return thread is threading.current_thread()

    return prepare


async def test_a_long_text_needs_a_thread_only_while_it_is_new(runs_on_the_loop):
    text = " ".join(f"word {number} and" for number in range(1500))
    assert [await runs_on_the_loop(text + ending) for ending in ("", " one", " two")] == [False, True, True]


async def test_many_short_prompts_and_any_schema_need_a_thread(runs_on_the_loop):
    assert await runs_on_the_loop("hi")
    assert not await runs_on_the_loop(*["hi"] * 200)
    assert not await runs_on_the_loop("hi", json_schema={"type": "object"})
