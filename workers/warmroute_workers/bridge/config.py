"""A bridge's settings."""

from dataclasses import dataclass, field

from warmroute_servers.backend import VllmServer


@dataclass(frozen=True)
class BridgeConfig:
    server: VllmServer
    model: str
    """A folder or a hub name. A bridge reads its tokenizer and configs, never its weights."""
    redis_url: str = field(repr=False)
    cluster: str
    tokenizer: str | None = None
    revision: str | None = None
    name: str | None = None
    """None takes the server's host and port."""
    host: str = "127.0.0.1"
    port: int = 0
    """Of the first rank. Later ranks count up from it, unless it is 0."""
    cluster_secret: str = field(default="", repr=False)
