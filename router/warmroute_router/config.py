"""A router's settings."""

from dataclasses import dataclass, field

from warmroute_router.tenants import ApiKey


@dataclass(frozen=True)
class RouterConfig:
    model: str
    """A folder or a hub name. A router reads its tokenizer and configs, never its weights."""
    served_names: tuple[str, ...]
    redis_url: str = field(repr=False)
    cluster: str
    policy: str = "warm"
    host: str = "127.0.0.1"
    grpc_port: int = 50051
    http_port: int = 8000
    api_keys: tuple[ApiKey, ...] = ()
    """Without any, everyone is admitted."""
    cluster_secret: str = field(default="", repr=False)
    tls_cert: str = ""
    """A PEM file, for both front ends."""
    tls_key: str = ""
    """Empty if the certificate's file has the key too."""
    max_waiting_requests: int = 8192
    tokenizer: str | None = None
    """Where to read the tokenizer and configs, if not from `model`."""
    revision: str | None = None
    usage_log: str = ""
    """A file, "-" for standard output, or empty for none."""
