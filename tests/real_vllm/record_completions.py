"""Records what a real vLLM server does with the cases of completion_cases.py, for CI to replay.

VLLM=/path/to/bin/vllm python -m tests.real_vllm.record_completions
"""

import asyncio
import gzip
import json
import tempfile
from pathlib import Path

import aiohttp
from aiohttp import web

from tests.real_vllm.test_completion_fields import AUTHORIZED, cases_of, start_server
from tests.support.cluster import Cluster
from tests.support.completion_cases import RECORDINGS, as_vllm_takes_it, complete, gist
from tests.support.redis_process import RedisProcess
from tests.support.vllm import ScriptedServer, add_bridge


async def record(server):
    """For each case: the server's own answer, and the calls that a router made for it, with their replies."""
    calls = []

    async def pass_on(request, fields):
        async with aiohttp.request("POST", server.url + request.path, json=fields, headers=AUTHORIZED) as response:
            calls.append({"body": fields, "content_type": response.content_type, "reply": await response.text()})
            return web.Response(text=calls[-1]["reply"], status=response.status, content_type=response.content_type)

    cases = {}
    with RedisProcess() as redis:
        cluster = Cluster(redis, server.model)
        proxy = await ScriptedServer().start()
        proxy.on_request = pass_on
        await add_bridge(cluster, "real", proxy)
        url = (await cluster.add_router()).running.http_url
        for name, fields in (await cases_of(server)).items():
            expected = gist(await complete(server.url, as_vllm_takes_it(fields), AUTHORIZED), fields)
            await complete(url, fields)
            cases[name] = {"fields": fields, "expected": expected, "calls": calls.copy()}
            calls.clear()
        await cluster.close()
    async with aiohttp.request("GET", f"{server.url}/version") as response:
        version = (await response.json())["version"]
    RECORDINGS.mkdir(exist_ok=True)
    (RECORDINGS / f"completions-{version}.json.gz").write_bytes(gzip.compress(json.dumps(cases).encode(), mtime=0))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for running in start_server(Path(folder)):
            asyncio.run(record(running))
