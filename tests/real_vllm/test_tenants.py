"""Shares, limits and reasons for misses, in front of a real vLLM server."""

import asyncio
import time

import pytest

from tests.real_vllm.servers import FREE_PORTS, KEY, Server, run_servers
from tests.support.commands import Command
from tests.support.smol import SMOL
from tests.support.tenants import APIS, CHAT, MESSAGES, RESPONSES, ask, chat_body
from tests.support.waiting import until

pytestmark = pytest.mark.timeout(1500)

SLOTS = 16
NOTES = " ".join(f"Ferry {number} leaves pier {number * 7 % 13} at {number + 5}:10." for number in range(12))


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "config.yaml"
    config.write_text("tenants: {limited: {requests_per_minute: 1, tokens_per_minute: 5000}}")
    keys = [f"--api-key={name}={name}" for name in ("ann", "flood", "limited")]
    with run_servers(SMOL, [Server(("--block-size", 32, "--max-num-seqs", SLOTS))]) as (server,):
        flags = ["--server", server, "--served-model-name", "toy", "--config", config, *keys, *FREE_PORTS]
        with Command("serve", SMOL, *flags, env={"WARMROUTE_VLLM_API_KEY": KEY}) as serve:
            yield serve.wait_for(r"OpenAI +(\S+)/v1\n")[1]


@pytest.mark.parametrize("path", APIS)
async def test_a_clock_in_the_system_prompt_is_named(url, path):
    found = []
    for clock in ("9:59", "9:59", "10:00"):
        body = chat_body(path, "Which pier?", system=f"It is {clock}. {NOTES}", max_tokens=16, cache_salt=path[4:8])
        answer = await ask(url, path, body)
        assert answer.status == 200, answer.text
        found += (await ask(url, f"/requests?id={answer.id}")).json["prompts"]
    assert [prompt["miss_reason"] for prompt in found] == ["new", None, "changed"]
    assert found[-1]["changed_message"] == {CHAT: "messages[0]", RESPONSES: "instructions", MESSAGES: "system"}[path]


async def test_a_limit_is_settled_by_the_servers_usage(url):
    served, refused = [await ask(url, CHAT, chat_body(CHAT, "Say yes.", max_tokens=40), "limited") for _ in range(2)]
    left = 5000 - served.json["usage"]["total_tokens"]
    assert (refused.status, refused.headers["x-ratelimit-remaining-tokens"]) == (429, str(left))


async def test_once_the_servers_slots_are_known_a_flood_leaves_one_free(url):
    def flood(max_tokens):
        bodies = [chat_body(CHAT, str(n), max_tokens=max_tokens, ignore_eos=True, stream=True) for n in range(40)]
        return [asyncio.create_task(ask(url, CHAT, body, "flood")) for body in bodies]

    async def is_at(in_flight, waiting_prompts):
        await asyncio.sleep(0.5)
        status = (await ask(url, "/status")).json
        print(status["workers"][0]["in_flight"], "in flight,", status["waiting_prompts"], "waiting")
        return (status["workers"][0]["in_flight"], status["waiting_prompts"]) == (in_flight, waiting_prompts)

    await asyncio.gather(*flood(100))  # The server's queue must outlast two polls of its metrics.
    calls = flood(900)
    await until(lambda: is_at(SLOTS - 1, 41 - SLOTS), seconds=60)
    started = time.monotonic()
    assert (await ask(url, CHAT, chat_body(CHAT, "Hello"))).status == 200
    print(f"beside the flood, a chat took {time.monotonic() - started:.1f} s")
    assert not any(call.done() for call in calls)
    for call in calls:
        call.cancel()
