"""Makes the configs of a router and an engine from the flags that were given."""

from typing import Any

from warmroute_proto.errors import StartError
from warmroute_router.config import RouterConfig
from warmroute_workers.config import NGRAM, EngineConfig


def served_names_of(given: dict[str, Any]) -> tuple[str, ...]:
    return given["served_names"] or ((given["model"],) if given["model"] else ())


def tokenizer_of(given: dict[str, Any]) -> str | None:
    """For MODEL."""
    entries = given["config"].settings.models
    in_file = (entries[name].tokenizer for name in served_names_of(given) if name in entries)
    return next(filter(None, (given["tokenizer"], *in_file)), None)


def cluster_of(given: dict[str, Any]) -> str:
    return given["cluster"] or next(iter(served_names_of(given)), "")


def router_config(given: dict[str, Any]) -> RouterConfig:
    return RouterConfig(
        model=given["model"],
        served_names=served_names_of(given),
        redis_url=given["redis_url"] or "",
        cluster=cluster_of(given),
        policy=given["policy"],
        pulls=not given["no_pulls"],
        host=given["host"],
        grpc_port=given["grpc_port"],
        http_port=given["http_port"],
        api_keys=given["api_keys"].keys,
        allowed_origins=given["allowed_origins"],
        cluster_secret=given["cluster_secret"],
        cluster_authorities=given["cluster_tls_ca"],
        tls_cert=given["tls_cert"],
        tls_key=given["tls_key"],
        usage_log=given["usage_log"],
        max_waiting_requests=given["max_waiting"],
        tokenizer=tokenizer_of(given),
        revision=given["revision"],
        processes=given["processes"],
        drain_seconds=given["drain_seconds"],
        settings=given["config"].settings,
    )


def engine_config(given: dict[str, Any]) -> EngineConfig:
    for name, _ in given["adapters"]:
        if name in served_names_of(given):
            raise StartError(f"--lora {name}: that is the base model's name")
    if given["draft_cache"] and given["draft"] in (None, "", NGRAM):
        raise StartError("--draft-cache needs an EAGLE head: give one with --draft")
    if given["disk_cache_gib"] and not given["disk_cache"]:
        raise StartError("--disk-cache-gib needs a folder: give one with --disk-cache")
    if given["no_prefix_caching"] and (given["host_cache_gib"] or given["disk_cache"]):
        raise StartError("--no-prefix-caching leaves nothing to keep in --host-cache-gib or --disk-cache")
    return EngineConfig(
        model=given["model"],
        simulated=given["simulated"],
        device=given["device"],
        dtype=given["dtype"],
        block_tokens=given["block_size"],
        hash_unit_tokens=given["hash_unit"],
        cache_tokens=given["kv_cache_tokens"],
        prefix_caching=not given["no_prefix_caching"],
        host_cache_gib=given["host_cache_gib"],
        disk_cache=given["disk_cache"],
        disk_cache_gib=given["disk_cache_gib"] or EngineConfig.disk_cache_gib,
        adapters=given["adapters"],
        draft=given["draft"] or "",
        draft_tokens=given["draft_tokens"],
        draft_cache=given["draft_cache"] or EngineConfig.draft_cache,
    )
