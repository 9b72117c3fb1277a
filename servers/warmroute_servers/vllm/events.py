"""vLLM's KV cache events, as versions from 0.24 encode them."""

from warmroute_servers.backend import Cleared, Removed, Stored
from warmroute_servers.event_sources import BatchDecoder

decode_batch = BatchDecoder[Stored | Removed | Cleared](Stored, Removed, Cleared).decode
