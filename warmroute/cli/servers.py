"""The commands that run until stopped: serve, router and worker.

Each imports its server only when it runs, which keeps the other commands quick to start.
"""

import asyncio
import shlex
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from warmroute.cli import flags
from warmroute.cli.config_file import Taker, config_flag
from warmroute.cli.lifetime import Lifetime, announce, progress, run_until_signalled
from warmroute.cli.mirrors import Mirrors
from warmroute.cli.tls_flags import (
    check_own_links,
    cluster_authority_flag,
    cluster_certificate,
    cluster_certificate_flags,
)
from warmroute.cli.vllm_flags import (
    check_flags_fit,
    check_model_flags,
    check_worker_servers,
    server_flag_in_use,
    tokenizer_flags,
    uses_engines,
    vllm_flags,
)
from warmroute_index.members import Member
from warmroute_proto.errors import StartError
from warmroute_router.config import RouterConfig
from warmroute_workers.bridge.config import BridgeConfig
from warmroute_workers.config import NGRAM, EngineConfig, WorkerConfig

if TYPE_CHECKING:
    from warmroute.local.routers import Routers

_HEADINGS = {
    "host": "Router",
    "workers": "Workers",
    "server": "Outside servers",
    "served_names": "Cluster",
    "log_format": "Process",
}
"""The headings in the help of `serve`, by the first flag under each."""


class _CommandWithHeadings(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        heading = "Options"
        for parameter in self.get_params(ctx):
            heading = _HEADINGS.get(parameter.name or "", heading)
            row = parameter.get_help_record(ctx)
            if row and isinstance(parameter, click.Option):
                sections.setdefault(heading, []).append(row)
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows)


@click.command(cls=_CommandWithHeadings)
@flags.optional_model_argument
@flags.router_flags
@flags.flag("--workers", type=click.IntRange(min=1), help="[default: one per GPU, or 2 on a CPU]")
@flags.flag("--ray", metavar="ADDRESS", help="Run the workers on this Ray cluster: its head's HOST:PORT, or auto.")
@flags.device_flag(numbered=False)
@flags.engine_flags
@vllm_flags
@flags.naming_flags
@config_flag
@flags.redis_flag(required=False)
@flags.secret_flag
@cluster_authority_flag
@cluster_certificate_flags
@flags.log_flag
@flags.drain_flag
def serve(**given: Any) -> None:
    """Run a router and its workers on this machine, or a router in front of outside servers.

    MODEL is a Hugging Face model name or a folder. With --server or --config, leave it out to serve all that they run.
    """
    check_flags_fit(given)
    check_model_flags(given)
    mirrors = Mirrors(given)
    has_engines = uses_engines(given)
    certificate = cluster_certificate(given)
    check_own_links(certificate, given["cluster_tls_ca"])
    lifetime = Lifetime(given["log_format"])

    def complete(config: BridgeConfig) -> BridgeConfig:
        return mirrors.complete(replace(config, certificate=certificate, drain_seconds=given["drain_seconds"]))

    async def run_in_front_of_servers() -> None:
        from warmroute.local.bridges import run_bridged_cluster

        async with run_bridged_cluster(_router_config(given), mirrors.source, progress, complete) as cluster:
            lifetime.start_serving(partial(cluster.router.drain, given["drain_seconds"]))
            _announce(cluster.router, cluster.bridges.members, shows_redis=not given["redis_url"])
            following = _follow_files(given, lifetime, cluster.router, partial(mirrors.take_settings, cluster.bridges))
            await asyncio.gather(cluster.bridges.watch(), following)

    async def run() -> None:
        from warmroute.local.bridges import run_mirrors
        from warmroute.local.cluster import run_local_cluster

        config = replace(_router_config(given), tokenizer=None, revision=None)
        pool = {"ray_address": given["ray"], "log_format": given["log_format"], "certificate": certificate}
        async with AsyncExitStack() as stack:
            cluster = await stack.enter_async_context(
                run_local_cluster(config, _engine_config(given), given["workers"], progress, **pool)
            )
            chores = [cluster.pool.watch(progress)]
            takers = []
            members = []
            if mirrors.first_list or given["config"].path:
                mirroring = run_mirrors(cluster.router, mirrors.source, progress, complete)
                bridges = await stack.enter_async_context(mirroring)
                chores.append(bridges.watch())
                takers.append(partial(mirrors.take_settings, bridges))
                members = bridges.members
            lifetime.start_serving(partial(cluster.router.drain, given["drain_seconds"]))
            shows_redis = not (given["redis_url"] or given["ray"])
            _announce(cluster.router, members, shows_redis=shows_redis, simulated=given["simulated"])
            await asyncio.gather(*chores, _follow_files(given, lifetime, cluster.router, *takers))

    run_until_signalled(run() if has_engines else run_in_front_of_servers(), signal_is_success=True, lifetime=lifetime)


