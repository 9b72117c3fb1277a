"""What a server command prints once it serves."""

import shlex
from typing import TYPE_CHECKING

from warmroute.cli.lifetime import announce, progress
from warmroute_index.members import Member

if TYPE_CHECKING:
    from warmroute.local.routers import Routers


def announce_worker(member: Member) -> None:
    progress(member.describe())
    announce(f"Serving cluster {member.cluster!r} at {member.address}")


def announce_router(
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
