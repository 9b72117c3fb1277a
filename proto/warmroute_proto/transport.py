"""Sockets and gRPC settings shared by every end. gRPC ignores a misspelt option, so each name appears once."""

import ipaddress
import os
import socket
from collections.abc import Sequence

import grpc

from warmroute_proto.errors import StartError

MAX_MESSAGE_BYTES = 64 * 2**20
"""The largest message that a router or worker accepts."""

_KEEPALIVE = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]

_FIXED_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 2**22)]
"""To size its window, gRPC would answer data with pings, and each of those wakes both ends."""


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


def grpc_server(
    host: str,
    port: int,
    purpose: str,
    credentials: grpc.ServerCredentials | None = None,
    interceptors: Sequence[grpc.aio.ServerInterceptor] = (),
) -> tuple[grpc.aio.Server, int]:
    """A server that is bound but not started, and its port. Raises StartError."""
    listen(host, port, purpose).close()  # gRPC's own error does not say why a bind failed.
    server = grpc.aio.server(
        interceptors=interceptors,
        options=[
            ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
            # Without this, two servers share a port in silence.
            ("grpc.so_reuseport", 0),
            # A long prefill is silent, and a client that pings through it must not be cut off.
            ("grpc.http2.max_ping_strikes", 0),
            *_KEEPALIVE,
            *_FIXED_WINDOW,
            # Each of these saves work on every call.
            ("grpc.enable_channelz", 0),
            ("grpc.http2.max_frame_size", 2**22),
        ],
    )
    address = join_address(host, port)
    try:
        return server, server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(
            address
        )
    except RuntimeError:
        raise StartError(f"cannot listen for {purpose} on {address}") from None


def channel_options(address: str) -> list[tuple[str, int]]:
    return [
        ("grpc.max_receive_message_length", -1),
        ("grpc.max_reconnect_backoff_ms", 1_000),
        # A new channel connects at once, whatever an earlier one to that address has been through.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", int(not is_loopback(address))),
        *_KEEPALIVE,
    ]


def is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
