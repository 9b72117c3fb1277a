"""Everything under deploy/ against its schema, or the program that reads it."""

import importlib.metadata
import json

import jsonschema
import kubernetes_validate
import pytest
import yaml

from tests.support.deploy_files import (
    CHART,
    DEPLOY,
    RAY_CLUSTER_SCHEMA,
    VARIANTS,
    compose_services,
    output_of,
    pod_of,
    render_chart,
)

OLDEST_KUBERNETES = "1.29"


def validate(item):
    if item["kind"] == "ServiceMonitor":
        from cloudcoil.models.prometheus_operator.v1 import ServiceMonitor

        ServiceMonitor.model_validate(item, extra="forbid")
    elif item["kind"] != "HTTPRoute":  # tests/installs checks that against the Gateway API's definition.
        kubernetes_validate.validate(item, OLDEST_KUBERNETES, strict=True)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_of_the_chart_is_valid_and_has_time_to_drain(program, variant):
    helm, values = program("helm"), VARIANTS[variant]
    output_of(helm, "lint", "--strict", CHART, "--kube-version", OLDEST_KUBERNETES, "-f", "-", stdin=json.dumps(values))
    objects = render_chart(helm, values)
    pods = [pod_of(item) for (kind, _), item in objects.items() if kind == "Deployment"]
    for item in objects.values():
        validate(item)
    if patch := objects.get(("ConfigMap", "bridge-patch")):
        template = yaml.safe_load(patch["data"]["patch"])["spec"]["template"]
        assert template["spec"].pop("$setElementOrder/containers") == []
        validate({"apiVersion": "v1", "kind": "Pod", **template})
        assert template["spec"]["enableServiceLinks"] is False
    assert len(pods) == {"routers-only": 1, "fleet": 4}.get(variant, 2) + values.get("redis", {}).get("bundled", True)
    for pod in pods:
        assert pod["enableServiceLinks"] is False
        assert pod["terminationGracePeriodSeconds"] > values.get("drainSeconds", 120) + 5


@pytest.mark.parametrize(("variant", "gpus"), [("default", 1), ("cpu", None), ("vllm", 4)])
def test_the_engine_gets_its_gpus_shared_memory_and_time_to_load(program, variant, gpus):
    pod = pod_of(render_chart(program("helm"), VARIANTS[variant])["Deployment", "worker"])
    (engine,) = pod.get("initContainers") or pod["containers"]
    assert engine["resources"].get("limits", {}).get("nvidia.com/gpu") == gpus
    assert (f"--tensor-parallel-size={gpus}" in engine["args"]) == (variant == "vllm")
    assert "/dev/shm" in [mount["mountPath"] for mount in engine["volumeMounts"]]
    assert engine["startupProbe"]["periodSeconds"] * engine["startupProbe"]["failureThreshold"] == 1800


@pytest.mark.parametrize("engine", ["torch", "vllm", "none"])
def test_with_cluster_tls_workers_get_the_key_and_routers_only_the_authority(program, engine):
    objects = render_chart(program("helm"), {"clusterTlsSecret": "inside", "workers": {"engine": engine}})
    patch = objects.get(("ConfigMap", "bridge-patch"))
    worker = pod_of(yaml.safe_load(patch["data"]["patch"]) if patch else objects["Deployment", "worker"])
    for pod, files in ((pod_of(objects["Deployment", "router"]), ["ca.crt"]), (worker, ["tls.crt", "tls.key"])):
        (container,) = pod["containers"]
        (volume,) = [volume for volume in pod["volumes"] if volume.get("secret", {}).get("secretName") == "inside"]
        (folder,) = [mount["mountPath"] for mount in container["volumeMounts"] if mount["name"] == volume["name"]]
        assert [item["path"] for item in volume["secret"]["items"]] == files
        assert all(f"{folder}/{file}" in json.dumps([container["args"], container["env"]]) for file in files)
    assert {worker["containers"][0][probe]["httpGet"]["scheme"] for probe in ("startupProbe", "livenessProbe")} == {
        "HTTPS"
    }


def test_a_data_parallel_vllm_can_be_given_more_gpus(program):
    values = {"workers": {"engine": "vllm", "resources": {"limits": {"nvidia.com/gpu": 4}}}}
    (engine,) = pod_of(render_chart(program("helm"), values)["Deployment", "worker"])["initContainers"]
    assert engine["resources"]["limits"] == {"nvidia.com/gpu": 4}


