"""Needs a Redis that was built with TLS."""

import subprocess

import pytest

from tests.support.certificates import write_certificates
from tests.support.cluster import Cluster, prompt
from tests.support.ports import free_port
from tests.support.redis_process import RedisProcess
from tests.support.waiting import until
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
