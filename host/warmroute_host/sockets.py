"""Addresses, and listening sockets whose errors name the cause."""

import ipaddress
import os
import socket

from warmroute_proto.errors import StartError


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    """Raises ValueError."""
    host, _, port = address.rpartition(":")
    if not 0 < int(port) < 2**16:
        raise ValueError(f"{port} is no port")
    return host.strip("[]"), int(port)


def listen(host: str, port: int, purpose: str) -> socket.socket:
    """Open a listening socket. Raises StartError."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((socket.getaddrinfo(host, port, family)[0][4][0], port), family=family)
    except UnicodeError:
        raise StartError(f"cannot listen for {purpose}: {host!r} is not a host name") from None
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise StartError(f"cannot listen for {purpose} on {join_address(host, port)}: {cause}") from None


def is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
