"""The stand-in as a program, seen the way another router would see it."""

import json
import sys
import time
import urllib.request

import msgspec
import pytest
import zmq

from tests.support.chat import write_chat_model
from tests.support.cluster import prompt
from tests.support.commands import Command

PROGRAM = (sys.executable, "-m", "warmroute.lab.stand_in")
STEP_SECONDS = 0.02
HELLO = [{"role": "user", "content": "hello"}]
THREE_TOKENS = {"max_tokens": 3, "ignore_eos": True, "temperature": 0}


def test_the_stand_in_counts_hits_and_replays_its_events(toy_model):
    arguments = (toy_model, "--block-size", 32, "--kv-cache-tokens", 128, "--step-seconds", 0)
    with Command(*arguments, program=PROGRAM) as server:
        url = server.wait_for(r"at (http\S+)\n")[1]

        def call(path, **fields):
            with urllib.request.urlopen(url + path, json.dumps(fields).encode() if fields else None) as reply:
                return json.load(reply)

        usages = [
            call("/v1/completions", prompt=prompt(label, 100), max_tokens=1, cache_salt="s")["usage"]
            for label in (0, 0, 1, 0)
        ]
        with pytest.raises(urllib.error.HTTPError, match="404"):
            call("/v1/completions", prompt="hi", model="another")
        with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
            socket.connect(call("/kv_event_sources")["0"]["replay_endpoint"])
            socket.send_multipart([b"", bytes(8)])
            replies = list(iter(socket.recv_multipart, [b"", b"", b"\xff" * 8, b""]))

    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 96, 0, 0]
    (first,), second, _ = [msgspec.msgpack.decode(frames[-1])[1] for frames in replies]
    assert (first["token_ids"], first["extra_keys"]) == (prompt(0, 96), [["s"], None, None])
    assert [event["block_hashes"][0] for event in second[:3]] == first["block_hashes"][::-1]
    assert [event["type"] for event in second] == ["BlockRemoved"] * 3 + ["BlockStored"]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    model, _ = write_chat_model(tmp_path_factory.mktemp("model"))
    with Command(model, "--remember-text", "--step-seconds", STEP_SECONDS, program=PROGRAM) as server:
        yield server.wait_for(r"at (http\S+)\n")[1]


def stream(url, **fields):
    with urllib.request.urlopen(url, json.dumps({**THREE_TOKENS, "stream": True, **fields}).encode()) as reply:
        return [json.loads(line.removeprefix(b"data: ")) for line in reply if line.startswith(b"data: {")]


def test_a_response_streams_vllms_events_and_repeats_the_tools(url):
    tools = [{"type": "function", "name": "clock"}]
    events = stream(f"{url}/v1/responses", input="hello", tools=tools)

    kinds = [event["type"].removeprefix("response.") for event in events]
    assert kinds[:4] == ["created", "in_progress", "output_item.added", "content_part.added"]
    assert set(kinds[4:-4]) == {"output_text.delta"}
    assert kinds[-4:] == ["output_text.done", "content_part.done", "output_item.done", "completed"]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert "".join(event["delta"] for event in events[4:-4]) == events[-4]["text"]
    assert [event["response"]["tools"] for event in events if "response" in event] == [tools] * 3


def test_a_chat_opens_with_its_role_and_gives_token_ids_only_if_asked(url):
    opening, *chunks = stream(f"{url}/v1/chat/completions", messages=HELLO, return_token_ids=True)
    plain_opening, *plain_chunks = stream(f"{url}/v1/chat/completions", messages=HELLO)

    assert opening["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert opening["prompt_token_ids"]
    assert sum(len(chunk["choices"][0]["token_ids"]) for chunk in chunks) == 3
    assert plain_opening["prompt_token_ids"] is None
    assert {chunk["choices"][0]["token_ids"] for chunk in plain_chunks} == {None}


def test_given_ids_run_in_place_of_the_rendered_prompt(url):
    def run(**fields):
        opening, *chunks = stream(f"{url}/v1/chat/completions", messages=HELLO, return_token_ids=True, **fields)
        return opening["prompt_token_ids"], [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]

    rendered, output = run()
    resumed = rendered + output[:1]
    assert run(kv_transfer_params={"prompt_token_ids": resumed}, max_tokens=2) == (resumed, output[1:])


def test_remembered_text_gives_the_same_ids_as_tokenizing_anew(url):
    def post(path, **fields):
        with urllib.request.urlopen(url + path, json.dumps(fields).encode()) as reply:
            return json.load(reply)["tokens"]

    text = "some words to remember " * 60
    for content in (text, text + "and more"):
        remembered = post("/tokenize", messages=[{"role": "user", "content": content}])
        anew = post("/tokenize", prompt=content, add_special_tokens=False)
        assert str(anew)[1:-1] in str(remembered)


def test_it_says_how_long_it_took_to_a_first_token(url):
    started = time.perf_counter()
    opening, *_ = stream(f"{url}/v1/messages", messages=HELLO)
    whole_seconds = time.perf_counter() - started

    with urllib.request.urlopen(f"{url}/stand_in/first_token_seconds") as reply:
        assert STEP_SECONDS <= json.load(reply)[opening["message"]["id"]] < whole_seconds
