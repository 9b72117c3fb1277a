"""The gRPC settings of routers and clients. gRPC ignores a misspelt option, so each name appears once."""

from warmroute_proto.link.wire import MAX_MESSAGE_BYTES

_KEEPALIVE = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_FIXED_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 2**22)]
"""To size its window, gRPC would answer data with pings, and each of those wakes both ends."""


SERVER_OPTIONS = [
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
]


def channel_options(*, uses_proxy: bool) -> list[tuple[str, int]]:
    return [
        ("grpc.max_receive_message_length", -1),
        ("grpc.max_reconnect_backoff_ms", 1_000),
        # A new channel connects at once, whatever an earlier one to that address has been through.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", int(uses_proxy)),
        *_KEEPALIVE,
    ]
