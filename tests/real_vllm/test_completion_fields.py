"""Each request goes to a real vLLM server twice, once through a router. The two replies must agree."""

import json

import aiohttp
import anthropic
import openai
import pytest

from tests.real_vllm.scripted import write_tiny_model
from tests.real_vllm.servers import KEY, Server, run_servers
from tests.support.cluster import Cluster
from tests.support.completion_cases import PLAIN, PROMPT, SCHEMA, as_vllm_takes_it, cases_after, complete, gist, roughly
from tests.support.openai_calls import chat
from tests.support.smol import SMOL
from tests.support.vllm import add_bridge
from warmroute import RequestError
from warmroute_host.checkpoint import Checkpoint
from warmroute_router.tenants import ApiKey

pytestmark = pytest.mark.timeout(1500)

AUTHORIZED = {"Authorization": f"Bearer {KEY}"}
FLAGS = ("--block-size", 32, "--dtype", "float32", "--served-model-name", "m")


class RealServer:
    """Fits where the tests' own servers do."""

    is_idle = True

    def __init__(self, model, url, events):
        self.model, self.url, self.events = model, url, events

    async def stop(self):
        """It serves the next test too."""


def start_server(folder):
    model = write_tiny_model(folder, Checkpoint.open(SMOL).chat_templates()["default"])
    server = Server(FLAGS, events=f"ipc://{folder}/events")
    with run_servers(model, [server]) as (url,):
        yield RealServer(model, url, server.events)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    yield from start_server(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
async def cluster(redis_server, server):
    cluster = Cluster(redis_server, server.model)
    await add_bridge(cluster, "real", server, events=server.events, api_key=KEY)
    yield cluster
    await cluster.close()


@pytest.fixture
async def url(cluster):
    return (await cluster.add_router()).running.http_url


async def cases_of(server):
    (plain,) = await complete(server.url, {**PLAIN, "logprobs": 0, "return_token_ids": True}, AUTHORIZED)
    return cases_after(plain["choices"][0])


async def post(url, path, key=KEY, **fields):
    async with aiohttp.request("POST", url + path, json=fields, headers={"Authorization": f"Bearer {key}"}) as response:
        return response.status, await response.json()


async def test_replies_are_the_servers_own(server, url):
    ours, theirs = {}, {}
    for name, fields in (await cases_of(server)).items():
        theirs[name] = gist(await complete(server.url, as_vllm_takes_it(fields), AUTHORIZED), fields)
        ours[name] = gist(await complete(url, fields), fields)
    assert ours == roughly(theirs)


@pytest.mark.parametrize(
    ("fields", "cold_and_warm"),
    [
        ({"min_p": 0.1, "min_tokens": 2, "return_token_ids": True}, [0, 192]),
        ({"truncate_prompt_tokens": 100}, [0, 96]),
        ({"prompt_logprobs": 0}, [0, 0]),
        ({"echo": True, "logprobs": 0, "score_from": 150}, [0, 0]),
        ({"stop": ["a", "e", "i", "o", "u"], "max_tokens": 1500, "ignore_eos": True}, [0, 192]),
    ],
    ids=str,
)
async def test_cached_tokens_are_predicted(url, fields, cold_and_warm):
    body = {**PLAIN, "prompt": list(range(100, 300)), "cache_salt": url + json.dumps(fields), **fields}
    for cached_tokens in cold_and_warm:
        (reply,) = await complete(url, body)
        (prompt,) = reply["usage"]["prompts"]
        assert (prompt["predicted_cached_tokens"], prompt["cached_tokens"]) == (cached_tokens, cached_tokens)


async def test_a_schema_in_a_completion_may_follow_one_in_a_chat(cluster, url):
    settings = {**PLAIN, "max_tokens": 4}
    settings["response_format"] = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    messages = [{"role": "user", "content": "Hi"}]
    assert (await post(url, "/v1/chat/completions", **settings, messages=messages))[0] == 200
    status, reply = await post(url, "/v1/completions", **settings)
    assert (status, reply["choices"][0]["text"].lstrip()[0]) == (200, "{")
    generation = await cluster.routers[0].client.generate(PROMPT, json_schema=SCHEMA, max_tokens=3)
    assert generation.choices[0].text.lstrip()[0] == "{"


async def test_our_grammar_for_tools_never_ends_a_server(cluster, server, url):
    """Up to 0.32 at least, a server keeps to its first request's grammar engine."""
    await complete(url, {**PLAIN, "structured_outputs": {"choice": ["a", "b"]}})
    tool = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
    chat = {"messages": [{"role": "user", "content": "Hi"}], "tools": [tool], "tool_choice": "required"}
    is_old = cluster.workers["real"].member.version < (0, 26)
    with pytest.raises(RequestError, match="older than vLLM 0.26" if is_old else "backend guidance"):
        await cluster.routers[0].client.generate(chat, max_tokens=4)
    await complete(server.url, PLAIN, AUTHORIZED)


async def test_no_message_hits_another_tenants(cluster):
    url = (await cluster.add_router(api_keys=(ApiKey.parse("ann=a"), ApiKey.parse("bob=b")))).running.http_url
    body = {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": url + PROMPT * 8}]}
    version = cluster.workers["real"].member.version
    for key in "ab":
        status, reply = await post(url, "/v1/messages", key, **body)
        if version < (0, 27):
            assert (status, reply["error"]["message"][:9]) == (400, f"vLLM 0.{version[1]}")
        else:
            assert (status, reply["usage"]["prompts"][0]["cached_tokens"]) == (200, 0)


@pytest.mark.parametrize("fields", [{"prompt_logprobs": 0}, {"echo": True}], ids=str)
async def test_a_chat_that_scores_its_prompt_is_predicted_to_miss(url, fields):
    body = {"max_tokens": 1, "messages": [{"role": "user", "content": f"{url} {fields} {PROMPT * 8}"}], **fields}
    for _ in range(3):
        (prompt,) = (await post(url, "/v1/chat/completions", **body))[1]["usage"]["prompts"]
        assert (prompt["predicted_cached_tokens"], prompt["cached_tokens"]) == (0, 0)


async def test_streams_of_the_forwarded_apis_say_what_the_server_does(server, url):
    messages = [{"role": "user", "content": PROMPT}]

    async def answers(base_url):
        async with (
            openai.AsyncOpenAI(base_url=f"{base_url}/v1", api_key=KEY, max_retries=0) as client,
            anthropic.AsyncAnthropic(base_url=base_url, auth_token=KEY, max_retries=0) as caller,
        ):
            chatted = await chat(client, messages, streamed=True, model="m", max_tokens=6, temperature=0)
            events = await client.responses.create(
                model="m", input=PROMPT, max_output_tokens=6, temperature=0, stream=True
            )
            response = [event async for event in events][-1].response
            greedy = {"temperature": 0}
            async with caller.messages.stream(model="m", messages=messages, max_tokens=6, extra_body=greedy) as stream:
                message = await stream.get_final_message()
        return [
            (chatted.choices[0].message.content, chatted.usage.completion_tokens),
            (response.output_text, response.usage.output_tokens),
            (message.content[0].text, message.usage.output_tokens),
        ]

    assert await answers(url) == await answers(server.url)
