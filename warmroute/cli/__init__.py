"""The `warmroute` command. Only this package reads flags and WARMROUTE_* variables."""

import os

import click

from warmroute.cli.calls import explain, generate, status
from warmroute.cli.demo import demo
from warmroute.cli.lab import bench, simulate
from warmroute.cli.scale import scale
from warmroute.cli.servers import router, serve, worker
from warmroute.cli.usage import usage


@click.group(
    commands=[demo, serve, router, worker, scale, generate, status, explain, usage, simulate, bench],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110, "show_default": True},
)
@click.version_option(package_name="warmroute")
def main() -> None:
    """Serve an LLM on several workers, and send each prompt to the one that holds its KV cache."""
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # Else gRPC remarks on every peer that stops.
