"""Reads what is under deploy/, through the programs that users give it to."""

import json
import os
import re
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
RAY_CLUSTER_SCHEMA = DEPLOY.parent / "tests" / "tools" / "raycluster_schema.yaml"
CHART = DEPLOY / "helm" / "warmroute"

RELEASED_VALUES = ROOT / "tests" / "release" / "chart_values.yaml"

POD_VALUES = {
    "podAnnotations": {"prometheus.io/scrape": True},
    "podLabels": {"team": "search"},
    "priorityClassName": "serving",
    "nodeSelector": {"zone": "a"},
    "affinity": {
        "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "zone"}]},
    },
}
VOLUME_VALUES = {
    "extraVolumes": [{"name": "authority", "configMap": {"name": "authority"}}],
    "extraVolumeMounts": [{"name": "authority", "mountPath": "/authority"}],
}

VARIANTS = {
    "default": {},
    "cpu": {"workers": {"device": "cpu"}, "networkPolicy": {"enabled": False}},
    "vllm": {"workers": {"engine": "vllm"}, "vllm": {"tensorParallelSize": 4, "extraArgs": ["--max-model-len=8192"]}},
    "routers-only": {"workers": {"engine": "none"}, "secrets": {"vllmApiKey": "theirs"}},
    "external-redis": {"redis": {"bundled": False, "url": "rediss://:password@redis.example:6380"}},
    "sentinel": {"redis": {"bundled": False, "url": "redis+sentinel://:password@a.example,b.example/index"}},
    "own-secret": {"redis": {"bundled": False}, "secrets": {"existingSecret": "mine"}},
    "released": yaml.safe_load(RELEASED_VALUES.read_text()),
    "servers": {"servers": {"chat": {"selector": {"app": "vllm"}}}},
    "fleet": {
        "servers": {"chat": {"selector": {"app": "vllm", "version": 2}, "port": 8001, "settings": {"p2p_port": 7777}}},
        "models": {
            "coder": {"model": "Qwen/Qwen3-32B", "servedModelNames": ["coder"], "workers": {"engine": "vllm"}},
            "own": {"model": "Qwen/Qwen3-8B", "servedModelNames": ["own"], "workers": {"replicas": 1}},
        },
        "config": {
            "servers": ["http://gpu-1:8001"],
            "models": {"coder": {"aliases": ["claude-*"], "prices": {"input": 0.2, "cached_input": 0.00000002}}},
            "tenants": {"search": {"tokens_per_minute": 20_000_000}},
        },
        "clusterTlsSecret": "inside",
        "secrets": {"apiKeys": ["alice=a"]},
        **dict.fromkeys(("router", "mirror", "workers"), POD_VALUES | VOLUME_VALUES),
        "redis": POD_VALUES,
        "serviceAccount": {"create": True, "annotations": {"role": "reader"}},
        "ingress": {"enabled": True, "className": "nginx", "hosts": ["llm.example"], "tlsSecret": "public"},
        "httpRoute": {"enabled": True, "parentRefs": [{"name": "public"}], "hosts": ["llm.example"]},
    },
    "everything": {
        "model": "/models/a: b",
        "servedModelNames": ["one", "2"],
        "drainSeconds": 600,
        "clusterTlsSecret": "inside",
        "images": {"pullSecrets": ["registry"]},
        "secrets": {"apiKeys": ["alice=a", "group/bob=b"], "hfToken": "token"},
        "router": {"tlsSecret": "tls", "usageLog": True, "extraEnv": [{"name": "A", "value": "1"}]},
        "workers": {"extraArgs": ["--draft", "ngram"], "runtimeClassName": "nvidia", "nodeSelector": {"gpu": "yes"}},
        "modelCache": {"existingClaim": "models"},
        "networkPolicy": {"routerClients": [{"namespaceSelector": {"matchLabels": {"team": "a"}}}]},
        "serviceMonitor": {"enabled": True, "labels": {"release": "monitoring"}},
    },
}


def output_of(*command, stdin="", env=None, cwd=None):
    """Fails with what the command said, if it does."""
    arguments = list(map(str, command))
    result = subprocess.run(arguments, input=stdin, capture_output=True, text=True, env=env, cwd=cwd)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def render_chart(helm, values, chart=CHART):
    """The release's objects, by kind and by name without the release's."""
    command = helm, "template", "warmroute", chart, "--kube-version", "1.29.0", "--values", "-"
    objects = filter(None, yaml.safe_load_all(output_of(*command, stdin=json.dumps(values))))
    return {(item["kind"], item["metadata"]["name"].removeprefix("warmroute-")): item for item in objects}


def pod_of(deployment):
    return deployment["spec"]["template"]["spec"]


def cluster_of(workload):
    (container,) = (container for container in pod_of(workload)["containers"] if "warmroute" in container["image"])
    return next(variable["value"] for variable in container["env"] if variable["name"] == "WARMROUTE_CLUSTER")


def compose_services(compose, file, *flags, **variables):
    env = {"PATH": os.environ["PATH"], "WARMROUTE_CLUSTER_SECRET": "secret", **variables}
    command = compose, "--env-file", os.devnull, "--file", DEPLOY / "compose" / file, *flags
    return json.loads(output_of(*command, "config", "--format", "json", env=env))["services"]


def image_steps(target):
    """The (instruction, rest of the line) that make a target of the Dockerfile."""
    stages = {}
    for line in re.sub(r"\\\n\s*", "", (DEPLOY / "Dockerfile").read_text()).splitlines():
        instruction, _, rest = line.partition(" ")
        if instruction == "FROM":
            base, _, name = rest.split()
            steps = stages[name] = list(stages.get(base, []))
        elif instruction.isupper():
            steps.append((instruction, rest))
    return stages[target]


def image_variables(target):
    lines = (rest for instruction, rest in image_steps(target) if instruction == "ENV")
    return dict(word.split("=", 1) for line in lines for word in line.split())
