import threading

import pytest

from warmroute_router.loop_budget import is_small, spare_the_loop
from warmroute_router.request import Chat, Message, Request, SamplingOptions

HELLO = [Message("user", "hi")]


async def runs_on_the_loop(*prompts, **options):
    request = Request(prompts, SamplingOptions(**options))
    return await spare_the_loop(threading.current_thread, is_small=is_small(request)) is threading.current_thread()


@pytest.mark.parametrize("prompt", ["hi", "word " * 700, list(range(8192)), Chat(HELLO * 20)], ids=type)
async def test_a_small_request_is_prepared_on_the_loop(prompt):
    assert await runs_on_the_loop(prompt)


@pytest.mark.parametrize(
    "prompt",
    [
        "word " * 1000,
        list(range(50_000)),
        Chat(HELLO * 100),
        Chat([Message("user", "word " * 1000)]),
        Chat(HELLO, tools=[{"type": "function"}]),
        Chat(HELLO, template_kwargs={"notes": []}),
    ],
    ids=type,
)
async def test_a_large_prompt_needs_a_thread(prompt):
    assert not await runs_on_the_loop(prompt)


async def test_many_short_prompts_and_any_schema_need_a_thread():
    assert not await runs_on_the_loop(*["hi"] * 200)
    assert not await runs_on_the_loop("hi", json_schema={"type": "object"})
