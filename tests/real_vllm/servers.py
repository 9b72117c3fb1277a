"""Real vLLM servers on loopback, with `warmroute serve` in front of them."""

import json
import os
import shutil
import urllib.request
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import psutil

from tests.support.commands import FREE_PORTS, Command
from tests.support.ports import free_port
from tests.support.waiting import block_until

BYTE_HASHES = {"VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES": "0"}
KEY = "key-of-the-servers"

_QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "TORCHDYNAMO_DISABLE": "1"}
_SHARING_A_CPU = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
_FLAGS = (
    *("--host", "127.0.0.1", "--max-model-len", 2048, "--kv-cache-memory-bytes", 2**29),
    *("--enforce-eager", "--enable-prompt-tokens-details"),
)


@dataclass(frozen=True)
class Server:
    flags: tuple
    env: dict = field(default_factory=dict)
    events: str = field(default_factory=lambda: f"tcp://127.0.0.1:{free_port()}")
    model: str = ""
    """If it is not that of the other servers."""
    port: int = 0


@contextmanager
def run_servers(model, servers):
    """Yields their URLs, once all answer."""
    program = _find_program()
    with ExitStack() as stack:
        running = {}
        for server in servers:
            port, replay = server.port or free_port(), f"tcp://127.0.0.1:{free_port()}"
            events = json.dumps({"enable_kv_cache_events": True, "endpoint": server.events, "replay_endpoint": replay})
            env = {**_QUIET, **_SHARING_A_CPU, "PYTHONPATH": "", **server.env, "VLLM_API_KEY": KEY}
            arguments = ("serve", server.model or model, "--port", port, "--kv-events-config", events, *_FLAGS)
            command = Command(*arguments, *server.flags, program=(program,), env=env)
            running[f"http://127.0.0.1:{port}"] = stack.enter_context(command)
        block_until(lambda: all(_is_up(command, url) for url, command in running.items()), seconds=1200)
        yield list(running)


@contextmanager
def run_renderer(model, flags):
    """vLLM's front end alone, which needs no weights. Yields its URL."""
    port = free_port()
    arguments = ("launch", "render", model, "--host", "127.0.0.1", "--port", port, *flags)
    with Command(*arguments, program=(_find_program(),), env={**_QUIET, "PYTHONPATH": ""}) as command:
        url = f"http://127.0.0.1:{port}"
        block_until(lambda: _is_up(command, url), seconds=600)
        yield url


def serve_command(model, urls):
    flags = [part for url in urls for part in ("--vllm", url)]
    return Command("serve", model, *flags, *FREE_PORTS, env={"WARMROUTE_VLLM_API_KEY": KEY})


@contextmanager
def serve_in_front(model, servers):
    """Yields the command, with its `url`."""
    with run_servers(model, servers) as urls, serve_command(model, urls) as serve:
        serve.url = serve.wait_for(r"OpenAI +(\S+)/v1\n")[1]
        yield serve


def find_process(url):
    """The server of ours that listens there."""
    for process in psutil.Process().children():
        if any(each.laddr.port == urlsplit(url).port for each in process.net_connections()):
            return process
    raise AssertionError(f"no server of this test listens at {url}")


def _find_program():
    program = shutil.which(os.environ.get("VLLM") or "vllm")
    assert program, "name vLLM's program: make test-vllm VLLM=/path/to/bin/vllm"
    return program


def _is_up(command, url):
    assert command.process.poll() is None, command.stdout[-9000:] + command.stderr[-3000:]
    try:
        return urllib.request.urlopen(f"{url}/health", timeout=5).status == 200
    except OSError:
        return False
