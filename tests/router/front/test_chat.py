"""/v1/chat/completions on simulated workers whose output is scripted, and the same over gRPC."""

import json

import openai
import pytest

from tests.support.chat import CLOCK, WEATHER, reference_chain, say, write_chat_model
from tests.support.openai_calls import cached, chat
from warmroute import RequestError

BOTH_WAYS = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
HELLO = [{"role": "user", "content": "Hello"}]
ARGUMENTS = '{"zone": "north", "alert": true}'
HERMES_CALL = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]


@BOTH_WAYS
async def test_a_chat_without_a_limit_runs_to_its_end(cluster, connect, chat_tokenizer, streamed):
    await cluster.start(1)
    say(cluster, chat_tokenizer, text := " 안녕 👩‍👩‍👧 " * 20)
    reply = await chat(connect(), HELLO, streamed=streamed, n=2)
    assert [(c.message.role, c.message.content, c.finish_reason) for c in reply.choices] == [
        ("assistant", text, "stop")
    ] * 2
    for options in ({"max_completion_tokens": 1, "max_tokens": 9}, {"max_tokens": 1}):
        assert (await chat(connect(), HELLO, streamed=streamed, **options)).choices[0].finish_reason == "length"


@BOTH_WAYS
async def test_a_stop_string_over_several_tokens(cluster, connect, chat_tokenizer, streamed):
    await cluster.start(1)
    for text, expected in (("okEND!x", "ok"), ("okEN", "okEN")):
        say(cluster, chat_tokenizer, text)
        assert (await chat(connect(), HELLO, streamed=streamed, stop="END!")).choices[0].message.content == expected


@BOTH_WAYS
@pytest.mark.parametrize("markers", [None, "added", "special"])
async def test_thinking_and_hermes_calls_come_in_their_own_fields(cluster, connect, tmp_path, markers, streamed):
    cluster.model, tokenizer = write_chat_model(tmp_path, markers=markers)
    grpc_client = await cluster.start(1)
    say(
        cluster,
        tokenizer,
        f'<think>\nHm.\n</think>\n\nOne moment.\n{HERMES_CALL}\n<tool_call>{{"name": "clock"}}</tool_call>',
    )
    (choice,) = (await chat(connect(), HELLO, streamed=streamed, tools=[WEATHER, CLOCK])).choices
    message, expected_calls = choice.message, [("weather", ARGUMENTS), ("clock", "{}")]
    assert (message.reasoning_content, message.content, choice.finish_reason) == ("Hm.", "One moment.", "tool_calls")
    assert calls_of(message) == expected_calls
    assert len({call.id for call in message.tool_calls}) == 2

    (choice,) = (await grpc_client.generate({"messages": HELLO, "tools": [WEATHER, CLOCK]})).choices
    assert (choice.reasoning, choice.text, choice.finish_reason) == ("Hm.", "One moment.", "tool_calls")
    assert [(call.name, call.arguments) for call in choice.tool_calls] == expected_calls


@BOTH_WAYS
async def test_a_llama_call_and_tool_choice_none(cluster, connect, tmp_path, streamed):
    cluster.model, tokenizer = write_chat_model(tmp_path, "llama")
    await cluster.start(1)
    say(cluster, tokenizer, text := f'{{"name": "weather", "parameters": {ARGUMENTS}}}')
    for tool_choice, expected in (("auto", (None, [("weather", ARGUMENTS)])), ("none", (text, []))):
        reply = await chat(connect(), HELLO, streamed=streamed, tools=[WEATHER], tool_choice=tool_choice)
        assert (reply.choices[0].message.content, calls_of(reply.choices[0].message)) == expected


async def test_the_packages_stream_helper_sees_every_call_of_every_choice(cluster, connect, chat_tokenizer):
    await cluster.start(1)
    say(cluster, chat_tokenizer, HERMES_CALL)
    async with connect().chat.completions.stream(model="toy", messages=HELLO, tools=[WEATHER], n=3) as stream:
        events = [event async for event in stream]
    opening = [event.chunk.choices[0] for event in events if event.type == "chunk"][:3]
    assert [(c.index, c.delta.to_dict()) for c in opening] == [(index, {"role": "assistant"}) for index in range(3)]
    assert [e.arguments for e in events if e.type == "tool_calls.function.arguments.done"] == [ARGUMENTS] * 3


async def test_a_prompt_that_opens_the_thought(cluster, connect, chat_tokenizer):
    await cluster.start(1)
    say(cluster, chat_tokenizer, "Hm.</think>Yes")
    reply = await chat(connect(), HELLO, streamed=False, extra_body={"chat_template_kwargs": {"enable_thinking": True}})
    assert (reply.choices[0].message.reasoning, reply.choices[0].message.content) == ("Hm.", "Yes")


async def test_the_turn_after_a_tool_call_hits_the_prompt_and_the_call(cluster, connect, chat_tokenizer):
    grpc_client = await cluster.start(2)
    say(cluster, chat_tokenizer, HERMES_CALL)
    first = await chat(connect(), HELLO, streamed=False, tools=[WEATHER])
    answer = first.choices[0].message
    messages = [
        *HELLO,
        answer.model_dump(),
        {"role": "tool", "tool_call_id": answer.tool_calls[0].id, "content": "Rain"},
    ]
    explained = await grpc_client.explain({"messages": messages, "tools": [WEATHER]})
    second = await chat(connect(), messages, streamed=False, tools=[WEATHER])
    assert cached(second.usage) == (first.usage.total_tokens - 1) // 16 * 16
    assert max(match.predicted_cached_tokens for match in explained.prompts[0].workers) == cached(second.usage)