@click.command()
@flags.optional_model_argument
@flags.redis_flag(required=True)
@flags.router_flags
@tokenizer_flags
@flags.secret_flag
@cluster_authority_flag
@flags.drain_flag
@flags.log_flag
@flags.naming_flags
@config_flag
def router(**given: Any) -> None:
    """Run one router. Any number may share a Redis.

    MODEL is a Hugging Face model name or a folder. A router needs no weights. Without MODEL, it serves every model that
    has a worker.
    """
    from warmroute.local.routers import run_routers

    check_model_flags(given)
    lifetime = Lifetime(given["log_format"])

    async def run() -> None:
        async with run_routers(_router_config(given)) as running:
            lifetime.start_serving(partial(running.drain, given["drain_seconds"]))
            within = f" in cluster {running.config.cluster!r}" * bool(running.config.cluster)
            progress(f"Workers{within} so far: {running.workers_at_start}")
            _announce(running, [])
            await asyncio.gather(asyncio.Future(), _follow_files(given, lifetime, running))

    run_until_signalled(run(), signal_is_success=True, lifetime=lifetime)


@click.command()
@flags.optional_model_argument
@flags.redis_flag(required=True)
@flags.flag("--name", help="The worker's label in usage and status.  [default: HOSTNAME-PORT]")
@flags.flag("--host", default="127.0.0.1", help="The address to listen on, which routers must be able to call.")
@flags.flag("--port", type=flags.PORT, default=0, help="0 takes a free port.")
@flags.device_flag(numbered=True)
@flags.engine_flags
@vllm_flags
@flags.secret_flag
@cluster_authority_flag
@cluster_certificate_flags
@flags.drain_flag
@flags.log_flag
@flags.naming_flags
@config_flag
def worker(**given: Any) -> None:
    """Run one worker, without Ray, or the mirrors of outside servers.

    MODEL is a Hugging Face model name or a folder. With --server or --config, leave it out to take all that they run.
    """
    check_flags_fit(given)
    check_model_flags(given)
    mirrors = Mirrors(given)
    has_engine = uses_engines(given)
    certificate = cluster_certificate(given)
    lifetime = Lifetime(given["log_format"])
    relays = bool(given["vllm"]) and server_flag_in_use(given) == "--vllm"
    if not has_engine:
        check_worker_servers(given, mirrors.first_list, relays=relays)

    async def run_as_bridge() -> None:
        from warmroute_workers.bridge.supervisor import run_bridges

        names = ("model", "redis_url", "revision", "name", "host", "port", "cluster_secret", "drain_seconds")
        config = BridgeConfig(cluster=_cluster(given), **{name: given[name] for name in names})
        config = replace(config, relays=relays, certificate=certificate)
        config = replace(config, served_names=_served_names(given), tokenizer=_tokenizer(given))
        async with run_bridges(mirrors.complete(config), mirrors.source) as bridges:
            lifetime.start_serving(bridges.drain if relays else None)  # Routers go on calling without a mirror.
            for member in bridges.members:
                _announce_worker(member)
            if not bridges.members:
                announce("No server has answered yet")
            takers = [] if relays else [partial(mirrors.take_settings, bridges)]
            await asyncio.gather(bridges.watch(), given["config"].follow(lifetime.follower, *takers))

    async def run() -> None:
        from warmroute_workers.worker import run_worker

        config = WorkerConfig(
            engine=_engine_config(given),
            redis_url=given["redis_url"],
            cluster=_cluster(given),
            name=given["name"],
            host=given["host"],
            port=given["port"],
            cluster_secret=given["cluster_secret"],
            certificate=certificate,
            peer_authorities=given["cluster_tls_ca"],
            served_names=_served_names(given),
        )
        async with run_worker(config, progress=progress) as running:
            lifetime.start_serving(partial(running.drain, given["drain_seconds"]))
            _announce_worker(running.member)
            await running.watch()

    run_until_signalled(run() if has_engine else run_as_bridge(), signal_is_success=True, lifetime=lifetime)


