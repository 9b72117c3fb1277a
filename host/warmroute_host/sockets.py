"""Addresses, and listening sockets whose errors name the cause."""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from warmroute_proto.errors import StartError


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    """Raises ValueError."""
    host, _, port = address.rpartition(":")
    if not 0 < int(port) < 2**16:
        raise ValueError(f"{port} is no port")
    return host.strip("[]"), int(port)


def listen(host: str, port: int, purpose: str, *, is_shared: bool = False) -> socket.socket:
    """Open a listening socket. Shared ones may have one port, and each gets some connections. Raises StartError."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        address = socket.getaddrinfo(host, port, family)[0][4][0]
        return socket.create_server((address, port), family=family, reuse_port=is_shared)
    except UnicodeError:
        raise StartError(f"cannot listen for {purpose}: {host!r} is not a host name") from None
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise StartError(f"cannot listen for {purpose} on {join_address(host, port)}: {cause}") from None


@contextmanager
def reserve_for_sharing(host: str, port: int, purpose: str) -> Iterator[int]:
    """Yields a port that nothing had, and that only shared sockets can now listen on. Raises StartError."""
    with listen(host, port, purpose) as probe:
        family = probe.family
        address = probe.getsockname()
    with socket.socket(family) as holder:  # It never listens, so it is dealt no connection.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # An earlier run's connections may linger.
        holder.bind(address)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)  # Else another's probe would pass.
        yield address[1]


def is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
