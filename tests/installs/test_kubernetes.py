"""The chart on a real API server, with the controllers that make pods. There is no node, so no pod runs."""

import json
import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.certificates import write_certificates
from tests.support.commands import Command
from tests.support.deploy_files import CHART, DEPLOY, RAY_CLUSTER_SCHEMA, VARIANTS, cluster_of, output_of, pod_of
from tests.support.ports import free_port
from tests.support.waiting import block_until

PROGRAMS = ("etcd", "helm", "kube-apiserver", "kube-controller-manager", "kubectl")


class Kubernetes:
    def __init__(self, config, namespace="default"):
        self.config, self._namespace = config, namespace
        self._flags = f"--kubeconfig={config}", f"--namespace={namespace}"

    def kubectl(self, *arguments, stdin=""):
        return output_of("kubectl", *self._flags, f"--cache-dir={self.config.parent}/cache", *arguments, stdin=stdin)

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "--output=json"))

    def helm(self, verb, values):
        return output_of("helm", *self._flags, verb, "warmroute", CHART, "--values=-", stdin=json.dumps(values))

    def enforce(self, level):
        self.kubectl("label", "namespace", self._namespace, f"pod-security.kubernetes.io/enforce={level}")

    def until_pods(self, count):
        block_until(lambda: len(self.get("pods")["items"]) == count, seconds=60, pause_seconds=0.3)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        pytest.fail(f"not on PATH: {', '.join(missing)}")
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex()
    tls, config = write_certificates(folder), folder / "config"
    clients, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    encoding = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    (folder / "signing.pem").write_bytes(rsa.generate_private_key(65537, 2048).private_bytes(*encoding))
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": tls.ca}
    settings = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    }
    config.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "test", **settings}))
    config.chmod(0o600)
    etcd = [
        *("etcd", f"--data-dir={folder}/etcd", f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"),
        *(
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        ),
    ]
    api_server = [
        *("kube-apiserver", f"--etcd-servers={clients}", "--bind-address=127.0.0.1", f"--secure-port={port}"),
        *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/24"),
        *(f"--tls-cert-file={tls.cert}", f"--tls-private-key-file={tls.key}", f"--cert-dir={folder}"),
        *(f"--token-auth-file={folder}/tokens.csv", "--authorization-mode=RBAC", "--service-account-issuer=test"),
        *(f"--service-account-{kind}-file={folder}/signing.pem" for kind in ("key", "signing-key")),
    ]
    controllers = [
        *("kube-controller-manager", f"--kubeconfig={config}", "--secure-port=0", "--leader-elect=false"),
        "--controllers=deployment,replicaset,serviceaccount,endpointslice",
    ]
    ready = ["kubectl", f"--kubeconfig={config}", f"--cache-dir={folder}/cache", "get", "--raw=/readyz"]
    with ExitStack() as stack:
        stack.enter_context(Command(program=etcd))
        serving = stack.enter_context(Command(program=api_server))

        def is_ready():
            assert serving.process.poll() is None, serving.stderr
            return subprocess.run(ready, capture_output=True).returncode == 0

        block_until(is_ready, seconds=120, pause_seconds=0.5)
        stack.enter_context(Command(program=controllers))
        yield Kubernetes(config)


@pytest.fixture
def kubernetes(server):
    server.kubectl("create", "namespace", namespace := f"test-{secrets.token_hex(4)}")
    return Kubernetes(server.config, namespace)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_installs_and_its_pods_are_admitted(kubernetes, variant):
    values = VARIANTS[variant] | {kind: {"enabled": False} for kind in ("serviceMonitor", "httpRoute")}  # Not built in.
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nvidia"}
    priority = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "value": 1}
    for name, item in (("nvidia", runtime), ("serving", priority)):
        kubernetes.kubectl("apply", "-f", "-", stdin=json.dumps(item | {"metadata": {"name": name}}))
    kubernetes.enforce("baseline" if variant in ("vllm", "fleet") else "restricted")  # vLLM's own image runs as root.
    assert "STATUS: deployed" in kubernetes.helm("install", values)
    others = {"routers-only": 0, "servers": 1, "fleet": 4}.get(variant, 2)
    kubernetes.until_pods(2 + others + values.get("redis", {}).get("bundled", True))


def test_the_http_route_fits_the_gateway_apis_definition(kubernetes):
    definition = os.environ.get("HTTP_ROUTE_CRD") or pytest.skip("HTTP_ROUTE_CRD does not name its definition")
    kubernetes.kubectl("create", "-f", definition)
    kubernetes.kubectl("wait", "--for=condition=established", "-f", definition)
    kubernetes.helm("install", {"httpRoute": VARIANTS["fleet"]["httpRoute"]})
    (rule,) = kubernetes.get("httproute/warmroute-router")["spec"]["rules"]
    (backend,) = rule["backendRefs"]
    assert backend["port"] in [port["port"] for port in kubernetes.get("service", backend["name"])["spec"]["ports"]]


