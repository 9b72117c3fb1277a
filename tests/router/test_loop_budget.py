import json
import random
import threading
import time

import pytest

from tests.support.agent_turns import Conversation, forwarded
from tests.support.chat import write_chat_model
from warmroute_host.checkpoint import Checkpoint
from warmroute_router.apis.forwarded import MESSAGES
from warmroute_router.intake.prompts import Intake
from warmroute_router.loop_budget import LoopTries, is_small, spare_the_loop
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


@pytest.mark.parametrize("change", ["none", "a long message", "many messages", "a tool", "the system prompt", "tenant"])
async def test_a_turn_stays_on_the_loop_only_if_little_of_it_is_new(tmp_path, change):
    write_chat_model(tmp_path, max_position_embeddings=2**20)
    intake = Intake(Checkpoint.open(str(tmp_path)), ())
    rng = random.Random(0)
    conversation = Conversation(rng)
    forwarded(intake, MESSAGES, conversation.body(MESSAGES))
    conversation.add_step()
    fields = json.loads(conversation.body(MESSAGES))
    long_text = " ".join(rng.choices(["the", "tide", "a", "harbour"], k=5000))
    match change:
        case "a long message":
            fields["messages"].append({"role": "user", "content": "Hi", "unprinted": long_text})
        case "many messages":
            fields["messages"] += [{"role": "user", "content": str(number)} for number in range(20)]
        case "a tool":
            fields["tools"][0]["name"] = "other"
        case "the system prompt":
            fields["system"] = long_text
    body = json.dumps(fields, ensure_ascii=False).encode()
    tenant = "other" * (change == "tenant")

    prompt, thread = await LoopTries().run(lambda: (forwarded(intake, MESSAGES, body, tenant), threading.get_ident()))
    assert (thread == threading.get_ident()) == (change == "none")
    assert prompt == forwarded(Intake(Checkpoint.open(str(tmp_path)), ()), MESSAGES, body, tenant)


async def test_after_work_that_held_the_loop_up_the_next_gets_a_thread():
    def spin():
        until = time.thread_time() + 0.03
        while time.thread_time() < until:
            pass

    tries = LoopTries()
    assert await tries.run(threading.get_ident) == threading.get_ident()
    await tries.run(spin)
    assert await tries.run(threading.get_ident) != threading.get_ident()
