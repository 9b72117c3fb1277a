"""`serve --vllm` as a process, and the flags that go with it."""

import asyncio
import json

import pytest
from click.testing import CliRunner

from tests.support.cluster import GREEDY, QUICK, prompt
from tests.support.commands import FREE_PORTS, Command
from tests.support.vllm import StandIn
from tests.support.waiting import until
from warmroute import AsyncClient
from warmroute.cli import main
from warmroute.lab.stand_in.server import StandInConfig, run_stand_in
from warmroute_workers.config import EngineConfig

URL = "http://127.0.0.1:1"


@pytest.mark.parametrize("flag", ["--server", "--vllm"])
async def test_one_command_routes_across_servers_and_says_which_flags_one_lacks(toy_model, flag):
    engine = EngineConfig(toy_model, simulated=True, speeds=QUICK, cache_tokens=65536)
    async with (
        run_stand_in(StandInConfig(engine, api_key="key")) as whole,
        run_stand_in(StandInConfig(engine, events_port=None, prompt_tokens_details=False)) as bare,
    ):
        flags = (flag, whole.url, flag, f"{bare.url}/v1/", "--tokenizer", toy_model, *FREE_PORTS)
        with Command("serve", "/only/on/the/servers", *flags, env={"WARMROUTE_VLLM_API_KEY": "key"}) as serve:
            address = await asyncio.to_thread(serve.grpc_address)
            async with AsyncClient(address) as client:
                cold, warm = [await client.generate([prompt(0, 99), prompt(1, 99)], max_tokens=1) for _ in range(2)]
            status = await asyncio.to_thread(
                CliRunner().invoke, main, ["status", "--json", "--grpc-port", address.rpartition(":")[2]]
            )
            notes = [line for line in serve.stderr.splitlines() if "start vLLM with" in line]
    assert [each.worker for each in warm.usage.prompts] == [each.worker for each in cold.usage.prompts]
    assert {(each.cached_tokens, each.predicted_cached_tokens) for each in warm.usage.prompts} == {(96, 96), (None, 96)}
    assert {worker["vllm"]["cache_known_from"] for worker in json.loads(status.stdout)["workers"]} == {
        "events",
        "requests",
    }
    assert [note.partition(": ")[0] for note in notes] == [bare.url.removeprefix("http://")] * 2


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--vllm", "127.0.0.1:1"], "is not a URL"),
        (["--vllm", "http://user:word@127.0.0.1:1"], "cannot hold credentials"),
        (["--vllm", URL, "--vllm", f"{URL}/v1"], "given twice"),
        (["--vllm", URL, "--block-size", "32"], "--block-size does not go with --vllm"),
        (["--vllm", URL, "--vllm-events", "127.0.0.1:1"], "is not an endpoint"),
        (["--vllm", URL, *["--vllm-replay", "tcp://127.0.0.1:1"] * 2], "one --vllm-replay for each --vllm"),
        (["--server", "http://localhost,http://127.0.0.1"], "repeat the flag for each URL"),
        (["--revision", "main"], "--revision needs --vllm"),
        (["--server", URL, "--block-size", "32"], "--block-size does not go with --server"),
        (["--server", URL, "--vllm", "http://127.0.0.1:2"], "not with both"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, problem):
    result = CliRunner().invoke(main, ["serve", "/no/model", *flags])
    assert (result.exit_code, problem in result.output) == (2, True), result.output


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--vllm", URL, "--vllm", "http://127.0.0.1:2"], "a worker takes one --vllm"),
        (["--server", URL, "--server", "http://127.0.0.1:2", "--name", "a"], "--name labels one server"),
        (["--server", URL, "--vllm-api-key", "key"], "needs --cluster-secret"),
        (["--server", URL, "--host", "mirror.invalid"], f"routers on other machines cannot call {URL}"),
    ],
)
def test_what_a_worker_cannot_do_for_its_servers_is_refused(flags, problem):
    result = CliRunner().invoke(main, ["worker", "/no/model", "--redis", "redis://127.0.0.1:1", *flags])
    assert (result.exit_code, problem in result.output) == (2, True), result.output


async def test_a_worker_in_front_of_a_server_finishes_its_requests_after_sigterm(cluster, toy_model):
    engine = EngineConfig(toy_model, simulated=True, speeds=QUICK, cache_tokens=65536)
    server = await StandIn(StandInConfig(engine)).start()
    router = await cluster.add_router()
    flags = ("--vllm", server.url, "--redis", cluster.redis.url, "--cluster", "test")
    async with server.stack:
        with Command("worker", toy_model, *flags) as worker:
            await asyncio.to_thread(worker.wait_for, "Serving cluster")
            await until(lambda: router.workers)
            server.gate.close()
            try:
                request = asyncio.create_task(router.client.generate([prompt(0, 40)], max_tokens=3, **GREEDY))
                await until(lambda: server.gate.is_blocking)
                worker.process.terminate()
                await until(lambda: not router.workers)
            finally:
                server.gate.open()
            assert len((await request).choices[0].token_ids) == 3
            assert await asyncio.to_thread(worker.wait) == 0
