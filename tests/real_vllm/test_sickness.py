"""Real servers that sleep, hang or are merely slow. With RECORD=1, this also writes the metrics that CI reads."""

import itertools
import json
import os
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.real_vllm.servers import KEY, Server, find_process, serve_in_front
from tests.servers.test_server_speeds import RECORDING
from tests.support.observing import parse_samples
from tests.support.smol import SMOL
from tests.support.waiting import block_until

pytestmark = pytest.mark.timeout(1500)

_numbers = itertools.count()


@pytest.fixture(scope="module")
def router():
    flags = ("--block-size", 32, "--dtype", "float32", "--enable-scale-out")
    with serve_in_front(SMOL, [Server(flags, {"VLLM_SERVER_DEV_MODE": "1"}) for _ in range(2)]) as serve:
        yield serve.url


def call(url, fields=None):
    headers = {"authorization": f"Bearer {KEY}", "content-type": "application/json"}
    body = None if fields is None else json.dumps(fields).encode()
    return urllib.request.urlopen(urllib.request.Request(url, body, headers), timeout=300).read().decode()


def workers(router):
    return {worker["name"]: worker for worker in json.loads(call(f"{router}/status"))["workers"]}


def chat(router, text=None, tokens=4):
    """Returns the worker that answered."""
    messages = [{"role": "user", "content": text or f"{next(_numbers)} ferries leave the harbour. When is the next?"}]
    reply = call(f"{router}/v1/chat/completions", {"model": SMOL, "messages": messages, "max_tokens": tokens})
    return json.loads(reply)["usage"]["prompts"][0]["worker"]


def until_it_serves(router, name):
    block_until(lambda: workers(router)[name]["state"] == "serving", seconds=30)
    block_until(lambda: chat(router) == name, seconds=30)


def test_a_first_prefill_of_many_seconds_is_no_hang(router):
    began_at = time.monotonic()
    chat(router, "The ferry leaves the old harbour every hour. " * 200)
    print(f"the prefill took {time.monotonic() - began_at:.1f} s")
    samples = parse_samples(call(f"{router}/metrics"))
    assert (samples["failovers_total"], samples["ejections_total", "hung"]) == (0, 0)


def test_work_leaves_a_sleeping_server_and_returns_when_it_wakes(router):
    name, worker = next(iter(workers(router).items()))
    url = worker["device"]
    call(f"{url}/v1/completions", {"model": SMOL, "prompt": [5] * 40, "max_tokens": 3, "ignore_eos": True})
    pages = {"before": call(f"{url}/metrics")}
    call(f"{url}/v1/completions", {"model": SMOL, "prompt": [5] * 640, "max_tokens": 9, "ignore_eos": True})
    call(f"{url}/sleep?level=0", {})
    pages["asleep"] = call(f"{url}/metrics")
    with ThreadPoolExecutor(4) as pool:
        assert name not in pool.map(lambda _: chat(router), range(4))
    assert workers(router)[name]["state"] == "asleep"
    call(f"{url}/wake_up", {})
    until_it_serves(router, name)
    if os.environ.get("RECORD"):
        kept = {when: [line for line in page.splitlines() if _is_kept(line)] for when, page in pages.items()}
        RECORDING.write_text(json.dumps(kept, indent=0).replace(SMOL, "m") + "\n")


def test_work_leaves_a_server_whose_engine_is_frozen_behind_a_good_health_check(router):
    name, worker = next(iter(workers(router).items()))
    engines = find_process(worker["device"]).children(recursive=True)
    for engine in engines:
        engine.suspend()
    try:
        began_at = time.monotonic()
        with ThreadPoolExecutor(4) as pool:
            assert name not in pool.map(lambda _: chat(router), range(4))
        print(f"its work was done elsewhere after {time.monotonic() - began_at:.1f} s")
        call(f"{worker['device']}/health")
        assert workers(router)[name]["state"] == "ailing"
    finally:
        for engine in engines:
            engine.resume()
    until_it_serves(router, name)


def _is_kept(line):
    return line.startswith("vllm:") and not any(word in line for word in ("_bucket{", "_created{", "_info{"))
