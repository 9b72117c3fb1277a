"""The commands that run until stopped: serve, router and worker.

Each imports its server only when it runs, which keeps the other commands quick to start.
"""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from warmroute.cli import flags
from warmroute.cli.announcements import announce_router, announce_worker
from warmroute.cli.config_file import Taker, config_flag
from warmroute.cli.configs import cluster_of, engine_config, router_config, served_names_of, tokenizer_of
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
from warmroute_workers.bridge.config import BridgeConfig
from warmroute_workers.config import WorkerConfig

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

        async with run_bridged_cluster(router_config(given), mirrors.source, progress, complete) as cluster:
            lifetime.start_serving(partial(cluster.router.drain, given["drain_seconds"]))
            announce_router(cluster.router, cluster.bridges.members, shows_redis=not given["redis_url"])
            following = _follow_files(given, lifetime, cluster.router, partial(mirrors.take_settings, cluster.bridges))
            await asyncio.gather(cluster.bridges.watch(), following)

    async def run() -> None:
        from warmroute.local.bridges import run_mirrors
        from warmroute.local.cluster import run_local_cluster

        config = replace(router_config(given), tokenizer=None, revision=None)
        pool = {"ray_address": given["ray"], "log_format": given["log_format"], "certificate": certificate}
        async with AsyncExitStack() as stack:
            cluster = await stack.enter_async_context(
                run_local_cluster(config, engine_config(given), given["workers"], progress, **pool)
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
            announce_router(cluster.router, members, shows_redis=shows_redis, simulated=given["simulated"])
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
        async with run_routers(router_config(given)) as running:
            lifetime.start_serving(partial(running.drain, given["drain_seconds"]))
            within = f" in cluster {running.config.cluster!r}" * bool(running.config.cluster)
            progress(f"Workers{within} so far: {running.workers_at_start}")
            announce_router(running, [])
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
        config = BridgeConfig(cluster=cluster_of(given), **{name: given[name] for name in names})
        config = replace(config, relays=relays, certificate=certificate)
        config = replace(config, served_names=served_names_of(given), tokenizer=tokenizer_of(given))
        async with run_bridges(mirrors.complete(config), mirrors.source) as bridges:
            lifetime.start_serving(bridges.drain if relays else None)  # Routers go on calling without a mirror.
            for member in bridges.members:
                announce_worker(member)
            if not bridges.members:
                announce("No server has answered yet")
            takers = [] if relays else [partial(mirrors.take_settings, bridges)]
            await asyncio.gather(bridges.watch(), given["config"].follow(lifetime.follower, *takers))

    async def run() -> None:
        from warmroute_workers.worker import run_worker

        config = WorkerConfig(
            engine=engine_config(given),
            redis_url=given["redis_url"],
            cluster=cluster_of(given),
            name=given["name"],
            host=given["host"],
            port=given["port"],
            cluster_secret=given["cluster_secret"],
            certificate=certificate,
            peer_authorities=given["cluster_tls_ca"],
            served_names=served_names_of(given),
        )
        async with run_worker(config, progress=progress) as running:
            lifetime.start_serving(partial(running.drain, given["drain_seconds"]))
            announce_worker(running.member)
            await running.watch()

    run_until_signalled(run() if has_engine else run_as_bridge(), signal_is_success=True, lifetime=lifetime)


async def _follow_files(given: dict[str, Any], lifetime: Lifetime, routers: "Routers", *takers: Taker) -> None:
    await asyncio.gather(
        given["config"].follow(lifetime.follower, lambda settings: routers.reconfigure(settings=settings), *takers),
        given["api_keys"].follow(lifetime.follower, lambda keys: routers.reconfigure(api_keys=keys)),
    )
