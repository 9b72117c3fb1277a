"""Streams that lose their server, on real vLLM. With RECORD=1, this also writes the recordings that CI replays."""

import json
import os
import signal
import urllib.request
from contextlib import ExitStack

import pytest

from tests.real_vllm.scripted import scripted_server, write_tiny_model
from tests.real_vllm.servers import KEY, Server, find_process, run_servers, serve_command
from tests.support.chat import published_template
from tests.support.cut_streams import CASES, SETUPS, Case, Tape, Trial
from tests.support.observing import token_sums
from tests.support.sdk_streams import PATHS, assemble, without_drawn_ids
from tests.support.smol import SMOL
from tests.support.waiting import block_until

pytestmark = pytest.mark.timeout(1500)

STORY = "The ferry leaves the old harbour every hour. " * 60 + "Write a long story about the ferry's captain."


def post(url, body):
    headers = {"authorization": f"Bearer {KEY}", "content-type": "application/json"}
    return urllib.request.urlopen(urllib.request.Request(url, body, headers))


@pytest.mark.parametrize("setup", SETUPS)
async def test_a_stream_goes_on_from_every_event(setup, tmp_path):
    template, answers = SETUPS[setup]
    model = write_tiny_model(tmp_path, published_template(template), answers)
    parsers = ("--enable-auto-tool-choice", "--tool-call-parser", setup, "--reasoning-parser", "qwen3")
    with run_servers(model, [scripted_server("--served-model-name", "m", "--enable-scale-out", *parsers)]) as (url,):
        tape = Tape(ask=lambda path, body: post(url + path, body).read().decode())
        for name in CASES:
            await Trial(tape, name).check_every_cut()
    if os.environ.get("RECORD"):
        tape.save(setup)


def test_a_real_models_streams_outlive_a_server_that_is_killed_and_one_that_is_stopped(tmp_path, monkeypatch):
    log = tmp_path / "usage.jsonl"
    monkeypatch.setenv("WARMROUTE_USAGE_LOG", str(log))
    server_flags = ("--block-size", 32, "--dtype", "float32", "--enable-scale-out")
    with run_servers(SMOL, [Server(server_flags) for _ in range(3)]) as urls, serve_command(SMOL, urls) as serve:
        router = serve.wait_for(r"OpenAI +(\S+)/v1\n")[1]

        def start(api, limit=60):
            fields = Case(api, STORY, limit).fields | {"model": SMOL}
            del fields["tools"]
            return post(router + PATHS[api], json.dumps(fields).encode())

        def records(count):
            block_until(lambda: log.read_text().count("\n") >= count)
            return [json.loads(line) for line in log.read_text().splitlines()][:count]

        written = 0
        for number in (signal.SIGKILL, signal.SIGTERM):
            start("chat", 1).read()
            wanted = {api: without_drawn_ids(assemble(api, start(api).read())) for api in PATHS}
            written += 1 + len(PATHS)
            before = {record["route"]: record for record in records(written)}
            (worker,) = {record["prompts"][0]["worker"] for record in before.values()}
            workers = json.load(urllib.request.urlopen(f"{router}/status"))["workers"]
            (url,) = [each["device"] for each in workers if each["name"] == worker]
            with ExitStack() as stack:
                streams = {api: stack.enter_context(start(api)) for api in PATHS}
                starts = {api: b"".join(stream.readline() for _ in range(30)) for api, stream in streams.items()}
                os.killpg(find_process(url).pid, number)
                replies = {api: assemble(api, starts[api] + stream.read()) for api, stream in streams.items()}
            assert without_drawn_ids(replies) == wanted
            written += len(PATHS)
            for record in records(written)[-len(PATHS) :]:
                assert (record["outcome"], record["prompts"]) == ("ok", before[record["route"]]["prompts"])
                assert token_sums([record]) == token_sums([before[record["route"]]])
                assert record["failovers"]
