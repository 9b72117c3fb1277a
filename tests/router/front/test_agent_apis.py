"""The Responses and Messages APIs on our own workers. The JSON files are the shapes of real agents' requests."""

import itertools
import json
from pathlib import Path

import aiohttp
import anthropic
import openai
import pytest

from tests.support.agent_calls import KINDS, Messages, Responses, Turn, clients_of
from tests.support.chat import CLOCK, WEATHER, say, write_chat_model
from tests.support.engines import fail_next_step
from tests.support.waiting import until

HELLO = [{"role": "user", "content": "Hello"}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"zone": "north"}}\n</tool_call>'


@pytest.fixture
async def served(cluster, tmp_path):
    """The clients, and a function that sets what the model says."""
    cluster.model, tokenizer = write_chat_model(tmp_path, max_position_embeddings=8192)
    await cluster.start(2)
    async with clients_of(cluster) as clients:
        yield clients, lambda text: say(cluster, tokenizer, text)


async def post(cluster, path, body):
    async with (
        aiohttp.ClientSession() as http,
        http.post(cluster.routers[0].running.http_url + path, json=body) as reply,
    ):
        return reply.status, await reply.text()


def recorded_request(name, billing_line):
    """With a word of its own for each text."""
    recording, numbers = json.loads((Path(__file__).parent / "agent_requests" / name).read_text()), itertools.count()

    def fill(value):
        if isinstance(value, dict):
            return {key: fill(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(fill, value))
        if str(value).startswith("<schema"):
            return WEATHER["function"]["parameters"]
        return {"<text>": f"word{next(numbers)}x", "<billing line>": billing_line}.get(value, value)

    return recording["request"].split()[1], fill(recording["body"]) | {"model": "toy"}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("kind", KINDS)
async def test_a_turn_with_calls_and_the_next_which_hits_it(kind, streamed, served):
    clients, script = served
    conversation = kind(clients[kind], [WEATHER, CLOCK], streamed)
    script(f"<think>Why?</think>Let me see.{CALL}{CALL}")
    assert await conversation.ask("Rain?") == Turn("Why?", "Let me see.", [("weather", {"zone": "north"})] * 2)
    first = conversation.usage.prompts[0]
    assert conversation.cached_tokens == 0
    script("서울 is dry.")
    assert await conversation.return_results("dry") == Turn("", "서울 is dry.", [])
    assert conversation.cached_tokens > first["prompt_tokens"] + 2 * len(CALL)
    assert conversation.usage.prompts[0]["worker"] == first["worker"]


@pytest.mark.parametrize("name", ["claude-code-2.1.358.json", "codex-0.177.3.json"])
async def test_a_real_agents_request_is_served_and_hits_despite_a_new_billing_line(name, served, cluster):
    served[1]("Done.")
    for number in range(2):
        path, body = recorded_request(name, f"x-anthropic-billing-header: cch={number};")
        status, events = await post(cluster, path, body)
        assert status == 200, events
    last = [json.loads(line[6:]) for line in events.splitlines() if '"prompts"' in line][-1]
    (prompt,) = last.get("response", last)["usage"]["prompts"]
    assert prompt["predicted_cached_tokens"] == prompt["cached_tokens"] >= prompt["prompt_tokens"] - 16


async def test_a_tool_in_a_namespace_is_called_by_both_its_names(served):
    clients, script = served
    tools = [
        {"type": "namespace", "name": "sky", "description": "", "tools": [{"type": "function", "name": "weather"}]}
    ]
    script(CALL.replace("weather", "sky__weather"))
    first = await clients[Responses].responses.create(model="toy", input="Rain?", tools=tools)
    (call,) = first.output
    assert (call.namespace, call.name) == ("sky", "weather")
    history = [{"role": "user", "content": "Rain?"}, call.to_dict()]
    history.append({"type": "function_call_output", "call_id": call.call_id, "output": "dry"})
    second = await clients[Responses].responses.create(model="toy", input=history, tools=tools)
    assert second.usage.input_tokens_details.cached_tokens > first.usage.total_tokens - 18


async def test_loading_a_deferred_tool_keeps_the_cache_and_an_image_in_a_result_ends_nothing(served):
    clients, script = served
    search, weather = ({"name": name, "input_schema": {"type": "object"}} for name in ("search", "weather"))
    request = {"model": "toy", "max_tokens": 999}
    script(CALL.replace("weather", "search"))
    first = await clients[Messages].messages.create(**request, messages=HELLO, tools=[search])
    found = [{"type": "tool_reference", "tool_name": "weather"}, {"type": "image", "source": {}}]
    result = {"type": "tool_result", "tool_use_id": first.content[0].id, "content": found}
    messages = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    script('{"name": "weather", "parameters": {}}')
    tools = [weather | {"defer_loading": True, "description": "rain " * 60}, search]
    second = await clients[Messages].messages.create(**request, messages=messages, tools=tools)
    assert second.content[0].name == "weather"
    assert second.usage.cache_read_input_tokens > first.usage.input_tokens
    assert second.usage.input_tokens > 300


async def test_a_response_has_all_that_the_package_requires_and_counts_its_reasoning(served):
    clients, script = served
    script(f"<think>Why\nnot?</think>Let me see.{CALL}")
    tools = [{"type": "function", "name": "weather", "parameters": {}, "strict": False}]
    raw = await clients[Responses].responses.with_raw_response.create(model="toy", input="Hi", tools=tools)
    usage = openai.types.responses.Response.model_validate_json(raw.text).usage
    assert usage.output_tokens_details.reasoning_tokens == len("<think>Why\nnot?")


async def test_limits_stops_and_a_begun_answer(served):
    clients, script = served
    script("one two END three")
    response = await clients[Responses].responses.create(model="toy", input="Hi", max_output_tokens=3)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert response.output_text == "one"
    as_in_chats = await clients[Responses].responses.create(model="toy", input="Hi", extra_body={"max_tokens": 2})
    assert as_in_chats.output_text == "on"

    messages, request = clients[Messages].messages, {"model": "toy", "messages": HELLO}
    assert (await messages.create(**request, max_tokens=3)).stop_reason == "max_tokens"
    stopped = await messages.create(**request, max_tokens=99, stop_sequences=["three", "END"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("one two ", "stop_sequence", "END")
    plain = (await messages.count_tokens(**request)).input_tokens
    assert plain == stopped.usage.input_tokens + stopped.usage.cache_read_input_tokens
    begun = await messages.count_tokens(model="toy", messages=[*HELLO, {"role": "assistant", "content": "Well"}])
    assert begun.input_tokens == plain + len("Well")


async def test_errors_name_the_field_in_each_apis_form(served):
    clients, _ = served
    image = [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]
    for fields, param, words in [
        ({"input": []}, "input", "at least one"),
        ({"input": image}, "input[0].content[0]", "'input_image'"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]", "'item_reference'"),
        ({"input": "x" * 9000}, "input", "context of 8192"),
        ({"previous_response_id": "resp_1"}, "previous_response_id", "whole input"),
        ({"tools": [{"type": "code_interpreter"}]}, "tools[0].type", "code_interpreter"),
        ({"max_output_tokens": 0}, "max_output_tokens", "at least 1"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "give"),
        ({"n": 2}, "n", "one answer"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words) as caught:
            await clients[Responses].responses.create(model="toy", input="Hi", extra_body=fields)
        assert caught.value.param == param
    for fields, words in [
        ({"messages": []}, "messages: give at least one"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, r"messages\[0\].content\[0\]: .*image"),
        ({"messages": [{"role": "user", "content": "x" * 9000}]}, "prompt is too long"),
        ({"tool_choice": {"type": "tool", "name": "f"}}, "tool_choice: there is no tool"),
        ({"stop_sequences": [""]}, r"stop_sequences\[0\]"),
    ]:
        with pytest.raises(anthropic.BadRequestError, match=words):
            await clients[Messages].messages.create(model="toy", messages=HELLO, max_tokens=9, extra_body=fields)
    with pytest.raises(anthropic.NotFoundError, match="toy"):
        await clients[Messages].messages.create(model="claude-x", messages=HELLO, max_tokens=9)


@pytest.mark.parametrize(("kind", "error"), [(Responses, openai.APIError), (Messages, anthropic.APIStatusError)])
async def test_a_fault_in_a_stream_reaches_the_client_as_an_error(kind, error, served, cluster):
    for worker in cluster.workers.values():
        fail_next_step(worker.core)
    with pytest.raises(error, match="no room for this step"):
        await kind(served[0][kind], [], streamed=True).ask("Hi")
    await until(lambda: cluster.routers[0].is_idle)


async def test_an_error_event_is_numbered_like_the_events_before_it(served, cluster):
    for worker in cluster.workers.values():
        fail_next_step(worker.core)
    url = cluster.routers[0].running.http_url + "/v1/responses"
    async with aiohttp.request("POST", url, json={"input": "Hi", "stream": True}) as response:
        events = [json.loads(line[6:]) async for line in response.content if line.startswith(b"data: ")]
    assert [(event["type"], event["sequence_number"]) for event in events] == [
        ("response.created", 0),
        ("response.in_progress", 1),
        ("error", 2),
    ]


async def test_every_reply_of_the_messages_api_has_a_request_id(served):
    messages = served[0][Messages].messages
    options = {"model": "toy", "messages": HELLO, "extra_headers": {"x-request-id": "mine"}}
    assert (await messages.create(**options, max_tokens=2))._request_id == "mine"
    assert (await messages.count_tokens(**options))._request_id == "mine"
    async with messages.stream(**options, max_tokens=2) as stream:
        assert stream.request_id == "mine"
    with pytest.raises(anthropic.BadRequestError) as refusal:
        await messages.create(**options, max_tokens=-1)
    assert refusal.value.request_id == "mine"
