"""The commands, environments and probes of the chart and of compose, run without a container engine."""

import asyncio
import base64
import json
import re

import pytest
import yaml

from tests.support.cluster import QUICK, prompt
from tests.support.containers import HOST, Network
from tests.support.deploy_files import cluster_of, compose_services, pod_of, render_chart
from tests.support.models import write_checkpoint
from tests.support.ports import free_port
from tests.support.router_processes import router_processes
from tests.support.vllm import StandIn
from tests.support.waiting import block_until
from warmroute import Client
from warmroute.lab.stand_in.server import StandInConfig
from warmroute_workers.config import EngineConfig


def expect_a_hit(network, workers, **settings):
    with Client(f"{HOST}:{network.ports[50051]}", **settings) as client:
        block_until(lambda: sorted(worker.name for worker in client.status().workers) == workers)
        assert client.generate(prompt(1, 40), max_tokens=1).usage.cached_tokens == 0
        block_until(lambda: any(match.matched_tokens for match in client.explain(prompt(1, 40)).prompts[0].workers))
        (usage,) = client.generate(prompt(1, 40), max_tokens=1).usage.prompts
        assert (usage.cached_tokens, usage.predicted_cached_tokens) == (32, 32)


def start(network, objects, component, folder=None):
    """`folder` stands in for the mounts of the config file and the keys."""
    (container,) = pod_of(objects["Deployment", component])["containers"]
    container = json.loads(re.sub(r"(?<=[=@])/(config|keys)/", f"{folder}/", json.dumps(container)))
    return network.start_container(container, objects["Secret", "warmroute"])


def test_the_cpu_compose_file_gets_a_hit(program, tmp_path):
    model = write_checkpoint(tmp_path / "model")
    services = compose_services(program("docker-compose"), "compose.cpu.yaml", MODEL=model)
    hosts = services.keys() - {"router"}  # That is also a command, and no container calls it.
    with Network(hosts, {8000: free_port()}) as network:
        network.start_service(services.pop("redis")).pass_probes()
        for container in [network.start_service(service) for service in services.values()]:
            container.pass_probes()
        expect_a_hit(network, ["worker-0", "worker-1"])


def test_the_chart_gets_a_hit_logs_json_and_stops_cleanly(program, toy_model, tmp_path):
    values = {"model": toy_model, "workers": {"device": "cpu", "extraArgs": ["--simulated"]}}
    values |= {"router": {"usageLog": True, "processes": 2}, "secrets": {"apiKeys": ["a=1", "b=2"]}}
    objects = render_chart(program("helm"), values)
    with Network(["warmroute-redis"], {8000: free_port()}) as network:
        start(network, objects, "redis").pass_probes()
        (tmp_path / "api-keys").write_bytes(base64.b64decode(objects["Secret", "warmroute"]["data"]["api-keys"]))
        router = start(network, objects, "router", tmp_path)
        *alive, ready = router.probes
        router.pass_probes(alive)
        assert not router.passes(ready)
        worker = start(network, objects, "worker")
        worker.pass_probes()
        router.pass_probes()
        assert len(router_processes(router.command.process.pid)) == 2
        expect_a_hit(network, ["pod"], api_key="2")

        for container in (worker, router):
            container.command.process.terminate()
            assert container.command.wait() == 0
            log = container.command.stderr
            assert {json.loads(line)["level"] for line in log.splitlines()} == {"INFO"}, log
        records = map(json.loads, router.command.stdout.splitlines())
        assert [(record["key_name"], record["cached_tokens"]) for record in records] == [("b", 0), ("b", 32)]


def test_an_upgrade_serves_another_model_while_the_old_one_lives(program, toy_model, tmp_path):
    other = write_checkpoint(tmp_path / "other")
    values = {"servedModelNames": ["chat"], "workers": {"device": "cpu", "extraArgs": ["--simulated"]}}
    old, new = (render_chart(program("helm"), values | {"model": model}) for model in (toy_model, other))
    new["Secret", "warmroute"] = old["Secret", "warmroute"]
    with Network(["warmroute-redis"], {8000: free_port()}) as network:
        start(network, old, "redis").pass_probes()
        start(network, old, "worker").pass_probes()
        router = start(network, new, "router")
        *alive, ready = router.probes
        router.pass_probes(alive)
        assert not router.passes(ready)  # So the old routers stay.
        start(network, new, "worker").pass_probes()
        router.pass_probes()
        with Client(f"{HOST}:{network.ports[50051]}") as client:
            assert [worker.model for worker in client.status().workers] == [other]


