"""Real processes at the limits of their machine: open files, a full disk, and output that nobody reads."""

import asyncio
import io
import json
import os
import re
import resource
import signal
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from urllib.parse import urlsplit

import aiohttp
import psutil
import pytest

from tests.support.commands import FREE_PORTS, WARMROUTE, Command
from tests.support.observing import read_records
from tests.support.ports import free_port
from tests.support.vllm import ScriptedServer, completion_stream
from tests.support.waiting import until
from warmroute_host.open_files import RESERVE_FOR_UPKEEP, raise_file_limit

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sets another process's limits")

USUAL_LIMIT = 1024
UNDER_USUAL_LIMIT = ("sh", "-c", f'ulimit -Sn {USUAL_LIMIT} && exec "$@"', "sh", WARMROUTE)
BODY = {"prompt": "hi", "max_tokens": 1}


@pytest.fixture
async def held_server():
    """It answers only while its gate is open."""
    raise_file_limit()
    server = await ScriptedServer().start()
    server.gate = asyncio.Event()

    async def answer(_request, _fields):
        await server.gate.wait()
        return completion_stream([7], 0)

    server.on_request = answer
    yield server
    await server.stop()


async def url_of(command):
    return (await asyncio.to_thread(command.wait_for, r"OpenAI +(\S+)/v1"))[1]


def session(url):
    return aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0))


async def complete(http, request_id="any"):
    async with http.post("/v1/completions", json=BODY, headers={"x-request-id": request_id}) as reply:
        text = await reply.text()
    assert reply.status == 200 or (reply.status == 429 and "open files" in text), text
    return reply.status


def cap_open_files(command, limit):
    process = psutil.Process(command.process.pid)
    soft, hard = process.rlimit(resource.RLIMIT_NOFILE)
    assert soft == min(hard, 2**20), "the limit is raised at the start"
    process.rlimit(resource.RLIMIT_NOFILE, (limit, limit))


async def flood(http, server, count):
    """The server holds every request until each has reached it or been refused."""
    calls = [asyncio.ensure_future(complete(http)) for _ in range(count)]
    await until(lambda: server.requests and any(call.done() for call in calls))
    server.gate.set()
    return Counter(await asyncio.gather(*calls))


async def test_more_requests_than_open_files_are_served_or_refused_and_all_recorded(held_server, toy_model, tmp_path):
    flags = ("--server", held_server.url, "--usage-log", tmp_path / "usage", "--max-waiting", 2000, *FREE_PORTS)
    with Command("serve", toy_model, *flags, program=UNDER_USUAL_LIMIT) as serve:
        async with session(url := await url_of(serve)) as http:
            cap_open_files(serve, USUAL_LIMIT)
            statuses = await flood(http, held_server, 1100)
            records = await read_records(tmp_path / "usage", 1100)
            assert Counter(record["outcome"] for record in records) == {
                "ok": statuses[200],
                "overloaded": statuses[429],
            }
            assert not any(record["failovers"] for record in records)

            async def serves_a_new_caller():
                async with session(url) as other:
                    return await complete(other) == 200

            await until(serves_a_new_caller)
        assert "WARNING" not in serve.stderr


async def test_callers_wait_for_open_files_and_take_none_of_the_reserve(held_server, toy_model):
    held_server.gate.set()
    with Command("serve", toy_model, "--server", held_server.url, *FREE_PORTS) as serve:
        url = await url_of(serve)
        cap_open_files(serve, 256)
        process = psutil.Process(serve.process.pid)
        silent = [(await asyncio.open_connection("127.0.0.1", urlsplit(url).port))[1] for _ in range(300)]

        ports = {writer.get_extra_info("sockname")[1] for writer in silent}

        def accepted():
            return ports & {each.raddr.port for each in process.net_connections("tcp") if each.raddr}

        async with session(url) as http:
            call = asyncio.ensure_future(complete(http))
            await until(lambda: process.num_fds() >= 256 - RESERVE_FOR_UPKEEP)
            for _ in range(12):
                before = accepted()
                for _ in range(5):  # The router's own polls may take some of these files.
                    silent.pop(0).close()
                await until(lambda before=before: accepted() - before)
            assert process.num_fds() <= 256 - RESERVE_FOR_UPKEEP + 6
            for writer in silent:
                writer.close()
            assert await call in (200, 429)


