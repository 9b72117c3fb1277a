"""Joins a Ray cluster that someone else has started."""

import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from warmroute_proto.errors import StartError, one_line
from warmroute_workers.local_ray import prepare_ray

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
