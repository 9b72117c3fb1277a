"""Needs a Redis that was built with TLS."""

import asyncio
import subprocess
from contextlib import AsyncExitStack

import pytest

from tests.support.certificates import write_certificates
from tests.support.cluster import Cluster, prompt
from tests.support.ports import free_port
from tests.support.redis_process import RedisProcess
from tests.support.waiting import until
from warmroute_index.errors import IndexUnreachableError
from warmroute_index.store import IndexStore
from warmroute_proto.errors import StartError


async def test_a_cluster_uses_a_redis_with_tls_and_a_password_and_never_shows_that(program, tmp_path, toy_model):
    files, port, redis = write_certificates(tmp_path), free_port(), RedisProcess()
    redis.resume = lambda: None
    command = [program("redis-server"), "--bind", "127.0.0.1", "--port", "0", "--save", "", "--requirepass", "p@ss"]
    command += ["--tls-port", str(port), "--tls-auth-clients", "no"]
    command += ["--tls-cert-file", files.cert, "--tls-key-file", files.key]
    with (tmp_path / "log").open("w") as log, subprocess.Popen(command, stdout=log) as server:  # noqa: ASYNC220
        cluster = Cluster(redis, toy_model)
        try:
            await until(lambda: "Ready to accept" in (tmp_path / "log").read_text())
            for url, cause in (
                (f"rediss://:hunter2@127.0.0.1:{port}?ssl_ca_certs={files.ca}", "invalid username-password"),
                (f"rediss://:hunter2@127.0.0.1:{port}", "CERTIFICATE_VERIFY_FAILED"),
                ("redis://user:hunter2", "must look like"),
            ):
                redis.url = url
                with pytest.raises(StartError, match=cause) as caught:
                    await cluster.add_worker("w")
                assert "hunter2" not in str(caught.value)

            redis.url = f"rediss://:p%40ss@127.0.0.1:{port}?ssl_ca_certs={files.ca}"
            client = await cluster.start(2)
            usages = [(await client.generate(prompt(0, 40), max_tokens=1)).usage.prompts[0] for _ in range(2)]
            assert [(usage.cached_tokens, usage.predicted_cached_tokens) for usage in usages] == [(0, 0), (32, 32)]
        finally:
            await cluster.close()
            server.kill()


async def test_sentinels_and_their_primary_are_called_over_tls(program, tmp_path):
    files, primary_port, sentinel_port = write_certificates(tmp_path), free_port(), free_port()
    settings = tmp_path / "sentinel.conf"
    settings.write_text(f"sentinel monitor index 127.0.0.1 {primary_port} 1\n")
    tls = ["--bind", "127.0.0.1", "--port", "0", "--tls-auth-clients", "no", "--tls-replication", "yes"]
    tls += ["--tls-cert-file", files.cert, "--tls-key-file", files.key, "--tls-ca-cert-file", files.ca]
    url = f"rediss+sentinel://127.0.0.1:{sentinel_port}/index"
    async with AsyncExitStack() as stack:
        for role, port in ((["--save", ""], primary_port), ([str(settings), "--sentinel"], sentinel_port)):
            command = [program("redis-server"), *role, *tls, "--tls-port", str(port)]
            server = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE)
            stack.push_async_callback(server.wait)
            stack.callback(server.kill)
            await server.stdout.readuntil(b"+monitor" if port == sentinel_port else b"Ready to accept")
        trusting, wary = IndexStore(f"{url}?ssl_ca_certs={files.ca}", "test"), IndexStore(url, "test")
        for store in (trusting, wary):
            stack.push_async_callback(store.close)
        await trusting.check()
        with pytest.raises(IndexUnreachableError, match="CERTIFICATE_VERIFY_FAILED"):
            await wary.check()