async def _follow_files(given: dict[str, Any], lifetime: Lifetime, routers: "Routers", *takers: Taker) -> None:
    await asyncio.gather(
        given["config"].follow(lifetime.follower, lambda settings: routers.reconfigure(settings=settings), *takers),
        given["api_keys"].follow(lifetime.follower, lambda keys: routers.reconfigure(api_keys=keys)),
    )


def _announce_worker(member: Member) -> None:
    progress(member.describe())
    announce(f"Serving cluster {member.cluster!r} at {member.address}")


def _announce(
    running: "Routers", mirrored: list[Member], *, shows_redis: bool = False, simulated: bool = False
) -> None:
    config = running.config
    host, _, port = running.grpc_address.rpartition(":")
    target = "" if host in ("127.0.0.1", "0.0.0.0") else f" --host {host.strip('[]')}"
    target += "" if port == "50051" else f" --grpc-port {port}"
    target += " --tls-ca CA_FILE" * bool(config.tls_cert) + " --api-key KEY" * bool(config.api_keys)
    processes = f" with {config.processes} router processes" * (config.processes > 1)
    found = sorted({member.source.names[0] for member in mirrored if member.cluster != config.cluster})
    names = ", ".join([*config.served_names, *found]) or "every model that has a worker"
    target += f" --model {shlex.quote(found[0]) if found else 'NAME'}" * (not config.model and len(found) != 1)
    lines = [
        f"Serving {names}{' (simulated)' * simulated}{processes}. Ctrl-C stops it.",
        f"  gRPC   {running.grpc_address}",
        f"  OpenAI {running.http_url}/v1",
        f"  Status {running.http_url}/",
        *([f"  Redis  {config.redis_url}"] if shows_redis else []),
        f'  Try    warmroute generate{target} "The capital of France is"',
    ]
    announce("\n".join(lines), err=config.usage_log == "-")


def _served_names(given: dict[str, Any]) -> tuple[str, ...]:
    return given["served_names"] or ((given["model"],) if given["model"] else ())


def _tokenizer(given: dict[str, Any]) -> str | None:
    """For MODEL."""
    entries = given["config"].settings.models
    in_file = (entries[name].tokenizer for name in _served_names(given) if name in entries)
    return next(filter(None, (given["tokenizer"], *in_file)), None)


def _cluster(given: dict[str, Any]) -> str:
    return given["cluster"] or next(iter(_served_names(given)), "")


def _router_config(given: dict[str, Any]) -> RouterConfig:
    return RouterConfig(
        model=given["model"],
        served_names=_served_names(given),
        redis_url=given["redis_url"] or "",
        cluster=_cluster(given),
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
        tokenizer=_tokenizer(given),
        revision=given["revision"],
        processes=given["processes"],
        drain_seconds=given["drain_seconds"],
        settings=given["config"].settings,
    )


def _engine_config(given: dict[str, Any]) -> EngineConfig:
    for name, _ in given["adapters"]:
        if name in _served_names(given):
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