async def test_errors_name_the_field(cluster, connect, chat_tokenizer):
    await cluster.start(1)
    client = connect()

    def user(content):
        return {"messages": [{"role": "user", "content": content}]}

    def schema(**settings):
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", **settings}}}

    bad_tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "objet"}}}
    for fields, param, words in [
        ({"messages": []}, "messages", "at least one"),
        ({"messages": None}, "messages", "required"),
        ({"messages": [{"content": "a"}]}, "messages[0].role", "required"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "messages[0].role", "'wizard'"),
        ({"chat_template_kwargs": {"refusal": "not today"}}, "messages", "template failed: not today"),
        (user(None), "messages[0].content", "assistant"),
        (user(5), "messages[0].content", "Expected"),
        (user([{"type": "image_url", "image_url": {"url": "data:,"}}]), "messages[0].content[0]", "'image_url'"),
        (user("x" * 5000), "messages", "context of 4096"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type", "function"),
        ({"tools": [{"type": "function"}]}, "tools[0].function.name", "name"),
        ({"tools": [bad_tool], "tool_choice": "required"}, "tools[0].function.parameters", "objet"),
        ({"tools": [CLOCK], "tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice", "'f'"),
        ({"tools": [CLOCK], "tool_choice": "required"}, "tools", "simulated workers cannot"),
        ({"tool_choice": "sometimes"}, "tool_choice", "auto"),
        (schema(), "response_format.json_schema.schema", "give"),
        (schema(schema={"type": "array", "uniqueItems": True}), "response_format", "uniqueItems"),
        (schema(schema=reference_chain(2000)), "response_format", "nest more than"),
        ({"response_format": {"type": "json_object"}, "continue_final_message": True}, "continue_final_message", "mid"),
        ({"response_format": {"type": "yaml"}}, "response_format.type", "yaml"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs", "chat_template"),
        ({"reasoning_effort": "high"}, "reasoning_effort", "'high'"),
        ({"max_completion_tokens": -1}, "max_completion_tokens", "at least 1"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"top_logprobs": 30, "logprobs": True}, "top_logprobs", "20"),
        ({"logprobs": 3}, "logprobs", "bool"),
        ({"echo": True}, "echo", "chat"),
        ({"modalities": ["text", "audio"]}, "modalities", "not supported"),
        ({"functions": [CLOCK["function"]]}, "functions", "not supported"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words) as caught:
            await chat(client, HELLO, streamed=False, extra_body=fields)
        assert caught.value.param == param


async def test_grpc_errors_name_the_prompt_too(cluster, chat_tokenizer):
    client = await cluster.start(1)
    for given, message in (
        ({"messages": [{"role": "wizard", "content": "a"}]}, r"prompts\[1\].chat.messages\[0\].role: "),
        ({"messages": [{"role": "user", "content": 5}]}, r"prompts\[1\].chat.messages\[0\].content: "),
        (HELLO[0], r"prompts\[1\].chat: unknown key 'content'; a chat is a dict of .*messages"),
    ):
        with pytest.raises(RequestError, match=f"INVALID_ARGUMENT: {message}"):
            await client.generate(["ok", given])
    with pytest.raises(RequestError, match=r"sampling\.json_schema: must be a JSON object"):
        await client.generate("ok", json_schema="{")


async def test_tokenize_gives_the_ids_that_run_and_detokenize_their_text(cluster, connect, chat_tokenizer):
    grpc_client, client = await cluster.start(1), connect()

    async def call(path, **body):
        return await client.post(cluster.routers[0].running.http_url + path, body=body, cast_to=object)

    assert await call("/tokenize", prompt="hi") == {
        "count": 3,
        "max_model_len": 4096,
        "tokens": chat_tokenizer.encode("hi").ids,
    }
    assert (await call("/tokenize", prompt="hi", add_special_tokens=False))["count"] == 2
    tokens = (await call("/tokenize", messages=HELLO, tools=[WEATHER]))["tokens"]
    assert await grpc_client.tokenize([{"messages": HELLO, "tools": [WEATHER]}, ""]) == [tokens, []]
    text = (await call("/detokenize", tokens=tokens))["prompt"]
    assert text == await grpc_client.detokenize(tokens)
    assert text.startswith(f"<s>[tools]{json.dumps(WEATHER, ensure_ascii=False)}")

    await chat(client, HELLO, streamed=False, tools=[WEATHER], max_tokens=1)
    assert (await grpc_client.generate(tokens, max_tokens=1)).usage.cached_tokens == (len(tokens) - 1) // 16 * 16
    for path, body, param in (("/tokenize", {}, "prompt"), ("/detokenize", {"tokens": [5, -1]}, "tokens[1]")):
        with pytest.raises(openai.BadRequestError) as caught:
            await call(path, **body)
        assert caught.value.param == param
