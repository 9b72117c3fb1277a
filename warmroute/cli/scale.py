"""The `scale` command."""

import click
import msgspec

from warmroute.cli import flags
from warmroute.cli.lifetime import run_until_signalled


@click.command()
@click.argument("workers", metavar="N", type=click.IntRange(min=1))
@flags.flag("--ray", "address", metavar="ADDRESS", required=True, help="The HOST:PORT of Ray's head, or auto.")
@flags.flag("--cluster", help="Which pool, if the Ray cluster has several.")
@flags.flag(
    "--drain-seconds",
    type=flags.Number(0, 86_400),
    default=120,
    help="How long a leaving worker's requests may take to end or move.",
)
@flags.json_flag
def scale(workers: int, address: str, cluster: str | None, drain_seconds: float, as_json: bool) -> None:
    """Give the pool of a running `serve --ray` N workers.

    Run it on a node of the Ray cluster. It returns once the new workers serve, or the old ones have drained.
    """
    from warmroute.local.pool_messages import Scale
    from warmroute.local.pool_process import join_ray

    async def run() -> None:
        async with join_ray(address) as (pool, _):
            scaled = await pool.scale(Scale(cluster, workers, drain_seconds))
        if as_json:
            click.echo(msgspec.json.encode(msgspec.structs.asdict(scaled)))
        else:
            click.echo(f"Workers in the pool of {scaled.cluster!r}: {scaled.workers_before} before, {workers} now")

    run_until_signalled(run(), signal_is_success=False)