@pytest.mark.parametrize("password", [b"base64/with+signs=", b"ends-a-line\n"])
def test_the_charts_redis_names_a_password_that_its_url_cannot_hold(program, password):
    objects = render_chart(program("helm"), {})
    objects["Secret", "warmroute"]["data"]["redis-password"] = base64.b64encode(password)
    with Network([], {}) as network:
        redis = start(network, objects, "redis").command
        assert redis.process.wait(10) == 1
        assert "redis-password goes into a URL" in redis.stderr


async def test_the_charts_bridges_get_a_hit_from_a_stand_in_for_vllm(program, toy_model):
    ports = {port: free_port() for port in (8000, 8001, 5557, 5657)}
    values = {"model": toy_model, "vllm": {"port": 8001}, "workers": {"engine": "none"}}
    objects = render_chart(program("helm"), values)
    patch = yaml.safe_load(objects["ConfigMap", "bridge-patch"]["data"]["patch"])
    (patched,) = pod_of(patch)["containers"]
    whole = render_chart(program("helm"), values | {"workers": {"engine": "vllm"}})
    sidecar = json.dumps(pod_of(whole["Deployment", "worker"])["containers"])
    sidecar = sidecar.replace(cluster_of(whole["Deployment", "worker"]), cluster_of(patch))
    assert json.loads(sidecar) == [{k: v for k, v in patched.items() if k != "command"}]

    engine = EngineConfig(toy_model, simulated=True, speeds=QUICK, cache_tokens=4096)
    server = StandIn(StandInConfig(engine, port=ports[8001], events_port=ports[5557], replay_port=ports[5657]))
    with Network(["warmroute-redis"], ports) as network:
        await asyncio.to_thread(start(network, objects, "redis").pass_probes)
        bridge = network.start_container(patched, objects["Secret", "warmroute"])  # Before its server, as in a pod.
        router = start(network, objects, "router")
        await asyncio.to_thread(router.pass_probes, router.probes[:1])
        async with (await server.start()).stack:
            for step in (bridge.pass_probes, router.pass_probes, lambda: expect_a_hit(network, ["pod"])):
                await asyncio.to_thread(step)


async def test_the_charts_fleet_serves_a_selected_server_and_a_model_of_its_own(program, toy_model, tmp_path):
    port = free_port()
    own = {"model": toy_model, "servedModelNames": ["own"], "workers": {"device": "cpu", "extraArgs": ["--simulated"]}}
    values = {"servers": {"chat": {"selector": {"app": "vllm"}, "port": port}}, "models": {"own": own}}
    objects = render_chart(program("helm"), values | {"config": {"models": {"chat": {"aliases": ["claude-*"]}}}})
    for name, text in objects["ConfigMap", "config"]["data"].items():
        (tmp_path / name).write_text(text.replace("warmroute-servers-chat.default.svc", "localhost"))
    (pool,) = (name for kind, name in objects if kind == "Deployment" and name.startswith("model-own"))
    engine = EngineConfig(toy_model, simulated=True, speeds=QUICK, cache_tokens=4096)

    def expect_both_models():
        with Client(f"{HOST}:{network.ports[50051]}") as client:
            block_until(lambda: sorted(worker.served_as for worker in client.status().workers) == ["chat", "own"], 60)
            for model, worker in (("claude-next", f"{HOST}:{port}"), ("own", "pod")):
                assert client.generate(prompt(1, 40), model=model, max_tokens=1).usage.prompts[0].worker == worker

    with Network(["warmroute-redis"], {8000: free_port()}) as network:
        await asyncio.to_thread(start(network, objects, "redis").pass_probes)
        _, router = (start(network, objects, component, tmp_path) for component in ("mirror", "router"))
        *alive, ready = router.probes
        await asyncio.to_thread(router.pass_probes, alive)
        assert not router.passes(ready)
        start(network, objects, pool)
        server = StandIn(StandInConfig(engine, ("chat",), port=port))  # After its mirror, as a pod that is loading.
        async with (await server.start()).stack:
            await asyncio.to_thread(router.pass_probes)
            await asyncio.to_thread(expect_both_models)
