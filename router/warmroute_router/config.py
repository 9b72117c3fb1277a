"""A router's settings."""

from dataclasses import dataclass, field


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