@pytest.mark.parametrize(
    ("secrets", "restarted"),
    [
        ({"apiKeys": ["new=key"]}, {"router"}),
        ({"vllmApiKey": "key"}, {"worker"}),
        ({"hfToken": "token"}, {"router", "worker"}),
    ],
)
def test_a_changed_secret_restarts_only_the_pods_that_read_it(program, secrets, restarted):
    before, after = (render_chart(program("helm"), values) for values in ({}, {"secrets": secrets}))
    assert {
        name for kind, name in before if kind == "Deployment" and before[kind, name] != after[kind, name]
    } == restarted


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"workers": {"replica": 3}}, "replica"),
        ({"workers": {"engine": "sglang"}}, "engine"),
        ({"redis": {"bundled": False}}, "needs redis.url"),
        ({"redis": {"url": "redis://elsewhere"}}, "redis.bundled=false"),
        ({"secrets": {"existingSecret": "mine", "apiKeys": ["unused"]}}, "into that Secret"),
        ({"servers": {"chat": {"selector": {}}}}, "selector"),
        ({"servers": {"Chat_1": {"selector": {"app": "vllm"}}}}, "Chat_1"),
        (VARIANTS["servers"] | {"model": "gpt2"}, "under models.NAME"),
        ({"models": {"a": {"model": "gpt2", "workers": {"replica": 3}}}}, "replica"),
        ({"models": {"a": {"model": "gpt2"}}, "workers": {"engine": "none"}}, "models.a needs workers.engine"),
        ({"config": {"tenant": {}}}, "tenant"),
        ({"config": {"models": {"chat": {"alias": "x"}}}}, "alias"),
        ({"config": {"models": {"chat": {"prices": {"input": "0,20"}}}}}, "input"),
        ({"config": {"tenants": {"a": {"concurrency": 0}}}}, "concurrency"),
        ({"config": {"servers": ["gpu-1:8001"]}}, "servers"),
        ({"servers": {"chat": {"selector": {"app": "vllm"}, "settings": {"p2pPort": 1}}}}, "p2pPort"),
        ({"httpRoute": {"enabled": True}}, "must name your Gateway"),
    ],
)
def test_values_that_would_not_do_what_they_say_are_refused(program, values, cause):
    with pytest.raises(AssertionError, match=cause):
        render_chart(program("helm"), values)


def test_the_keda_example_fits_kedas_schema():
    from cloudcoil.models.keda.v1alpha1 import ScaledObject

    ScaledObject.model_validate(yaml.safe_load((DEPLOY / "keda.yaml").read_text()), extra="forbid")


def test_the_kuberay_manifest_fits_its_schemas_and_has_the_gpus_that_it_serves_on():
    cluster, service = yaml.safe_load_all((DEPLOY / "ray" / "kuberay.yaml").read_text())
    validate(service)
    assert (cluster["apiVersion"], cluster["kind"]) == ("ray.io/v1", "RayCluster")
    jsonschema.validate(cluster["spec"], yaml.safe_load(RAY_CLUSTER_SCHEMA.read_text()))
    head, (group,) = cluster["spec"]["headGroupSpec"], cluster["spec"]["workerGroupSpecs"]
    for part in (head, group):
        validate({"apiVersion": "v1", "kind": "Pod", **part["template"]})
        assert part["template"]["spec"]["enableServiceLinks"] is False
    gpus = group["replicas"] * group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    assert f"--workers={gpus}" in head["template"]["spec"]["containers"][1]["args"]
    assert cluster["spec"]["rayVersion"].split(".")[:2] == importlib.metadata.version("ray").split(".")[:2]


def test_the_ray_cluster_config_fits_rays_schema():
    schema = importlib.metadata.distribution("ray").locate_file("ray/autoscaler/ray-schema.json")
    jsonschema.validate(yaml.safe_load((DEPLOY / "ray" / "cluster.yaml").read_text()), json.loads(schema.read_text()))


@pytest.mark.parametrize(
    ("file", "profile", "gpus"),
    [
        ("compose.yaml", "monitoring", 2),
        ("compose.yaml", "4-gpus", 4),
        ("compose.yaml", "8-gpus", 8),
        ("compose.vllm.yaml", "monitoring", 2),
        ("compose.cpu.yaml", "monitoring", 0),
    ],
)
def test_compose_pins_each_gpu_once_and_publishes_on_loopback(program, file, profile, gpus):
    services = compose_services(program("docker-compose"), file, "--profile", profile)
    reserved = [s["deploy"]["resources"]["reservations"]["devices"] for s in services.values() if "deploy" in s]
    assert sorted(device["device_ids"] for (device,) in reserved) == [[str(number)] for number in range(gpus)]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    assert ({"prometheus", "grafana"} <= services.keys()) == (profile == "monitoring")
    for name, service in services.items():
        if service["command"] and service["command"][0] == "worker":
            assert service["environment"]["WARMROUTE_HOST"] == name
        for volume in service.get("volumes", ()):
            assert volume["type"] == "volume" or DEPLOY.joinpath(volume["source"]).is_file()
