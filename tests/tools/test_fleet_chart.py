"""What the chart makes of `servers`, `models` and `config`, and what an upgrade restarts."""

import copy
import json
import shutil
from decimal import Decimal

import pytest

from tests.support.deploy_files import CHART, POD_VALUES, RELEASED_VALUES, VARIANTS, pod_of, render_chart
from warmroute_host.settings import ModelEntry, Prices, ServerEntry, Settings, TenantEntry, read_settings

FLEET = VARIANTS["fleet"]


def deployments(objects):
    return {name: item for (kind, name), item in objects.items() if kind == "Deployment"}


def test_a_selector_is_enough_and_brings_no_worker_patch_or_role(program):
    objects = render_chart(program("helm"), VARIANTS["servers"])
    service = objects["Service", "servers-chat"]["spec"]
    assert (service["clusterIP"], service["selector"]) == ("None", {"app": "vllm"})
    assert deployments(objects).keys() == {"router", "mirror", "redis"}
    assert [name for kind, name in objects if "Role" in kind or "patch" in name] == []


def test_the_config_file_names_every_service_and_keeps_its_numbers(program, tmp_path):
    path = tmp_path / "warmroute.yaml"
    path.write_text(render_chart(program("helm"), FLEET)["ConfigMap", "config"]["data"][path.name])
    settings = read_settings(path)
    assert [(server.url, server.p2p_port) for server in settings.servers] == [
        ("http://gpu-1:8001", None),
        ("dns+http://warmroute-servers-chat.default.svc:8001", 7777),
        ("dns+http://warmroute-model-coder.default.svc:8000", None),
    ]
    assert (settings.servers[-1].events, settings.servers[-1].replay) == ("tcp://*:5557", "tcp://*:5657")
    assert settings.models["coder"].prices.cached_input == Decimal("0.00000002")
    assert settings.tenants["search"].tokens_per_minute == 20_000_000


def test_the_schema_has_the_fields_of_the_config_file():
    schema = json.loads((CHART / "values.schema.json").read_text())
    parts = schema["definitions"] | {"config": schema["properties"]["config"]}
    kinds = {"config": Settings, "server": ServerEntry, "model": ModelEntry, "prices": Prices, "tenant": TenantEntry}
    for name, kind in kinds.items():
        assert parts[name]["properties"].keys() == set(kind.__struct_fields__)


def test_fractions_may_be_text_as_helms_set_gives_them(program, tmp_path):
    config = {"models": {"chat": {"prices": {"input": "0.20"}}}, "tenants": {"a": {"weight": "0.5"}}}
    path = tmp_path / "warmroute.yaml"
    path.write_text(render_chart(program("helm"), {"config": config})["ConfigMap", "config"]["data"][path.name])
    settings = read_settings(path)
    assert (settings.models["chat"].prices.input, settings.tenants["a"].weight) == (Decimal("0.20"), 0.5)


def test_every_pod_takes_the_usual_values(program):
    for name, deployment in deployments(render_chart(program("helm"), FLEET)).items():
        pod, metadata = pod_of(deployment), deployment["spec"]["template"]["metadata"]
        assert metadata["labels"]["team"] == "search"
        assert metadata["annotations"]["prometheus.io/scrape"] == "true"
        assert pod["serviceAccountName"] == "warmroute"
        assert all(pod[field] == POD_VALUES[field] for field in ("affinity", "priorityClassName", "nodeSelector"))
        if name != "redis":
            assert pod["volumes"][-1]["name"] == pod["containers"][0]["volumeMounts"][-1]["name"] == "authority"


def test_a_models_values_lie_over_the_others_even_if_they_are_zero(program):
    models = {
        "idle": {"model": "a", "workers": {"replicas": 0}},
        "scaled": {"model": "b", "workers": {"autoscaled": True}},
        "plain": {"model": "c"},
        "removed": None,
    }
    found = deployments(render_chart(program("helm"), {"models": models, "workers": {"replicas": 3}}))
    replicas = {name: item["spec"].get("replicas") for name, item in found.items()}
    assert replicas == {"model-idle": 0, "model-scaled": None, "model-plain": 3, "router": 2, "redis": 1}


@pytest.mark.parametrize(
    ("path", "value", "restarted"),
    [
        ("images", {"router": "router:next", "worker": "worker:next"}, {"router", "mirror", "model-own"}),
        ("secrets.vllmApiKey", "key", {"mirror", "model-own"}),
        ("secrets.apiKeys", ["alice=new", "bob=b"], set()),
        ("config.tenants", {"ops": {"admin": True}}, set()),
        ("servers.embeddings", {"selector": {"app": "e5"}}, set()),
        ("models.coder.model", "Qwen/Qwen3-4B", {"model-coder"}),
    ],
)
def test_an_upgrade_restarts_only_what_it_must(program, path, value, restarted):
    values = inner = copy.deepcopy(FLEET)
    *parents, last = path.split(".")
    for parent in parents:
        inner = inner[parent]
    inner[last] = value
    before, after = (deployments(render_chart(program("helm"), each)) for each in (FLEET, values))
    assert {"-".join(name.split("-")[:2]) for name in before if before[name] != after[name]} == restarted


def test_another_model_under_the_same_name_replaces_our_own_workers_whole(program):
    def names(model):
        values = {"models": {"chat": {"model": model, "servedModelNames": ["chat"]}}}
        return deployments(render_chart(program("helm"), values)).keys()

    assert names("a") & names("b") == {"router", "redis"}


@pytest.mark.parametrize("variant", ["default", "vllm", "routers-only", "servers", "fleet"])
def test_the_chart_needs_none_of_the_defaults_that_reuse_values_leaves_out(program, tmp_path, variant):
    chart = shutil.copytree(CHART, tmp_path / "warmroute")
    shutil.copy(RELEASED_VALUES, chart / "values.yaml")
    values = VARIANTS[variant] | {"model": ""}
    assert render_chart(program("helm"), values, chart).keys() == render_chart(program("helm"), values).keys()