async def test_a_caller_is_answered_even_under_a_tiny_limit(held_server, toy_model):
    held_server.gate.set()
    with Command("serve", toy_model, "--server", held_server.url, *FREE_PORTS) as serve:
        async with session(await url_of(serve)) as http:
            cap_open_files(serve, 64)
            assert await asyncio.wait_for(complete(http), 20) in (200, 429)


async def test_a_bridge_without_open_files_refuses_and_does_not_blame_its_server(held_server, cluster):
    flags = ("--vllm", held_server.url, "--redis", cluster.redis.url, "--cluster", "test")
    router = await cluster.add_router(policy="round-robin")
    with Command("worker", cluster.model, *flags, program=UNDER_USUAL_LIMIT) as bridge:
        await until(lambda: router.workers)
        cap_open_files(bridge, 128)
        async with session(router.running.http_url) as http:
            statuses = await flood(http, held_server, 150)
        assert statuses.keys() == {200, 429}
        assert router.running.router.observer.metrics.failovers == 0
        assert "WARNING" not in bridge.stderr
        bridge.process.send_signal(signal.SIGINT)  # A drain would wait for the router in this very thread.
        await until(lambda: bridge.process.poll() is not None)


def ids_in(text):
    """Of usage records, in either log."""
    return re.findall(r'"id": "(\w+)"', text)


async def test_while_the_disk_is_full_each_record_goes_once_to_the_error_log(cluster, tmp_path):
    await cluster.add_worker("w")
    log = tmp_path / "usage"
    log.write_text(json.dumps("An earlier line, which leaves the error log room under the same limit. " * 200) + "\n")
    flags = ("--redis", cluster.redis.url, "--cluster", "test", "--usage-log", log, *FREE_PORTS)
    with Command("router", cluster.model, *flags) as router:
        async with session(await url_of(router)) as http:
            process = psutil.Process(router.process.pid)
            usual = process.rlimit(resource.RLIMIT_FSIZE)
            process.rlimit(resource.RLIMIT_FSIZE, (log.stat().st_size + 100, usual[1]))
            assert [await complete(http, name) for name in "ab"] == [200, 200]
            await until(lambda: len(ids_in(router.stderr)) == 2)
            process.rlimit(resource.RLIMIT_FSIZE, usual)
            await complete(http, "c")
        assert (await read_records(log, 2))[1]["id"] == "c"
        assert ids_in(router.stderr) == ["a", "b"]


def fill(pipe):
    os.set_blocking(pipe.fileno(), False)
    while pipe.write(b"\n" * 4096):
        pass
    os.set_blocking(pipe.fileno(), True)


def full_pipe():
    reading, writing = map(io.FileIO, os.pipe(), "rw")
    os.set_blocking(reading.fileno(), False)
    fill(writing)
    return reading, writing


async def test_serving_goes_on_and_a_signal_stops_it_while_nobody_reads_its_output(cluster):
    await cluster.add_worker("w")
    (output, their_output), (errors, their_errors), port = full_pipe(), full_pipe(), free_port()
    command = [WARMROUTE, "router", cluster.model, "--redis", cluster.redis.url, "--cluster", "test"]
    command += ["--usage-log", "-", "--log-format", "json", "--grpc-port", "0", "--http-port", str(port)]
    process = await asyncio.create_subprocess_exec(
        *command, stdin=subprocess.DEVNULL, stdout=their_output, stderr=their_errors
    )
    error_log = bytearray()

    def logged_ids():
        error_log.extend(errors.read(2**20) or b"")
        return ids_in(error_log.decode())

    async def is_ready():
        with suppress(aiohttp.ClientError):
            async with http.get("/ready") as reply:
                return reply.status == 200

    try:
        async with session(f"http://127.0.0.1:{port}") as http:
            await until(is_ready)
            names = [f"r{number}" for number in range(20)]
            assert [await complete(http, name) for name in names] == [200] * 20
            await until(lambda: len(logged_ids()) >= 20)
            assert logged_ids() == names
            output.read(2**20)
            await complete(http, "read")
            assert ids_in((await until(lambda: output.read(2**20))).decode()) == ["read"]

            fill(their_errors)
            await complete(http)
        process.send_signal(signal.SIGINT)
        assert await asyncio.wait_for(process.wait(), 20) == 0
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        for end in (output, their_output, errors, their_errors):
            end.close()
