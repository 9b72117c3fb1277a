"""API keys, tenants, TLS and the cluster secret."""

import logging
import re
import ssl
from dataclasses import replace

import aiohttp
import click
import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from tests.support.certificates import write_certificates
from tests.support.cluster import prompt
from tests.support.waiting import until
from warmroute import AsyncClient, RequestError
from warmroute.cli import main
from warmroute_proto.errors import StartError
from warmroute_proto.link.channel import LinkError
from warmroute_proto.link.handshake import Handshake
from warmroute_proto.v1 import router_pb2 as pb
from warmroute_router.dispatch.link import open_link
from warmroute_router.front.http_app import HttpFront
from warmroute_router.tenants import ApiKey, Tenant
from warmroute_workers.config import EngineConfig, WorkerConfig
from warmroute_workers.worker import run_worker

KEYS = tuple(map(ApiKey.parse, ["ann=key-a", "ann=key-a2", "bob=key-b", "ann/cy=key-c", "ann/di=key-d"]))


@pytest.fixture
async def guarded(cluster):
    await cluster.add_worker("w")
    return (await cluster.add_router(api_keys=KEYS)).running


@pytest.mark.parametrize(
    ("text", "tenant", "secret"),
    [
        ("sk-1", Tenant("default", "default"), "sk-1"),
        ("YWJjYWJjYWJjYWJjYWJjYQ==", Tenant("default", "default"), "YWJjYWJjYWJjYWJjYWJjYQ=="),
        ("ann=YWJj==", Tenant("ann", "ann"), "YWJj=="),
        ("team/ann=a/b=c", Tenant("ann", "team/"), "a/b=c"),
    ],
)
def test_how_a_key_is_written(text, tenant, secret):
    assert ApiKey.parse(text) == ApiKey(tenant, secret)
    assert secret not in repr(ApiKey.parse(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bob=", "nothing follows"),
        ("search/frontend=", "nothing follows"),
        ("ann+test=secret", "a name has"),
        ("a/b/c=secret", "a name has"),
        ("=secret", "a name has"),
        ('ann="secret"', "without quotes"),
    ],
)
def test_a_slip_in_a_named_key_does_not_make_it_another_key(text, message):
    with pytest.raises(ValueError, match=message) as caught:
        ApiKey.parse(text)
    assert "secret" not in str(caught.value)


def test_keys_come_from_flags_and_files_and_a_bad_one_is_not_shown(tmp_path):
    def keys(*values):
        arguments = ["model", *(word for value in values for word in ("--api-key", value))]
        return [key.secret for key in main.commands["serve"].make_context("", arguments).params["api_keys"].keys]

    path = tmp_path / "keys"
    path.write_bytes(b"\xef\xbb\xbfann=1\r\n\r\n# gone=2\r\n  3  \r\n")
    assert keys(f"@{path}", "bob=4") == ["1", "3", "4"]
    for content, message in (("a=1\nb=two words", "line 2: a key must be printable"), ("# none", "has no key")):
        path.write_text(content)
        with pytest.raises(click.BadParameter, match=message) as caught:
            keys(f"@{path}")
        assert "two words" not in str(caught.value)
    with pytest.raises(click.BadParameter, match="not empty"):
        keys("")


async def test_one_name_cannot_stand_for_two_tenants(cluster):
    with pytest.raises(StartError, match="the keys of 'web' differ in their group"):
        await cluster.add_router(api_keys=(ApiKey.parse("shop/web=1"), ApiKey.parse("search/web=2")))


async def test_one_key_cannot_stand_for_two_names(cluster):
    with pytest.raises(StartError, match="'a' and 'b' have the same key"):
        await cluster.add_router(api_keys=(ApiKey.parse("a=1"), ApiKey.parse("b=1")))


@pytest.mark.parametrize("metadata", [(), (("authorization", "Bearer key-x"),), (("authorization", "key-a"),)])
async def test_every_grpc_call_but_health_needs_a_key(guarded, metadata):
    async with grpc.aio.insecure_channel(guarded.grpc_address) as channel:
        reflection = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
        calls = [reflection([reflection_pb2.ServerReflectionRequest(list_services="")], metadata=metadata)]
        for method in pb.DESCRIPTOR.services_by_name["Router"].methods:
            calls.append(channel.unary_stream(f"/warmroute.v1.Router/{method.name}")(b"", metadata=metadata))
        assert {await call.code() for call in calls} == {grpc.StatusCode.UNAUTHENTICATED}
        health = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), metadata=metadata)
        assert health.status == health.SERVING


async def test_every_http_route_but_probes_metrics_and_the_page_needs_a_key(guarded):
    async with aiohttp.ClientSession(guarded.http_url) as http:
        for path, (methods, _) in HttpFront(guarded.router, None, None)._routes.items():
            async with http.request(methods[0], path, headers={"x-api-key": "key-x"}) as reply:
                if path in ("/", "/health", "/ready", "/metrics") or path.startswith("/page/"):
                    assert reply.status == 200
                else:
                    assert (reply.status, reply.headers["www-authenticate"]) == (401, "Bearer"), path
                    assert "key-x" not in await reply.text()
        for headers in ({"Authorization": "bearer key-a"}, {"x-api-key": "key-a", "Authorization": "Bearer unused"}):
            async with http.get("/v1/models", headers=headers) as reply:
                assert reply.status == 200


