"""Finds the files that an engine loads, on disk or on the hub, without loading torch."""

from pathlib import Path

from warmroute_proto.checkpoint import Checkpoint
from warmroute_proto.files import find_folder
from warmroute_workers.adapters import open_adapters
from warmroute_workers.config import EngineConfig

HEAD_SAFETENSORS, HEAD_PICKLES = "model*.safetensors", "pytorch_model*.bin"


def find_head(source: str) -> Path:
    """`source` is a folder or a hub name. Raises StartError."""
    folder = find_folder(source, ["config.json", HEAD_SAFETENSORS], "draft head")
    if any(folder.glob(HEAD_SAFETENSORS)):
        return folder
    return find_folder(source, ["config.json", HEAD_PICKLES], "draft head")


def download_files(config: EngineConfig) -> None:
    """After this, workers on the same machine can load offline. Raises StartError; the largest comes last."""
    open_adapters(config.adapters)
    if not config.simulated:
        if config.has_draft_head:
            find_head(config.draft)
        Checkpoint.open(config.model, weights=True)
