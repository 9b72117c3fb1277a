"""Grammars from the router, enforced on a torch model whose random weights would write anything."""

import json

import pytest

from tests.support.chat import CLOCK, WEATHER, reference_chain, write_chat_model
from tests.support.models import TOY_EOS, write_checkpoint
from warmroute import RequestError
from warmroute_proto.errors import InvalidRequestError
from warmroute_router.chat.schemas import json_rule

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = WEATHER["function"]["parameters"]
STRICT_WEATHER = {**WEATHER, "function": {**WEATHER["function"], "strict": True}}


def follows_schema(text):
    value = json.loads(text)
    return list(value) == ["zone", "alert"] and value["zone"] in ("north", "south") and isinstance(value["alert"], bool)


@pytest.fixture(params=[("hermes", None), ("hermes", "added"), ("hermes", "special"), ("llama", None)], ids=str)
async def model(request, cluster, tmp_path):
    write_checkpoint(tmp_path)
    cluster.model, tokenizer = write_chat_model(tmp_path, *request.param)
    client = await cluster.start(1, simulated=False, device="cpu", cache_tokens=8192)

    async def answers(chat, **options):
        chat = {"messages": HELLO, "chat_template_kwargs": {"enable_thinking": False}, **chat}
        return (await client.generate(chat, **{"n": 6, "seed": 0, "max_tokens": 200, **options})).choices

    return answers, tokenizer, request.param


async def test_forced_calls_and_schemas(model):
    answers, tokenizer, (template, markers) = model
    named = {"type": "function", "function": {"name": "weather"}}
    for choice in await answers({"tools": [CLOCK, WEATHER], "tool_choice": named}):
        (call,) = choice.tool_calls
        assert (choice.text, choice.finish_reason, call.name) == ("", "tool_calls", "weather")
        assert follows_schema(call.arguments)

    required = await answers(
        {"tools": [CLOCK, WEATHER], "tool_choice": "required"}, n=16, temperature=5, logit_bias={TOY_EOS: 15}
    )
    calls = [call for choice in required for call in choice.tool_calls]
    assert all(choice.tool_calls for choice in required)
    assert {call.name for call in calls} == {"clock", "weather"}
    assert all(call.arguments == "{}" if call.name == "clock" else follows_schema(call.arguments) for call in calls)

    assert all(follows_schema(c.text) and c.finish_reason == "stop" for c in await answers({}, json_schema=SCHEMA))
    either = await answers({"tools": [CLOCK], "parallel_tool_calls": False, "tool_choice": "none"}, json_schema=SCHEMA)
    assert all(follows_schema(choice.text) for choice in either)

    # Left free, the model answers in text. Pushed into a call, it must make a valid one of a strict tool.
    opener = tokenizer.token_to_id("<tool_call>" if template == "hermes" else "{")
    assert not any(c.tool_calls for c in await answers({"tools": [STRICT_WEATHER]}, max_tokens=3, temperature=0, n=1))
    if opener is not None:
        for choice in await answers({"tools": [STRICT_WEATHER], "parallel_tool_calls": False}, logit_bias={opener: 50}):
            (call,) = choice.tool_calls
            assert follows_schema(call.arguments)

    if markers:
        thinking = {"chat_template_kwargs": {"enable_thinking": True}}
        thoughts = await answers(thinking, json_schema=SCHEMA, logit_bias={tokenizer.token_to_id("</think>"): 6})
        assert any(choice.reasoning for choice in thoughts)
        assert all(follows_schema(choice.text) for choice in thoughts)


async def test_schemas_at_and_past_the_limits_harm_no_one(cluster, tmp_path):
    cluster.model = write_checkpoint(tmp_path)
    client = await cluster.start(1, simulated=False, device="cpu", cache_tokens=1024)
    for schema, problem in (({"$ref": "#"}, "cannot enforce"), (reference_chain(250), "nest more than")):
        with pytest.raises(RequestError, match=f"INVALID_ARGUMENT: sampling.json_schema: .*{problem}"):
            await client.generate("hi", json_schema=schema)
    assert (await client.generate("hi", json_schema=reference_chain(249), max_tokens=2)).usage.completion_tokens


@pytest.mark.parametrize("number", [-(2**63), -1e308])
def test_a_very_low_number_in_a_schema_does_not_end_the_router(number):
    assert "-9223372036854774784" in json_rule({"type": "integer", "minimum": number, "maximum": 2**63 - 1}, "f")
    for limit in ({"enum": [1, number]}, {"const": {"minimum": number}}, {"maximum": number}):
        with pytest.raises(InvalidRequestError, match="has a number below"):
            json_rule({"properties": {"a": {"type": "integer", **limit}}}, "f")
