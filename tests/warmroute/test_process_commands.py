"""`serve` and `router` with `--processes`, from their start to their end."""

import asyncio
import json
import ssl

import psutil

from tests.support.certificates import write_certificates
from tests.support.cluster import QUICK, prompt
from tests.support.commands import FREE_PORTS, Command, run
from tests.support.ports import free_port
from tests.support.router_processes import caller_of, router_processes
from tests.support.vllm import StandIn
from tests.support.waiting import block_until, until
from warmroute import AsyncClient
from warmroute.lab.stand_in.server import StandInConfig
from warmroute_workers.config import EngineConfig


async def test_serve_keeps_its_secrets_and_every_process_drains_after_sigterm(toy_model, tmp_path):
    server = await StandIn(StandInConfig(EngineConfig(toy_model, simulated=True, speeds=QUICK))).start()
    pems = write_certificates(tmp_path)
    flags = ("--vllm", server.url, "--tls-cert", pems.both, "--usage-log", "-", *FREE_PORTS)
    env = {"WARMROUTE_PROCESSES": "2", "WARMROUTE_API_KEY": "a hidden-key", "WARMROUTE_CLUSTER_SECRET": "hidden-too"}
    async with server.stack:
        with Command("serve", toy_model, *flags, env=env) as serve:
            url = (await asyncio.to_thread(serve.wait_for, r"Status (https:\S+)/\n"))[1]
            assert not [process for process in serve.family() if "hidden" in " ".join(process.cmdline())]
            async with AsyncClient(serve.grpc_address(), api_key="hidden-key", tls=pems.ca) as client:
                assert len((await client.status()).workers) == 1
            children = list(router_processes(serve.process.pid).values())
            tls = ssl.create_default_context(cafile=pems.ca)
            watcher, *callers = [await caller_of(child, url, tls) for child in (children[0], *children)]
            assert [await caller.complete([1], key="wrong") for caller in callers] == [401, 401]

            async def both_wait():
                return (await watcher.get("/metrics"))["waiting_requests"] == 2

            def listens(child):
                return any(each.status == psutil.CONN_LISTEN for each in child.net_connections())

            server.gate.close()
            try:
                calls = asyncio.gather(*(caller.complete(prompt(0, 40)) for caller in callers))
                await until(both_wait)
                serve.process.terminate()
                await until(lambda: not any(map(listens, children)))
            finally:
                server.gate.open()
            assert await calls == [200, 200]
            watcher.connection.close()
            for caller in callers:
                caller.connection.close()
            assert await asyncio.to_thread(serve.wait) == 0
            assert not serve.family()
            outcomes = [json.loads(line)["outcome"] for line in serve.stdout.splitlines()]
            assert outcomes == ["unauthenticated"] * 2 + ["ok"] * 2
            assert serve.stderr.count("with 2 router processes") == 1
            assert "WARNING" not in serve.stderr
            assert "Traceback" not in serve.stderr


def test_no_process_outlives_a_killed_parent(toy_model, redis_server):
    with Command("router", toy_model, "--redis", redis_server.url, "--processes", 2, *FREE_PORTS) as router:
        router.grpc_address()
        assert len(router.family()) == 3
        router.process.kill()
        block_until(lambda: not router.family())
        assert "Traceback" not in router.stderr


def test_an_error_that_every_process_meets_is_said_once(toy_model):
    closed = f"redis://127.0.0.1:{free_port()}"
    result = run("router", toy_model, "--redis", closed, "--processes", 2, *FREE_PORTS)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, closed in line) == (1, True)
