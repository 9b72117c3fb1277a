"""`serve` in front of real llama.cpp servers. With RECORD=1, this also writes the replies that CI replays."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.real_llama.servers import run_servers, write_model
from tests.real_vllm.turns import APIS, ask, body_of, post, read_status, words
from tests.support.commands import FREE_PORTS, Command

RECORDING = Path(__file__).parents[1] / "servers" / "openai" / "llama-cpp.json"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llama") / "tiny.gguf")


@pytest.fixture
def fleet(model):
    with run_servers(model, 3) as servers:
        flags = [part for url in servers for part in ("--server", url)]
        with Command("serve", *flags, *FREE_PORTS) as serve:
            serve.url = serve.wait_for(r"OpenAI +(\S+)/v1\n")[1]
            yield serve, servers


def test_follow_up_turns_return_to_their_server(fleet):
    serve, _ = fleet
    system = {"role": "system", "content": words(60)}

    def converse(_):
        messages, used = [system], []
        for _ in range(6):
            messages.append({"role": "user", "content": words(80)})
            body = {"model": "tiny", "messages": messages, "max_tokens": 24}
            reply = json.load(post(f"{serve.url}/v1/chat/completions", body))
            messages.append(reply["choices"][0]["message"])
            used += reply["usage"]["prompts"]
        return used

    with ThreadPoolExecutor(6) as pool:
        chats = list(pool.map(converse, range(24)))
    pairs = [(chat[turn - 1], chat[turn]) for chat in chats for turn in range(1, len(chat))]
    returned = sum(before["worker"] == now["worker"] for before, now in pairs)
    hit = sum(now["cached_tokens"] >= before["prompt_tokens"] - 8 for before, now in pairs)
    print(f"of {len(pairs)} follow-up turns, {returned} returned and {hit} hit")
    assert min(returned, hit) >= 0.95 * len(pairs)
    assert len({chat[0]["worker"] for chat in chats}) == 3
    status = read_status(serve.url)
    assert status["totals"]["placed_by_messages"] == status["totals"]["prompts"]
    assert serve.stderr.count("it ignores cache_salt") == 3


def test_every_api_is_passed_through_and_a_lost_server_fails_nothing(fleet):
    serve, servers = fleet
    for api in APIS:
        text = words(200)
        cold, warm = ask(serve.url, api, text), ask(serve.url, api, text, stream=True)
        assert cold.text == warm.text != ""
        assert cold.prompt_tokens == warm.prompt_tokens == warm.cached_tokens + 1
        assert (warm.worker, warm.predicted_tokens > 100) == (cold.worker, True)
    servers[f"http://{warm.worker}"].process.send_signal(signal.SIGKILL)
    assert ask(serve.url, api, text).text == cold.text

    if os.environ.get("RECORD"):
        url = next(url for url in servers if url != f"http://{warm.worker}")
        bodies = {path: body_of(api, "When does the ferry leave?", 2, stream=True) for api, path in APIS.items()}
        streams = {path: post(url + path, body).read().decode() for path, body in bodies.items()}
        RECORDING.write_text(json.dumps(streams, indent=1) + "\n")
