"""A router's settings."""

from dataclasses import dataclass, field

from warmroute_host.settings import Settings
from warmroute_host.sockets import join_address
from warmroute_router.tenants import ApiKey


@dataclass(frozen=True)
class RouterConfig:
    model: str
    """A folder or a hub name. A router reads its tokenizer and configs, never its weights.

    Empty, like `served_names`, for a router that serves only the models that it finds.
    """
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
    """For all processes together. Each takes an even share."""
    tokenizer: str | None = None
    """Where to read the tokenizer and configs, if not from `model`."""
    revision: str | None = None
    usage_log: str = ""
    """A file, "-" for standard output, or empty for none."""
    processes: int = 1
    """How many share the ports."""
    drain_seconds: float = 120
    """For one of several processes, after its SIGTERM."""
    allowed_origins: tuple[str, ...] = ()
    """Of the web pages that may call from a browser, as browsers write them. "*" stands for all."""
    cluster_authorities: bytes = field(default=b"", repr=False)
    """Certificates in DER. With any, workers are called only over TLS, and need one that these have signed."""
    settings: Settings = field(default_factory=Settings)
    """Of the config file."""
    pulls: bool = True
    """Whether a worker may be told to take KV from a peer."""

    @property
    def grpc_address(self) -> str:
        return join_address(self.host, self.grpc_port)

    @property
    def http_url(self) -> str:
        return f"{'https' if self.tls_cert else 'http'}://{join_address(self.host, self.http_port)}"
