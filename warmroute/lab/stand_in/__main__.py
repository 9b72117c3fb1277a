"""Runs a stand-in server: python -m warmroute.lab.stand_in MODEL"""

from dataclasses import fields
from typing import Any

import click

from warmroute.cli import flags
from warmroute.cli.lifetime import run_until_signalled
from warmroute.lab.stand_in.server import StandInConfig, run_stand_in
from warmroute_proto.link.jobs import Speeds
from warmroute_workers.config import EngineConfig

_time_flags = flags.together(
    *(
        click.option(f"--{field.name.replace('_', '-')}", type=click.FloatRange(min=0), default=field.default)
        for field in fields(Speeds)
    )
)


@click.command(context_settings={"show_default": True})
@click.argument("model")
@click.option("--host", default="127.0.0.1")
@click.option("--port", type=flags.PORT, default=0, help="0 takes a free port, here and below.")
@click.option("--events-port", type=flags.PORT, default=0)
@click.option("--replay-port", type=flags.PORT, default=0)
@click.option("--no-events", is_flag=True)
@click.option("--served-model-name", "served_names", multiple=True)
@click.option("--data-parallel-size", type=click.IntRange(min=1), default=1)
@click.option("--block-size", type=click.IntRange(min=1), default=16)
@click.option("--kv-cache-tokens", type=click.IntRange(min=1))
@click.option("--preamble", default="", help="Text to put in front of every chat.")
@click.option("--remember-text", is_flag=True, help="Tokenize only what is new in a chat, to save CPU time.")
@click.option("--no-scale-out", is_flag=True, help="Close the /render routes, as vLLM does without a flag.")
@_time_flags
def main(**given: Any) -> None:
    """Serve vLLM's HTTP routes and KV events from the simulated engine. Its output means nothing."""
    engine = EngineConfig(
        given["model"],
        simulated=True,
        block_tokens=given["block_size"],
        cache_tokens=given["kv_cache_tokens"],
        speeds=Speeds(**{field.name: given[field.name] for field in fields(Speeds)}),
    )
    config = StandInConfig(
        engine,
        served_names=given["served_names"],
        host=given["host"],
        port=given["port"],
        ranks=given["data_parallel_size"],
        events_port=None if given["no_events"] else given["events_port"],
        replay_port=given["replay_port"],
        preamble=given["preamble"],
        remembers_text=given["remember_text"],
        scale_out=not given["no_scale_out"],
    )

    async def run() -> None:
        async with run_stand_in(config) as running:
            click.echo(f"Standing in for vLLM (simulated) at {running.url}")
            await running.watch()

    run_until_signalled(run(), signal_is_success=True)


if __name__ == "__main__":
    main()
