"""`serve`, with its own Redis and a real Ray."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from tests.support.certificates import write_certificates
from tests.support.cluster import GREEDY, prompt
from tests.support.commands import FREE_PORTS, Command
from tests.support.models import write_description
from tests.support.smol import SMOL
from tests.support.waiting import block_until
from warmroute import Client


def actors(command):
    return [process for process in command.family() if "WorkerActor" in " ".join(process.cmdline())]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda ending: ending.name)
def test_no_process_outlives_serve(toy_model, ending):
    env = {"WARMROUTE_DRAIN_SECONDS": "0.5"}
    with (
        Command("serve", toy_model, "--simulated", *FREE_PORTS, env=env) as serve,
        Client(serve.grpc_address()) as client,
    ):
        stream = client.stream("hello", max_tokens=10**6, **GREEDY)
        next(stream)
        assert len(actors(serve)) == 2
        os.killpg(serve.process.pid, ending)  # As a terminal sends it.
        if ending is signal.SIGKILL:
            block_until(lambda: not serve.family())
        else:
            assert serve.wait() == 0
            assert serve.family() == []
            assert serve.stderr.splitlines()[-1].startswith("worker-"), "stopping has nothing to say"


@pytest.mark.parametrize("moment", ["Starting Ray", "Loading the model"])
def test_ctrl_c_during_start_up_leaves_no_process(moment):
    with Command("serve", SMOL, *FREE_PORTS) as serve:
        serve.wait_for(moment)
        block_until(lambda: len(serve.family()) > 4)
        for _ in range(2):
            os.killpg(serve.process.pid, signal.SIGINT)
        assert serve.wait() == 0
        assert serve.family() == []
        assert "Traceback" not in serve.stderr


def test_a_worker_that_cannot_start_gives_one_line_and_leaves_no_process(tmp_path):
    folder = write_description(tmp_path, hidden_size=64, num_hidden_layers=1)
    (tmp_path / "model.safetensors").touch()
    with Command("serve", folder, "--workers", 1, *FREE_PORTS) as serve:
        serve.wait_for("Loading the model")
        assert serve.wait() == 1
        assert serve.family() == []
        assert serve.stderr.splitlines()[-1].startswith("Error: cannot load the model")
        assert "Traceback" not in serve.stderr


def test_a_dead_worker_and_a_dead_redis_are_restarted(toy_model):
    with (
        Command("serve", toy_model, "--simulated", "--workers", 1, *FREE_PORTS) as serve,
        Client(serve.grpc_address()) as client,
    ):
        address = client.status().workers[0].address
        for process in [*actors(serve), *(p for p in serve.family() if p.name().endswith("-server"))]:
            process.kill()
        block_until(lambda: [worker for worker in client.status().workers if worker.address != address], seconds=60)
        assert client.generate("hello", max_tokens=1).usage.prompts[0].worker == "worker-0"


def test_flags_reach_the_workers_and_a_given_redis_is_left_clean(toy_model, redis_server, tmp_path):
    files = write_certificates(tmp_path)
    flags = (
        "--workers",
        3,
        "--no-prefix-caching",
        "--block-size",
        32,
        "--kv-cache-tokens",
        650,
        "--policy",
        "round-robin",
        *("--cluster-tls-cert", files.cert, "--cluster-tls-key", files.key, "--cluster-tls-ca", files.ca),
    )
    with Command("serve", toy_model, "--simulated", "--redis", redis_server.url, *flags, *FREE_PORTS) as serve:
        with Client(serve.grpc_address()) as client:
            assert [(w.block_size, w.kv_cache_tokens) for w in client.status().workers] == [(32, 640)] * 3
            usages = [client.generate(prompt(0, 100), max_tokens=1).usage for _ in range(4)]
        assert [(u.prompts[0].worker[-1], u.cached_tokens) for u in usages] == [("0", 0), ("1", 0), ("2", 0), ("0", 0)]
        assert "(simulated)" in serve.stdout
    assert redis_server.client.dbsize() == 0


def test_it_starts_under_uv_with_a_long_tmpdir_and_no_redis_on_the_path(toy_model, tmp_path):
    tmpdir = tmp_path / ("t" * max(1, 90 - len(str(tmp_path))))
    tmpdir.mkdir()
    programs = Path(sys.executable).parent
    env = {"TMPDIR": str(tmpdir), "PATH": str(programs), "VIRTUAL_ENV": sys.prefix}
    uv_run = (programs / "uv", "run", "--no-project", "--offline", "--no-cache", "warmroute")
    with Command("serve", toy_model, "--simulated", *FREE_PORTS, program=uv_run, env=env, cwd=tmp_path) as serve:
        with Client(serve.grpc_address()) as client:
            assert [client.generate(prompt(0, 40), max_tokens=1).usage.cached_tokens for _ in range(2)] == [0, 32]
        assert any("valkey" in process.name() for process in serve.family())


def test_the_demo_shows_exact_hits_on_two_workers_and_stops():
    with Command("demo", "--json") as demo:
        demo.wait_for("router listens")
        assert demo.wait() == 0
        assert demo.family() == []
        result = json.loads(demo.stdout)
    usages = [answer["usage"] for answer in result["answers"]]
    assert [usage["cached_tokens"] > 400 for usage in usages] == [False] * 2 + [True] * 6
    assert [usage["loaded_tokens"] > 400 for usage in usages[-2:]] == [True, True]
    assert all(usage["cached_tokens"] == usage["predicted_cached_tokens"] for usage in usages)
    joint = result["joint_usage"]
    assert joint["cached_tokens"] == sum(p["cached_tokens"] for p in joint["prompts"]) > 800
    assert {p["worker"] for p in joint["prompts"]} == {"worker-0", "worker-1"}
