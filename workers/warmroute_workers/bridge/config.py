"""The settings that the bridges of one process share."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from warmroute_host.tls import CertificateFiles


@dataclass(frozen=True)
class BridgeConfig:
    model: str
    """A folder or a hub name. A bridge reads its tokenizer and configs, never its weights.

    Empty where the servers are to say what they run.
    """
    redis_url: str = field(repr=False)
    cluster: str
    cluster_secret: str = field(default="", repr=False)
    tokenizer: str | None = None
    revision: str | None = None
    name: str | None = None
    """None takes the server's host and port."""
    host: str = "127.0.0.1"
    port: int = 0
    """Of the first rank. Later ranks and servers count up from it, unless it is 0."""
    drain_seconds: float = 120.0
    relays: bool = True
    """Whether requests pass through here. If not, routers call the servers themselves, and this only mirrors."""
    is_beside_router: bool = False
    """Whether a router may run in this process."""
    certificate: CertificateFiles | None = None
    """With one, routers are answered only over TLS."""
    served_names: tuple[str, ...] = ()
    """For `model`."""
    tokenizers: Mapping[str, str] = field(default_factory=dict)
    """At the start, by the name of a model that servers run."""
    waits_for_servers: bool = False
    """Whether the list of servers can change, so that no fault of the first one ends the start."""
