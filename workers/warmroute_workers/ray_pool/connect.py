"""Connects to Ray: `local_ray` starts a private instance on loopback, and `remote_ray` joins a running cluster.

Ray reads its settings when it is imported, so both make them first and import it only then.
"""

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
"""The size of a private Ray's object store: about the minimum, since no tokens or tensors pass through it."""

_MAX_TEMP_ROOT_BYTES = 16
"""The longest path of a folder for Ray's own. Its Unix sockets lie some 85 bytes below, and may have 103."""

_CONNECT_SECONDS = 5.0


def ray_folder() -> tempfile.TemporaryDirectory[str]:
    """A temporary folder for a private Ray, with a path that is short enough for its sockets."""
    root = tempfile.gettempdir()
    is_short = len(os.fsencode(root)) <= _MAX_TEMP_ROOT_BYTES
    return tempfile.TemporaryDirectory(prefix="warmroute", dir=root if is_short else "/tmp", ignore_cleanup_errors=True)


@contextmanager
def local_ray(folder: str) -> Iterator[None]:
    """Run a private Ray until the block is left.

    `folder` comes from `ray_folder`. It is removed here too, in case the process that made it has been killed.
    """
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


@contextmanager
def remote_ray(address: str) -> Iterator[str]:
    """Join a cluster until the block is left. Yields this node's address in it. Raises StartError."""
    if address != "auto":
        _check_reachable(address)
    _prepare_ray()
    import ray

    try:
        try:
            ray.init(address=address, logging_level=logging.ERROR)
        except Exception as error:  # Ray raises nothing narrower.
            raise StartError(f"cannot join the Ray cluster at {address}: {one_line(error)}") from None
        yield ray.util.get_node_ip_address()
    finally:
        ray.shutdown()


def keep_ray_private() -> None:
    """Make the settings that keep the nodes which this process starts on loopback, and closed to other users."""
    _prepare_ray()
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # On Linux, this keeps Ray on loopback.
        RAY_AUTH_MODE="token",  # Loopback is open to every user of the machine.
        RAY_AUTH_TOKEN=secrets.token_hex(32),
    )
    _disable_api_server()


def _prepare_ray() -> None:
    """Make the settings for any use of Ray."""
    if "ray" in sys.modules:
        raise RuntimeError("Ray was imported before its network settings were made")
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",  # Under `uv run`, Ray would upload the working folder.
        RAY_ENABLE_AUTO_CONNECT="0",  # Else a call after the shutdown would start a Ray with default settings.
        RAY_DISABLE_WORKER_LOG_PREFIX="1",  # A worker's line names its worker, and may be JSON.
    )


def _disable_api_server() -> None:
    """Keep Ray from starting its API server, which probes cloud metadata addresses whatever the settings say."""
    from ray._private.node import Node

    if not callable(getattr(Node, "start_api_server", None)):
        raise StartError("this Ray has no Node.start_api_server, so it cannot be kept off the network")
    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]


def _check_reachable(address: str) -> None:
    """Raise StartError unless something listens at `address`. Ray itself keeps trying for many minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or not parts.port or parts.path:
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except ValueError:
        raise StartError(f"--ray takes the HOST:PORT of Ray's head, or auto, and not {address!r}") from None
    except OSError as error:
        raise StartError(f"no Ray cluster answers at {address}: {error.strerror or one_line(error)}") from None