def test_a_selector_finds_running_pods_and_leaves_them_alone(kubernetes):
    kubernetes.kubectl("create", "deployment", "vllm", "--image=vllm-openai")
    kubernetes.until_pods(1)
    (pod,) = kubernetes.get("pods")["items"]
    status = {"podIP": "192.0.2.1", "conditions": [{"type": "Ready", "status": "True"}]}  # As a node would say.
    name = pod["metadata"]["name"]
    node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "absent"}}
    binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name}, "target": {"name": "absent"}}
    kubernetes.kubectl("create", "-f", "-", stdin=yaml.safe_dump_all([node, binding]))
    kubernetes.kubectl("patch", "pod", name, "--subresource=status", "--patch", json.dumps({"status": status}))
    kubernetes.helm("install", VARIANTS["servers"])

    def addresses():
        slices = kubernetes.get("endpointslices", "--selector=kubernetes.io/service-name=warmroute-servers-chat")
        return [endpoint["addresses"] for item in slices["items"] for endpoint in item["endpoints"] or ()]

    block_until(lambda: addresses() == [["192.0.2.1"]], pause_seconds=0.3)
    kubernetes.helm("upgrade", VARIANTS["servers"] | {"images": {"router": "warmroute-router:next"}})
    assert kubernetes.get("deployment/vllm")["metadata"]["generation"] == 1


@pytest.mark.parametrize("engine", ["torch", "vllm", "none"])
def test_an_upgrade_to_another_model_moves_routers_and_workers_to_one_new_cluster(kubernetes, engine):
    def cluster_after(verb, model):
        kubernetes.helm(verb, {"model": model, "workers": {"engine": engine}})
        if engine == "none":
            workers = yaml.safe_load(kubernetes.get("configmap/warmroute-bridge-patch")["data"]["patch"])
        else:
            workers = kubernetes.get("deployment/warmroute-worker")
        assert cluster_of(workers) == cluster_of(kubernetes.get("deployment/warmroute-router"))
        return cluster_of(workers)

    first = cluster_after("install", "one")
    assert first.endswith("/warmroute") == (engine == "none")  # As bridges of the last release were patched.
    assert cluster_after("upgrade", "one") == first
    second = cluster_after("upgrade", "other")
    assert cluster_after("upgrade", "other") == second != first


def test_an_upgrade_keeps_the_secrets_and_restarts_nothing(kubernetes):
    kubernetes.helm("install", {})
    secret = kubernetes.get("secret/warmroute")["data"]
    kubernetes.helm("upgrade", {"workers": {"replicas": 4}})
    kubernetes.until_pods(7)
    assert kubernetes.get("secret/warmroute")["data"] == secret
    assert len(kubernetes.get("replicasets")["items"]) == 3


@pytest.mark.parametrize("names", [["vllm"], ["vllm", "agent", "proxy"]])
def test_the_patch_adds_a_bridge_last_and_keeps_the_grace_period(kubernetes, names):
    kubernetes.kubectl("create", "deployment", "theirs", *(f"--image={name}" for name in names))
    grace = {"spec": {"template": {"spec": {"terminationGracePeriodSeconds": 900}}}}
    kubernetes.kubectl("patch", "deployment", "theirs", "--patch", json.dumps(grace))
    for verb, image in (("install", "warmroute-router:first"), ("upgrade", "warmroute-router:next")):
        kubernetes.helm(verb, VARIANTS["routers-only"] | {"images": {"router": image}})
        patch = kubernetes.get("configmap/warmroute-bridge-patch")["data"]["patch"]
        kubernetes.kubectl("patch", "deployment", "theirs", "--patch", patch)
        pod = pod_of(kubernetes.get("deployment/theirs"))
        assert [container["image"] for container in pod["containers"]] == [*names, image]
        assert pod["terminationGracePeriodSeconds"] == 900


@pytest.fixture
def definition():
    return os.environ.get("KUBERAY_CRD") or pytest.skip("KUBERAY_CRD does not name KubeRay's ray.io_rayclusters.yaml")


def test_our_schema_of_a_ray_cluster_is_a_part_of_the_operators(definition):
    def compare(ours, theirs):
        assert ours["type"] == theirs["type"]
        assert set(ours.get("required", ())) >= set(theirs.get("required", ()))
        for name, field in ours.get("properties", {}).items():
            compare(field, theirs["properties"][name])
        for inner in ("items", "additionalProperties"):
            if ours.get(inner):
                compare(ours[inner], theirs[inner])

    (version,) = (v for v in yaml.safe_load(Path(definition).read_text())["spec"]["versions"] if v["name"] == "v1")
    compare(yaml.safe_load(RAY_CLUSTER_SCHEMA.read_text()), version["schema"]["openAPIV3Schema"]["properties"]["spec"])


def test_the_kuberay_manifest_fits_the_operators_definition(definition, kubernetes):
    kubernetes.kubectl("create", "-f", definition)
    block_until(lambda: "rayclusters" in kubernetes.kubectl("api-resources", "--api-group=ray.io"), pause_seconds=0.3)
    created = kubernetes.kubectl("apply", "--validate=strict", "-f", DEPLOY / "ray" / "kuberay.yaml")
    assert "raycluster.ray.io/warmroute created" in created
