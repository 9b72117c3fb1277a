"""vLLM's tiers beside the main cache: how they are turned on, and how a pull is ordered. This does no I/O."""

import uuid
from typing import Any
from urllib.parse import urlsplit

import msgspec

from warmroute_index.tiers import Tier
from warmroute_proto.link.jobs import Submit
from warmroute_servers.backend import Pulls, Server
from warmroute_servers.vllm.metrics import RankMetrics

_SECONDARY = 'in vLLM\'s --kv-transfer-config, add {} to the "secondary_tiers" of a TieringOffloadingSpec'
TIER_HINTS = {
    Tier.HOST: "to keep evicted blocks in host memory, start vLLM with --kv-offloading-size GIB",
    Tier.DISK: "to keep blocks on a disk, "
    + _SECONDARY.format('{"type": "fs", "root_dir": DIR, "enable_kv_events": true}'),
}
_ALIKE_SETTINGS = ("cache_dtype", "prefix_caching_hash_algo")
"""Peers compare the rest themselves, such as their seeds. A pull that they refuse costs only time."""


def find_pulls(server: Server, shown: RankMetrics, version: str, rank: int) -> Pulls | None:
    """Each rank listens at the port after the last one's."""
    if not shown.has_p2p_tier:
        return None
    kv_digest = " ".join([version, *(shown.settings.get(name, "") for name in _ALIKE_SETTINGS)])
    if not server.p2p_port:
        return Pulls(kv_digest)
    host = urlsplit(server.url).hostname or ""
    return Pulls(kv_digest, f"[{host}]:{server.p2p_port + rank}" if ":" in host else f"{host}:{server.p2p_port + rank}")


def hint_at_pulls(server: Server, shown: RankMetrics) -> str:
    if shown.has_p2p_tier:
        return "" if server.p2p_port else "to let peers pull from it, give its p2p_port in the --config file"
    if server.p2p_port or shown.tiers:
        return "to pull blocks from peers, " + _SECONDARY.format('{"type": "p2p", "host": HOST, "port": PORT}')
    return ""


def transfer_for(submit: Submit) -> dict[str, Any]:
    """The `kv_transfer_params` of one of a job's calls. Empty if it fetches no KV."""
    if submit.handoff:
        return msgspec.json.decode(submit.handoff, type=dict[str, Any])
    if not submit.pull:
        return {}
    peer = urlsplit(f"//{submit.pull.address}")
    source = {"kv_request_id": uuid.uuid4().hex, "remote_host": peer.hostname, "remote_port": peer.port}
    return {"remote_kv_source": source}


def with_transfer(body: bytes, transfer: dict[str, Any]) -> bytes:
    """Add to a request's `kv_transfer_params`, where a reply that is carried on has its ids."""
    fields: dict[str, Any] = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    given = msgspec.json.decode(fields.get("kv_transfer_params", b"null")) or {}
    return msgspec.json.encode(fields | {"kv_transfer_params": given | transfer})
