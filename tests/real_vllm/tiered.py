"""Real vLLM servers with host memory, a disk and pulls. Pulls need NIXL in vLLM's environment, or on `NIXL_PATH`."""

import json
import os
from pathlib import Path

from tests.real_vllm.servers import Server

BLOCK_TOKENS = 32
TOKEN_BYTES = 512
"""Of the tiny model's KV."""
TRANSFER_ENV = {
    "PYTHONPATH": os.pathsep.join([str(Path(__file__).with_name("plugin")), os.environ.get("NIXL_PATH", "")]),
    "UCX_TLS": "tcp",
    "UCX_NET_DEVICES": "lo",
}


def tiered_server(main_tokens, host_tokens, *, p2p_port, disk=None):
    tiers = [{"type": "fs", "root_dir": str(disk), "enable_kv_events": True}] if disk else []
    tiers.append({"type": "p2p", "host": "127.0.0.1", "port": p2p_port})
    offloading = {
        "spec_name": "PlainCopySpec",
        "spec_module_path": "plain_copy",
        "cpu_bytes_to_use": host_tokens * TOKEN_BYTES,
        "secondary_tiers": tiers,
    }
    transfer = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": offloading}
    sizes = ("--block-size", BLOCK_TOKENS, "--dtype", "float32", "--kv-cache-memory-bytes", main_tokens * TOKEN_BYTES)
    flags = (*sizes, "--max-model-len", main_tokens - BLOCK_TOKENS, "--enable-scale-out")
    return Server((*flags, "--kv-transfer-config", json.dumps(transfer)), TRANSFER_ENV)
