"""TLS between routers and workers, and towards servers that have a private authority."""

import asyncio
import ssl
from pathlib import Path

import aiohttp
import pytest
import trustme
from click.testing import CliRunner

from tests.support.certificates import write_certificates
from tests.support.cluster import QUICK, prompt
from tests.support.commands import FREE_PORTS, Command
from tests.support.proxies import run_proxy
from tests.support.waiting import until
from warmroute import AsyncClient, RequestError
from warmroute.cli import main
from warmroute.lab.stand_in.server import StandInConfig, run_stand_in
from warmroute_host.sockets import split_address
from warmroute_host.tls import CertificateFiles, link_context, read_authorities
from warmroute_proto.link.channel import LinkError
from warmroute_router.dispatch.link import open_link
from warmroute_workers.config import EngineConfig


@pytest.fixture
def files(tmp_path):
    return write_certificates(tmp_path)


async def warm_usage(client):
    await client.generate(prompt(0, 100), max_tokens=1)
    (usage,) = (await client.generate(prompt(0, 100), max_tokens=1)).usage.prompts
    return usage.cached_tokens, usage.predicted_cached_tokens


async def test_a_worker_with_a_certificate_serves_routers_and_probes_over_tls_alone(cluster, files):
    worker = await cluster.add_worker("w", secret="s3cret", certificate=CertificateFiles(files.cert, files.key))
    router = await cluster.add_router(cluster_secret="s3cret", cluster_authorities=read_authorities(files.ca))
    assert await warm_usage(router.client) == (96, 96)
    health = f"https://{worker.member.address}/health"
    async with aiohttp.ClientSession() as http:
        assert (await http.get(health, ssl=ssl.create_default_context(cafile=files.ca))).status == 200
    with pytest.raises(LinkError):
        async with open_link(worker.member.address, "s3cret"):
            pass


@pytest.mark.parametrize(
    ("has_certificate", "trusted", "problem"),
    [
        (True, None, "it uses TLS, so this router needs --cluster-tls-ca"),
        (False, "ours", "so the worker needs --cluster-tls-cert"),
        (True, "another", r"does not fit this router's --cluster-tls-ca \(certificate verify failed"),
    ],
)
async def test_a_mismatch_is_named(cluster, files, tmp_path, monkeypatch, has_certificate, trusted, problem):
    monkeypatch.setattr("warmroute_router.dispatch.fleet._FIRST_LINKS_SECONDS", 0)
    await cluster.add_worker("w", certificate=CertificateFiles(files.both) if has_certificate else None)
    authority = write_certificates(tmp_path / "another").ca if trusted == "another" else files.ca
    router = await cluster.add_router(cluster_authorities=read_authorities(authority) if trusted else b"")
    await until(lambda: router.running.router.model.fleet._problems)
    with pytest.raises(RequestError, match=problem):
        await router.client.generate("hello")


async def test_a_router_with_an_authority_never_falls_back_to_plain_text(cluster, files):
    worker = await cluster.add_worker("w")
    with pytest.raises(LinkError):
        async with open_link(worker.member.address, "", read_authorities(files.ca)):
            pass


async def test_the_secret_holds_only_with_the_workers_own_certificate(cluster, tmp_path):
    authority = trustme.CA()
    own, other = (write_certificates(tmp_path / name, authority) for name in ("own", "other"))
    authorities = read_authorities(own.ca)
    worker = await cluster.add_worker("w", secret="s3cret", certificate=CertificateFiles(own.both))
    port = split_address(worker.member.address)[1]

    async def link_through_proxy_with(files):
        shown = CertificateFiles(files.both).load().context
        async with run_proxy(port, accepts_with=shown, calls_with=link_context(authorities)) as proxy:
            object.__setattr__(worker.member, "address", proxy.address)
            async with open_link(proxy.address, "s3cret", authorities) as link:
                return link.member.name

    assert await link_through_proxy_with(own) == "w"
    with pytest.raises(LinkError, match="--cluster-secret"):
        await link_through_proxy_with(other)


async def test_serve_encrypts_its_links_and_calls_a_server_with_a_private_authority(
    redis_server, toy_model, files, tmp_path
):
    theirs = write_certificates(tmp_path / "theirs")
    engine = EngineConfig(toy_model, simulated=True, speeds=QUICK, cache_tokens=65536)
    shown = CertificateFiles(theirs.both).load().context
    env = {"WARMROUTE_CLUSTER_TLS_CERT": files.both, "WARMROUTE_CLUSTER_TLS_CA": files.ca}
    async with (
        run_stand_in(StandInConfig(engine)) as server,
        run_proxy(split_address(server.url)[1], accepts_with=shown) as proxy,
    ):
        flags = ("--server", f"https://{proxy.address}", "--server-tls-ca", theirs.ca, "--redis", redis_server.url)
        with Command("serve", toy_model, *flags, *FREE_PORTS, env=env) as serve:
            async with AsyncClient(await asyncio.to_thread(serve.grpc_address)) as client:
                assert await warm_usage(client) == (96, 96)
            (members,) = redis_server.client.keys("*:members")
            assert b'"uses_tls":true' in b"".join(redis_server.client.hvals(members))


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--cluster-tls-cert both.pem", "serve needs both"),
        ("--cluster-tls-ca ca.pem", "serve needs both"),
        ("--cluster-tls-key key.pem", "--cluster-tls-key needs --cluster-tls-cert"),
        ("--cluster-tls-cert cert.pem --cluster-tls-ca ca.pem", "and its unencrypted key in"),
        ("--cluster-tls-cert both.pem --cluster-tls-ca another/ca.pem", "--cluster-tls-ca does not vouch for"),
        ("--cluster-tls-ca absent.pem", "cannot read absent.pem"),
        ("--cluster-tls-ca key.pem", "TLS needs a PEM certificate in key.pem"),
        ("--cluster-tls-ca damaged.pem", "damaged.pem has a damaged certificate"),
        ("--server http://127.0.0.1:1 --server-tls-ca ca.pem", "needs a server whose URL starts with https://"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_once(files, tmp_path, monkeypatch, flags, problem):
    monkeypatch.chdir(tmp_path)
    write_certificates(tmp_path / "another")
    lines = Path(files.ca).read_text().splitlines()
    Path("damaged.pem").write_text("\n".join(lines[:2] + lines[3:]))
    result = CliRunner().invoke(main, ["serve", "/no/model", *flags.split()])
    assert result.exit_code
    assert problem in result.output


def test_authorities_are_read_however_they_were_saved_and_a_key_beside_them_is_left_out(files, tmp_path):
    text = "\ufeff# für uns\n" + Path(files.ca).read_text() + Path(files.both).read_text()
    (tmp_path / "saved.pem").write_text(text, encoding="utf-8", newline="\r\n")
    assert read_authorities(str(tmp_path / "saved.pem")) == read_authorities(files.ca) + read_authorities(files.cert)
