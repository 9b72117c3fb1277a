"""`warmroute serve` in front of two real vLLM servers. `make test-vllm` runs this; CI does not."""

import json

import anthropic
import openai
import pytest

from tests.real_vllm.servers import BYTE_HASHES, Server, serve_in_front
from tests.support.commands import run
from tests.support.smol import SMOL

pytestmark = pytest.mark.timeout(1500)

FLAGS = (
    "--block-size",
    32,
    "--dtype",
    "float32",
    "--enable-auto-tool-choice",
    "--tool-call-parser",
    "hermes",
    "--enable-scale-out",
)


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    # To a plain address vLLM connects, and an ipc one it binds. The servers also differ in how they hash.
    servers = [
        Server(FLAGS, {"PYTHONHASHSEED": "1"}),
        Server(FLAGS, BYTE_HASHES, events=f"ipc://{tmp_path_factory.mktemp('ipc')}/events"),
    ]
    with serve_in_front(SMOL, servers) as serve:
        yield serve


@pytest.fixture
def client(router):
    return openai.OpenAI(base_url=f"{router.url}/v1", api_key="unused", max_retries=0)


def document(label):
    return f"{label}. " + "The ferry leaves the old harbour every hour. " * 14


def ask(api, client, router, text, *, tools=False):
    """Returns the one entry of `usage.prompts`, after checking it against vLLM's own count."""
    messages = [{"role": "user", "content": text}]
    if api == "completions":
        usage = client.completions.create(model=SMOL, prompt=text, max_tokens=2).usage
        cached_tokens = usage.prompt_tokens_details.cached_tokens
    elif api == "chat":
        options = {"stream": True, "stream_options": {"include_usage": True}}
        usage = [*client.chat.completions.create(model=SMOL, messages=messages, max_tokens=2, **options)][-1].usage
        cached_tokens = usage.prompt_tokens_details.cached_tokens
    elif api == "responses":
        usage = [*client.responses.create(model=SMOL, input=text, max_output_tokens=2, stream=True)][-1].response.usage
        cached_tokens = usage.input_tokens_details.cached_tokens
    else:
        options = {"tools": [{"name": "clock", "input_schema": {"type": "object"}}]} if tools else {}
        system = [{"type": "text", "text": f"x-anthropic-billing-header: cch={len(text)}"}]
        caller = anthropic.Anthropic(base_url=router.url, api_key="unused", max_retries=0)
        usage = caller.messages.create(model=SMOL, system=system, messages=messages, max_tokens=2, **options).usage
        cached_tokens = usage.cache_read_input_tokens
    (prompt,) = usage.prompts
    assert prompt["cached_tokens"] == cached_tokens
    return prompt


def workers(router):
    status = run("status", "--json", "--grpc-port", router.grpc_address().rpartition(":")[2])
    return json.loads(status.stdout)["workers"]


def test_the_servers_are_discovered_and_lack_nothing(router):
    found = [(w["block_size"], w["context_tokens"], w["vllm"]["notes"]) for w in workers(router)]
    assert found == [(32, 2048, [])] * 2


@pytest.mark.parametrize("api", ["completions", "chat", "responses", "messages"])
def test_warm_prompts_return_to_their_server(router, client, api):
    texts = [document(f"{api} {number}") for number in range(4)]
    cold = [ask(api, client, router, text) for text in texts]
    warm = [ask(api, client, router, f"{text} When does it leave?") for text in reversed(texts)][::-1]
    assert len({prompt["worker"] for prompt in cold}) == 2
    assert [prompt["worker"] for prompt in warm] == [prompt["worker"] for prompt in cold]
    assert all(prompt["predicted_cached_tokens"] == prompt["cached_tokens"] >= 128 for prompt in warm)


def test_requests_that_vllm_renders_in_its_own_way_return_too(router, client):
    # SmolLM2's template ignores tools. The router describes them to the model, and vLLM does not.
    texts = [document(f"tools {number}") for number in range(4)]
    cold = [ask("messages", client, router, text, tools=True) for text in texts]
    warm = [ask("messages", client, router, f"{text} When?", tools=True) for text in reversed(texts)][::-1]
    assert [prompt["worker"] for prompt in warm] == [prompt["worker"] for prompt in cold]
    assert all(prompt["predicted_cached_tokens"] == prompt["cached_tokens"] >= 128 for prompt in warm)
    assert not any(worker["vllm"]["placed_by_messages"] for worker in workers(router))


@pytest.mark.parametrize("stream", [False, True])
def test_two_prompts_report_the_sum(client, stream):
    prompts = [[10 + stream, *range(100, 299)], [20 + stream, *range(100, 399)]]
    options = {"model": SMOL, "max_tokens": 1, "extra_body": {"cache_salt": "a tenant/with a slash"}}
    client.completions.create(prompt=prompts, **options)
    if stream:
        *_, reply = client.completions.create(
            prompt=prompts, stream=True, stream_options={"include_usage": True}, **options
        )
    else:
        reply = client.completions.create(prompt=prompts, **options)
    assert reply.usage.prompt_tokens_details.cached_tokens == 192 + 288
    assert [prompt["predicted_cached_tokens"] for prompt in reply.usage.prompts] == [192, 288]


def test_completions_stop_score_and_keep_to_a_schema(client):
    options = {"model": SMOL, "prompt": "one, two, three,", "temperature": 0}
    assert client.completions.create(**options, stop=" six", n=1).choices[0].text == " four, five,"
    logprobs = client.completions.create(**options, max_tokens=1, echo=True, logprobs=2).choices[0].logprobs
    assert logprobs.tokens == ["one", ",", " two", ",", " three", ",", " four"]
    assert logprobs.token_logprobs[0] is None
    assert logprobs.token_logprobs[-1] == max(logprobs.top_logprobs[-1].values())
    schema = {
        "type": "object",
        "properties": {"a": {"type": "boolean"}},
        "required": ["a"],
        "additionalProperties": False,
    }
    wanted = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    text = client.completions.create(**options, extra_body=wanted).choices[0].text
    assert json.loads(text) in ({"a": True}, {"a": False})


def test_tokens_are_counted_and_a_refusal_is_vllms_own(router, client):
    caller = anthropic.Anthropic(base_url=router.url, api_key="unused", max_retries=0)
    messages = [{"role": "user", "content": document("long") * 20}]
    assert caller.beta.messages.count_tokens(model=SMOL, messages=[{"role": "user", "content": "Hi"}]).input_tokens > 10
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        client.chat.completions.create(model=SMOL, messages=messages, stream=True)
