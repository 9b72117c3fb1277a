"""Builds an engine's tiers from its settings."""

import hashlib
import statistics
import sys

import msgspec

from warmroute_host.memory import free_memory_bytes
from warmroute_index.layout import Layout
from warmroute_proto.errors import StartError
from warmroute_workers.cache.manager import CacheManager
from warmroute_workers.cache.stores import HostStore
from warmroute_workers.cache.tiers import KvMemory, Tiers, count_block_bytes
from warmroute_workers.config import EngineConfig
from warmroute_workers.core.simulated import SIMULATED_PAYLOAD_BYTES
from warmroute_workers.disk.folder import Folder, file_bytes
from warmroute_workers.disk.store import DiskStore

_GIB = 2**30
_KV_VERSION = 1
"""Raise this when the same tokens give other bytes in a block, so that older files and older peers are misses."""


def digest_kv(model_digest: str, layout: Layout, memory: KvMemory) -> str:
    """Equal for engines that can use each other's blocks. Adapters and salts are in the blocks' own hashes."""
    facts = (_KV_VERSION, sys.byteorder, model_digest, layout, memory.kv_format)
    return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()[:32]


def open_tiers(config: EngineConfig, cache: CacheManager, memory: KvMemory, digest: str) -> Tiers:
    """Raises StartError."""
    block_bytes = count_block_bytes(cache, memory)
    host = _open_host(config, memory, block_bytes) if config.host_cache_gib else None
    disk = _open_disk(config, cache.layout, block_bytes, digest) if config.disk_cache else None
    return Tiers(cache, memory, host, disk)


def _open_host(config: EngineConfig, memory: KvMemory, block_bytes: tuple[int, ...]) -> HostStore:
    size_bytes = _size_bytes("--host-cache-gib", config.host_cache_gib, block_bytes)
    if not config.simulated and size_bytes > (free_bytes := free_memory_bytes()):
        raise StartError(
            f"--host-cache-gib {config.host_cache_gib:g} is more than the {free_bytes / _GIB:.1f} GiB that are free"
        )
    usual_bytes = statistics.mode(block_bytes)
    memory.reserve_copies(usual_bytes, size_bytes // usual_bytes)
    return HostStore(size_bytes, block_bytes)


def _open_disk(config: EngineConfig, layout: Layout, block_bytes: tuple[int, ...], digest: str) -> DiskStore:
    entry_bytes = tuple(
        file_bytes(size, group.block_tokens // layout.hash_unit_tokens)
        for size, group in zip(block_bytes, layout.groups, strict=True)
    )
    size_bytes = _size_bytes("--disk-cache-gib", config.disk_cache_gib, entry_bytes)
    payload_bytes = (SIMULATED_PAYLOAD_BYTES,) * len(block_bytes) if config.simulated else block_bytes
    return DiskStore(Folder.claim(config.disk_cache, digest, payload_bytes), size_bytes, entry_bytes)


def _size_bytes(flag: str, size_gib: float, entry_bytes: tuple[int, ...]) -> int:
    size_bytes = int(size_gib * _GIB)
    if size_bytes < sum(entry_bytes):
        raise StartError(f"{flag} {size_gib:g} is less than one block, which takes {sum(entry_bytes) / _GIB:.2g} GiB")
    return size_bytes
