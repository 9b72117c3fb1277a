"""One prefill and two decode servers on real vLLM, which needs NIXL. See tiered.py."""

import json
import socket
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.real_vllm.scripted import write_tiny_model
from tests.real_vllm.servers import KEY, Server, find_process, run_servers
from tests.real_vllm.tiered import TRANSFER_ENV
from tests.real_vllm.turns import APIS, TEMPLATE, ask, body_of, post, read_status, text_of, words
from tests.support.commands import FREE_PORTS, Command
from tests.support.ports import free_port
from tests.support.waiting import block_until

pytestmark = pytest.mark.timeout(1500)

LONG_TOKENS = 3500


def nixl_server(role):
    transfer = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
    sizes = ("--block-size", 32, "--dtype", "float32", "--max-model-len", 8192, "--kv-cache-memory-bytes", 2**26)
    channel = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
    return Server((*sizes, "--enable-scale-out", "--kv-transfer-config", json.dumps(transfer)), TRANSFER_ENV | channel)


class Tap(ThreadingHTTPServer):
    """Stands in front of the prefill server, and sees each leg's reply before the router does."""

    def __init__(self, behind):
        super().__init__(("127.0.0.1", 0), _Passing)
        self.behind, self.url = behind, f"http://127.0.0.1:{self.server_port}"
        self.legs, self.on_leg = 0, lambda _: None
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Passing(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0))) or None
        try:
            reply = urllib.request.urlopen(urllib.request.Request(self.server.behind + self.path, body, self.headers))
        except urllib.error.HTTPError as error:
            reply = error
        except OSError:
            return
        text = reply.read()
        if b"do_remote_decode" in (body or b""):
            self.server.legs += 1
            fields = json.loads(text)
            self.server.on_leg(fields["kv_transfer_params"])
            text = json.dumps(fields).encode()
        self.send_response(reply.status)
        self.send_header("content-length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_POST = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    model = write_tiny_model(tmp_path_factory.mktemp("split"), TEMPLATE)
    with run_servers(model, [nixl_server(role) for role in ("kv_producer", "kv_consumer", "kv_consumer")]) as urls:
        yield model, urls


@pytest.fixture
def fleet(servers):
    """With a new router, which has yet to learn that so small a model computes faster than its KV moves."""
    model, (prefiller, *decoders) = servers
    with Tap(prefiller) as tap:
        flags = ("--prefill-server", tap.url, "--server", decoders[0], "--server", decoders[1])
        with Command("serve", model, *flags, *FREE_PORTS, env={"WARMROUTE_VLLM_API_KEY": KEY}) as serve:
            yield serve.wait_for(r"OpenAI +(\S+)/v1\n")[1], tap, decoders
        tap.shutdown()


def unsplit_text(url, api, text):
    """From a decode server itself, under a salt of its own."""
    return text_of(json.load(post(url + APIS[api], body_of(api, text, cache_salt="unsplit", model=model_of(url)))))


def model_of(url):
    request = urllib.request.Request(f"{url}/v1/models", headers={"authorization": f"Bearer {KEY}"})
    return json.load(urllib.request.urlopen(request))["data"][0]["id"]


def transfers_to(urls):
    lines = [line for url in urls for line in urllib.request.urlopen(f"{url}/metrics").read().decode().splitlines()]
    return sum(float(line.split()[-1]) for line in lines if line.startswith("vllm:nixl_bytes_transferred_count"))


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("api", APIS)
def test_a_cold_prompt_is_split_and_its_next_turn_is_not(fleet, api, stream):
    router, tap, decoders = fleet
    text, legs, transfers = words(LONG_TOKENS), tap.legs, transfers_to(decoders)
    cold = ask(router, api, text, stream=stream)
    assert (tap.legs - legs, cold.cached_tokens, cold.predicted_tokens) == (1, 0, 0)
    assert cold.written_tokens == (None if api == "completions" else cold.prompt_tokens // 32 * 32)
    block_until(lambda: transfers_to(decoders) > transfers)
    assert cold.text == unsplit_text(decoders[0], api, text) != ""

    warm = ask(router, api, text + words(50), stream=stream)
    assert (tap.legs - legs, warm.worker) == (1, cold.worker)
    assert warm.cached_tokens == warm.predicted_tokens == cold.prompt_tokens // 32 * 32

    longer = ask(router, api, text + words(LONG_TOKENS + 500), stream=stream)
    assert tap.legs - legs == 2
    assert longer.cached_tokens == longer.predicted_tokens == warm.cached_tokens


@pytest.mark.parametrize("api", APIS)
def test_a_stream_whose_decoder_cannot_reach_the_kv_is_served_unsplit(fleet, api):
    router, tap, decoders = fleet
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        elsewhere = {"remote_port": deaf.getsockname()[1], "remote_engine_id": f"gone-{api}"}
        tap.on_leg = lambda handoff: handoff.update(elsewhere)
        text, legs = words(LONG_TOKENS), tap.legs
        served = ask(router, api, text, stream=True)
    assert (tap.legs - legs, served.cached_tokens, served.text) == (1, 0, unsplit_text(decoders[0], api, text))


def test_a_prefill_server_that_is_killed_between_the_legs_fails_nothing(fleet):
    router, tap, decoders = fleet
    server = find_process(tap.behind)
    processes = [*server.children(recursive=True), server]
    tap.on_leg = lambda _: [process.kill() for process in processes]
    legs = tap.legs
    for api in reversed(APIS):
        text = words(LONG_TOKENS)
        served = ask(router, api, text)
        assert (served.cached_tokens, served.text) == (0, unsplit_text(decoders[0], api, text))
    assert tap.legs - legs == 1
    block_until(lambda: [worker["state"] for worker in read_status(router)["workers"]] == ["serving"] * 2)
