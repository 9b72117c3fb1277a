"""Starts a private Ray instance that talks to loopback only, or joins a cluster that someone else has started."""

import logging
import os
import secrets
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from warmroute_proto.errors import StartError, one_line

_OBJECT_STORE_BYTES = 80 * 2**20
"""About Ray's minimum. No tokens or tensors pass through it."""

_MAX_TEMP_ROOT_BYTES = 16
"""Ray puts Unix sockets some 85 bytes below this folder, and a socket's path may have 103."""


def ray_folder() -> tempfile.TemporaryDirectory[str]:
    root = tempfile.gettempdir()
    is_short = len(os.fsencode(root)) <= _MAX_TEMP_ROOT_BYTES
    return tempfile.TemporaryDirectory(prefix="warmroute", dir=root if is_short else "/tmp", ignore_cleanup_errors=True)


@contextmanager
def local_ray(folder: str) -> Iterator[None]:
    """`folder` comes from `ray_folder`. It is removed here too, in case the process that made it has been killed."""
    keep_ray_private()
    import ray

    try:
        ray.init(
            address="local",
            num_cpus=0,  # The actors ask for none, and Ray would keep an idle process for each.
            resources={"TPU": 0},  # Looking for TPUs asks a cloud metadata address.
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            logging_level=logging.ERROR,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
        )
        yield
    finally:
        ray.shutdown()
        shutil.rmtree(folder, ignore_errors=True)


def keep_ray_private() -> None:
    """The settings for nodes that this process is about to start."""
    prepare_ray()
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # On Linux, this keeps Ray on loopback.
        RAY_AUTH_MODE="token",  # Loopback is open to every user of the machine.
        RAY_AUTH_TOKEN=secrets.token_hex(32),
    )
    _disable_api_server()


def prepare_ray() -> None:
    """The settings for any use of Ray. Call this before anything imports Ray, which reads them on import."""
    if "ray" in sys.modules:
        raise RuntimeError("Ray was imported before its network settings were made")
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",  # Under `uv run`, Ray would upload the working folder.
        RAY_ENABLE_AUTO_CONNECT="0",  # Else a call after the shutdown would start a Ray with default settings.
        RAY_DISABLE_WORKER_LOG_PREFIX="1",  # A worker's line names its worker, and may be JSON.
    )


def _disable_api_server() -> None:
    """Even without a dashboard, that process probes cloud metadata addresses, and no setting stops it."""
    from ray._private.node import Node

    if not callable(getattr(Node, "start_api_server", None)):
        raise StartError("this Ray has no Node.start_api_server, so it cannot be kept off the network")
    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]


_CONNECT_SECONDS = 5.0


@contextmanager
def remote_ray(address: str) -> Iterator[str]:
    """Yields the address at which the other nodes reach this one. Raises StartError."""
    if address != "auto":
        _knock(address)
    prepare_ray()
    import ray

    try:
        try:
            ray.init(address=address, logging_level=logging.ERROR)
        except Exception as error:  # Ray raises nothing narrower.
            raise StartError(f"cannot join the Ray cluster at {address}: {one_line(error)}") from None
        yield ray.util.get_node_ip_address()
    finally:
        ray.shutdown()


def _knock(address: str) -> None:
    """Ray itself keeps trying a closed port for many minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or not parts.port or parts.path:
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except ValueError:
        raise StartError(f"--ray takes the HOST:PORT of Ray's head, or auto, and not {address!r}") from None
    except OSError as error:
        raise StartError(f"no Ray cluster answers at {address}: {error.strerror or one_line(error)}") from None
