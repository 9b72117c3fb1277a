"""`router`, `worker` and the commands that call them, as processes."""

import json
import signal
import socket

import pytest

from tests.support.commands import FREE_PORTS, Command, run
from tests.support.ports import free_port
from tests.support.redis_process import RedisProcess
from tests.support.waiting import block_until
from warmroute import Client
from warmroute.cli import main

TEXT = "0123456789" * 5


@pytest.fixture(scope="module")
def port(toy_model):
    with (
        RedisProcess() as redis,
        Command("router", toy_model, "--served-model-name", "toy", *FREE_PORTS, "--redis", redis.url) as router,
        Command(
            "worker",
            toy_model,
            "--name",
            "w\x1b[2J",
            env={"WARMROUTE_REDIS": redis.url, "WARMROUTE_CLUSTER": "toy", "WARMROUTE_SIMULATED": "1"},
        ) as worker,
        Client(router.grpc_address()) as client,
    ):
        worker.wait_for("simulated")
        block_until(lambda: client.status().workers)
        yield router.grpc_address().rpartition(":")[2]
        for command in (worker, router):
            command.process.terminate()
            assert command.wait() == 0
            assert "Traceback" not in command.stderr
        assert redis.client.dbsize() == 0


def test_generate_prints_text_on_stdout_and_usage_on_stderr(port):
    options = ("--grpc-port", port, "--max-tokens", 5, "--temperature", 0, "--model", "toy")
    cold = json.loads(run("generate", "-", "--json", *options, stdin=TEXT).stdout)
    assert cold["usage"]["cached_tokens"] == 0
    warm = run("generate", TEXT, *options)
    assert warm.stdout == cold["choices"][0]["text"] + "\n"
    assert "50 tokens on w\\x1b[2J, cached 48 (predicted 48)" in warm.stderr


def test_generate_takes_several_prompts_of_token_ids(port):
    result = run(
        "generate", "--token-ids", "1,2,3", "[4, 5]", "-n", 2, "--max-tokens", 1, env={"WARMROUTE_GRPC_PORT": port}
    )
    assert "--- prompt 1, sample 1" in result.stdout
    assert "total: 5 prompt tokens, cached 0, generated 4" in result.stderr


def test_status_and_explain_for_people_and_as_json(port):
    run("generate", "x" + TEXT, "--max-tokens", 1, "--grpc-port", port)
    status, explanation = (
        run(*command, "--grpc-port", port).stdout for command in (["status"], ["explain", "x" + TEXT])
    )
    assert "simulated" in status
    assert "holds every whole block" in explanation
    assert "\x1b" not in status + explanation
    assert json.loads(run("status", "--json", "--grpc-port", port).stdout)["workers"][0]["in_flight"] == 0
    (prompt,) = json.loads(run("explain", "x" + TEXT, "--json", "--grpc-port", port).stdout)["prompts"]
    assert prompt["workers"][0]["predicted_cached_tokens"] == 48


def assert_one_line(result, *words):
    assert result.returncode == 1
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    assert all(word in line for word in words), line


def test_a_refused_call_is_one_line(port):
    assert_one_line(run("generate", "a", "", "--grpc-port", port), "INVALID_ARGUMENT", "prompts[1].text")
    assert_one_line(run("explain", "--token-ids", "1,x", "--grpc-port", port), "'x' is not a token id")
    assert_one_line(run("status", "--grpc-port", free_port()), "no router answers at 127.0.0.1")


@pytest.mark.parametrize("command", ["serve", "router", "worker"])
def test_a_failed_start_is_one_plain_line(command, toy_model, redis_server):
    def start(model=toy_model, *flags):
        ports = () if command == "worker" else FREE_PORTS
        return run(command, model, "--redis", redis_server.url, *ports, *flags, env={"HF_HUB_OFFLINE": "1"})

    assert_one_line(start("~nobody-at-all/folder"), "~nobody-at-all/folder", "does not exist")
    assert_one_line(start("nobody/no-such-model"), "nobody/no-such-model")
    closed = f"redis://127.0.0.1:{free_port()}"
    assert_one_line(start(toy_model, "--redis", closed), closed)
    assert_one_line(start(toy_model, "--redis", "localhost"), "redis://HOST:PORT")
    assert_one_line(start(toy_model, "--redis", f"{closed}?foo=1"), "foo")
    assert_one_line(start(toy_model, "--host", "127.0..1"), "127.0..1")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flag in ["--port"] if command == "worker" else ["--grpc-port", "--http-port"]:
            port = taken.getsockname()[1]
            assert_one_line(start(toy_model, flag, port), flag, f"127.0.0.1:{port}", "already in use")


def test_a_draft_cache_without_a_head_is_refused(toy_model):
    assert_one_line(run("serve", toy_model, "--draft", "ngram", "--draft-cache", "drop", *FREE_PORTS), "EAGLE head")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(("--disk-cache-gib", 3), "needs a folder"), (("--host-cache-gib", 1, "--no-prefix-caching"), "nothing to keep")],
)
def test_a_tier_that_would_hold_nothing_is_refused(toy_model, flags, cause):
    assert_one_line(run("serve", toy_model, *flags, *FREE_PORTS), cause)


def test_a_second_router_cannot_share_the_first_ones_port(port, toy_model):
    assert_one_line(run("serve", toy_model, "--grpc-port", port, "--http-port", 0), "already in use")


def test_a_prompt_on_a_frozen_worker_moves_to_another(toy_model, redis_server):
    common = (toy_model, "--redis", redis_server.url)
    with (
        Command("router", *common, *FREE_PORTS) as router,
        Command("worker", *common, "--simulated", "--name", "a") as frozen,
        Command("worker", *common, "--simulated", "--name", "b"),
        Client(router.grpc_address()) as client,
    ):
        block_until(lambda: len(client.status().workers) == 2)
        frozen.process.send_signal(signal.SIGSTOP)
        try:
            assert client.generate(TEXT, max_tokens=1, timeout=30).usage.prompts[0].worker == "b"
        finally:
            frozen.process.send_signal(signal.SIGCONT)


def test_serve_has_few_flags_none_required_and_each_with_its_variable():
    _, *flags = main.commands["serve"].params
    since_the_first_release = {"--server", "--processes", "--allowed-origin", "--server-tls-ca"}
    since_the_first_release |= {"--cluster-tls-cert", "--cluster-tls-key", "--cluster-tls-ca"}
    since_the_first_release |= {"--config", "--prefill-server", "--no-pulls"}
    since_the_first_release |= {"--host-cache-gib", "--disk-cache", "--disk-cache-gib"}
    assert len({flag.opts[0] for flag in flags} - since_the_first_release) < 35
    for flag in flags:
        assert not flag.required
        assert flag.envvar == "WARMROUTE" + flag.opts[0][1:].upper().replace("-", "_")