async def test_each_name_has_its_own_cache_and_totals_unless_it_is_in_a_group(guarded, cluster, caplog):
    caplog.set_level(logging.DEBUG, "warmroute_router")
    text = "My private prompt, long enough to fill some blocks of the cache."
    seen = {}
    for key in ("key-a", "key-a2", "key-b", "key-c", "key-d"):
        async with AsyncClient(guarded.grpc_address, api_key=key) as client:
            (match,) = (await client.explain(text, cache_salt="pepper")).prompts[0].workers
            usage = (await client.generate(text, max_tokens=1, cache_salt="pepper")).usage
            seen[key] = (match.matched_tokens > 0, usage.cached_tokens > 0, (await client.status()).totals.prompts)
    cold, warm = (False, False), (True, True)
    assert list(seen.values()) == [(*cold, 1), (*warm, 2), (*cold, 1), (*cold, 1), (*warm, 1)]

    async with aiohttp.ClientSession(guarded.http_url, headers={"x-api-key": "key-b"}) as http:
        body = {"prompt": text, "max_tokens": 1, "cache_salt": "pepper"}
        usage = (await (await http.post("/v1/completions", json=body)).json())["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 48
        assert (await (await http.get("/status")).json())["totals"]["prompts"] == 2
        metrics = await (await http.get("/metrics")).text()
    assert "warmroute_prompts_total 6" in metrics
    stored = repr([cluster.redis.client.hgetall(key) for key in cluster.redis.client.scan_iter()])
    assert re.findall(r".{0,60}(?:private|pepper|key-a|bob).{0,60}", stored + metrics + caplog.text) == []


async def test_both_front_ends_serve_tls_only(cluster, tmp_path):
    files = write_certificates(tmp_path)
    await cluster.add_worker("w")
    router = await cluster.add_router(tls_cert=files.cert, tls_key=files.key)
    async with AsyncClient(router.running.grpc_address, tls=files.ca) as client:
        assert (await client.generate("hello", max_tokens=1)).usage.completion_tokens == 1
    with pytest.raises(RequestError, match="UNAVAILABLE"):
        await router.client.status()
    async with aiohttp.ClientSession() as http:
        url = f"{router.running.http_url}/ready"
        assert (await http.get(url, ssl=ssl.create_default_context(cafile=files.ca))).status == 200
        with pytest.raises(aiohttp.ClientError):
            await http.get(url.replace("https", "http"))

    async with AsyncClient(
        (await cluster.add_router(tls_cert=files.both)).running.grpc_address, tls=files.ca
    ) as client:
        assert len((await client.status()).workers) == 1

    for settings, message in (
        ({"tls_cert": files.ca, "tls_key": files.key}, "TLS needs a PEM certificate"),
        ({"tls_cert": str(tmp_path / "absent")}, "cannot read .*absent for TLS"),
        ({"tls_key": files.key}, "no certificate"),
    ):
        with pytest.raises(StartError, match=message):
            await cluster.add_router(**settings)


async def test_a_worker_with_a_secret_admits_only_routers_that_have_it(cluster):
    await cluster.add_worker("w", secret="s3cret")
    right = await cluster.add_router(cluster_secret="s3cret")
    assert (await right.client.generate(prompt(0, 20), max_tokens=1)).usage.prompts[0].worker == "w"
    for secret in ("", "other"):
        router = await cluster.add_router(cluster_secret=secret)
        await until(lambda router=router: router.running.router.model.fleet._problems)
        with pytest.raises(RequestError, match="admits only routers that have its --cluster-secret"):
            await router.client.generate("hello")


async def test_a_router_with_a_secret_uses_a_worker_without_one_on_loopback_only(cluster, monkeypatch):
    address = (await cluster.add_worker("w")).member.address
    async with open_link(address, "s3cret") as link:
        assert link.member.name == "w"
    monkeypatch.setattr("warmroute_host.links.is_loopback", lambda _: False)
    with pytest.raises(LinkError, match="does not have this router's --cluster-secret"):
        async with open_link(address, "s3cret"):
            pass


def test_a_proof_holds_for_one_role_worker_and_call():
    handshake = Handshake("s3cret", "a:1", "x", "y")
    proof = handshake.proof("router")
    assert handshake.is_proved("router", proof)
    assert not handshake.is_proved("worker", proof)
    for field in ("secret", "worker_address", "router_challenge", "worker_challenge"):
        assert not replace(handshake, **{field: "z"}).is_proved("router", proof)


async def test_beyond_loopback_a_worker_needs_a_secret_and_a_router_without_a_key_warns(cluster, monkeypatch, caplog):
    for module in ("warmroute_workers.serving.endpoint", "warmroute_router.server"):
        monkeypatch.setattr(f"{module}.is_loopback", lambda _: False)
    with pytest.raises(StartError, match="needs --cluster-secret"):
        async with run_worker(WorkerConfig(EngineConfig(cluster.model), cluster.redis.url, "test")):
            pass
    await cluster.add_router(api_keys=KEYS)
    assert "without --api-key" not in caplog.text
    await cluster.add_router()
    assert "without --api-key" in caplog.text
