"""The gRPC settings of routers and clients. gRPC ignores a misspelt option, so each name appears once."""

import re
from collections.abc import Iterable

from warmroute_proto.link.wire import MAX_MESSAGE_BYTES

_PROCESS_HEADER = "x-router-process"
_PROCESS = re.compile(r"([0-9]{1,3})/([0-9]{1,3})")
_KEEPALIVE = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_FIXED_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 2**22)]
"""To size its window, gRPC would answer data with pings, and each of those wakes both ends."""


_SERVER_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # A long prefill is silent, and a client that pings through it must not be cut off.
    ("grpc.http2.max_ping_strikes", 0),
    *_KEEPALIVE,
    *_FIXED_WINDOW,
    # Each of these saves work on every call.
    ("grpc.enable_channelz", 0),
    ("grpc.http2.max_frame_size", 2**22),
]


def server_options(*, shares_port: bool) -> list[tuple[str, int]]:
    # Callers then connect anew each minute, and so find a process that has restarted. Running calls go on.
    renewal = [("grpc.max_connection_age_ms", 60_000)] if shares_port else []
    # By default, two servers would share a port in silence.
    return [*_SERVER_OPTIONS, ("grpc.so_reuseport", int(shares_port)), *renewal]


def process_metadata(process: int, processes: int) -> tuple[tuple[str, str], ...]:
    """What ends each reply from one of several processes that share a port."""
    return ((_PROCESS_HEADER, f"{process}/{processes}"),)


def read_process(metadata: Iterable[tuple[str, str | bytes]]) -> tuple[int | None, int]:
    """Which process answered, and of how many. None and 0 if the reply does not say."""
    for name, value in metadata:
        if name == _PROCESS_HEADER and (match := _PROCESS.fullmatch(str(value))):
            return int(match[1]), int(match[2])
    return None, 0


def channel_options(*, uses_proxy: bool) -> list[tuple[str, int]]:
    return [
        ("grpc.max_receive_message_length", -1),
        ("grpc.max_reconnect_backoff_ms", 1_000),
        # A new channel connects at once, whatever an earlier one to that address has been through.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", int(uses_proxy)),
        *_KEEPALIVE,
    ]
