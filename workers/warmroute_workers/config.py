"""A worker's settings."""

from dataclasses import dataclass, field

from warmroute_host.tls import CertificateFiles
from warmroute_proto.link.jobs import Speeds

NGRAM = "ngram"


@dataclass(frozen=True)
class EngineConfig:
    model: str
    """A folder or a hub name."""
    simulated: bool = False
    device: str = "auto"
    dtype: str = "auto"
    block_tokens: int = 16
    hash_unit_tokens: int | None = None
    """None takes the block size."""
    cache_tokens: int | None = None
    """None takes what the device's memory allows."""
    prefix_caching: bool = True
    host_cache_gib: float = 0.0
    """Host memory for the blocks that the device evicts. 0 for none."""
    disk_cache: str = ""
    """The folder of the disk cache, as an absolute path. Empty for none."""
    disk_cache_gib: float = 20.0
    adapters: tuple[tuple[str, str], ...] = ()
    """The name and the folder of each PEFT LoRA adapter."""
    draft: str = ""
    """NGRAM, or the folder or hub name of an EAGLE head. Empty for no drafting."""
    draft_tokens: int = 3
    draft_cache: str = "lookahead"
    """The value of a `DraftMode`, for a head."""
    memory_share: float = 1.0
    """The part of the device that is this worker's."""
    threads: int | None = None
    """None leaves the choice to torch."""
    speeds: Speeds = field(default_factory=Speeds)
    """Those of a simulated engine."""

    @property
    def has_draft_head(self) -> bool:
        return self.draft not in ("", NGRAM)


@dataclass(frozen=True)
class WorkerConfig:
    engine: EngineConfig
    redis_url: str = field(repr=False)
    cluster: str
    name: str | None = None
    """None takes the host name and the port."""
    host: str = "127.0.0.1"
    port: int = 0
    served_names: tuple[str, ...] = ()
    """For a router that has no MODEL. Empty takes the engine's."""
    cluster_secret: str = field(default="", repr=False)
    """Empty admits every caller, which only a worker on loopback may do."""
    certificate: CertificateFiles | None = None
    """With one, routers are answered only over TLS."""
    peer_authorities: bytes = b""
    """The certificates to trust when pulling from peers, in DER. Empty takes those in `certificate`'s file."""


@dataclass(frozen=True)
class PoolConfig:
    worker: WorkerConfig
    """The pattern for every worker. The pool sets names, devices and shares."""
    workers: int | None = None
    """None takes one per GPU, or two on a CPU."""
    log_format: str = "plain"
