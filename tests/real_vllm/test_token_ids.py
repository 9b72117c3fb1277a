"""Real vLLM as the authority on tokens, where the router cannot know them itself."""

import json
import shutil
import urllib.request
from pathlib import Path

import pytest

from tests.real_vllm.scripted import END, scripted_server, write_tiny_model
from tests.real_vllm.servers import run_servers, serve_command
from tests.support.chat import published_template
from tests.support.renderings import CHAT, MESSAGES, PATHS, RESPONSES, SESSIONS, turns_of

pytestmark = pytest.mark.timeout(1500)

FLAGS = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
ANSWER = "It leaves at noon, 서울 time."
LIMITS = {"max_tokens": 2, "max_output_tokens": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), published_template("qwen3"), {"When?": ANSWER + END})


@pytest.fixture(scope="module")
def servers(model):
    """The first has the flag that opens the /render routes."""
    with run_servers(model, [scripted_server(*FLAGS, "--enable-scale-out"), scripted_server(*FLAGS)]) as urls:
        yield urls


def caller_of(serve):
    url = serve.wait_for(r"OpenAI +(\S+)/v1\n")[1]

    def call(path, fields=None):
        with urllib.request.urlopen(url + path, fields and json.dumps(fields).encode()) as reply:
            return json.load(reply)

    return call


def converse(call, path, salt):
    """Each turn's prediction must be its hit."""
    hits = []
    for fields in (fields | LIMITS | {"cache_salt": salt} for n in range(SESSIONS) for fields in turns_of(path, n)):
        (usage,) = call(path, fields)["usage"]["prompts"]
        assert usage["predicted_cached_tokens"] == usage["cached_tokens"]
        assert call("/tokenize", fields)["count"] == usage["prompt_tokens"]
        hits.append(usage["cached_tokens"])
    assert sum(hit > 0 for hit in hits) >= len(hits) - SESSIONS


def test_with_the_flag_every_turn_is_exact(model, servers):
    with serve_command(model, servers[:1]) as serve:
        call = caller_of(serve)
        for path in PATHS:
            converse(call, path, "flag")
        assert call("/status")["totals"]["placed_by_messages"] == 0


def test_without_it_chats_are_exact_and_events_bear_out_plain_requests(model, servers):
    with serve_command(model, servers[1:]) as serve:
        call = caller_of(serve)
        converse(call, CHAT, "no flag")
        status = call("/status")
        assert (status["totals"]["placed_by_messages"], status["workers"][0]["vllm"]["notes"]) == (0, [])

        for path, name in ((RESPONSES, "input"), (MESSAGES, "messages")):
            fields = {name: [{"role": "user", "content": f"{path} " * 40}], **LIMITS}
            *_, (usage,) = [call(path, fields)["usage"]["prompts"] for _ in range(3)]
            assert usage["predicted_cached_tokens"] == usage["cached_tokens"] > 100
        status = call("/status")
        assert status["totals"]["placed_by_messages"] == 2
        assert ["--enable-scale-out" in note for note in status["workers"][0]["vllm"]["notes"]] == [True] * 2


def test_a_router_without_the_tokenizer_file_is_exact_too(model, servers, tmp_path):
    shutil.copyfile(Path(model, "config.json"), tmp_path / "config.json")
    with serve_command(tmp_path, servers[:1]) as serve:
        call = caller_of(serve)
        for path in PATHS:
            converse(call, path, "no tokenizer")
        fields = {"prompt": "The ferry leaves every hour. " * 20 + "When?", "max_tokens": 40}
        assert call("/v1/completions", fields)["choices"][0]["text"] == ANSWER
        reply = call("/v1/completions", fields | {"stop": ["noon"]})
        (usage,) = reply["usage"]["prompts"]
        assert reply["choices"][0]["text"] == "It leaves at "
        assert usage["predicted_cached_tokens"] == usage["cached_tokens"] == (usage["prompt_tokens"] - 1) // 32 * 32
