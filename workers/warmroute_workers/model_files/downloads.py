"""Finds the files that an engine loads, on disk or on the hub, without loading torch."""

from pathlib import Path

from warmroute_host.checkpoint import Checkpoint
from warmroute_host.hub import find_folder
from warmroute_workers.config import EngineConfig
from warmroute_workers.model_files.adapters import open_adapters
from warmroute_workers.model_files.architectures import check_supported
from warmroute_workers.model_files.cache_layout import CachePlan, plan_cache

HEAD_SAFETENSORS, HEAD_PICKLES = "model*.safetensors", "pytorch_model*.bin"


def find_head(source: str) -> Path:
    """`source` is a folder or a hub name. Raises StartError."""
    folder = find_folder(source, ["config.json", HEAD_SAFETENSORS], "draft head")
    if any(folder.glob(HEAD_SAFETENSORS)):
        return folder
    return find_folder(source, ["config.json", HEAD_PICKLES], "draft head")


def plan_model(config: EngineConfig) -> CachePlan:
    """Refuses a model that cannot run with these settings, without fetching its weights. Raises StartError."""
    checkpoint = Checkpoint.open(config.model)
    if not config.simulated:
        check_supported(checkpoint)
    return plan_cache(checkpoint, config)


def download_files(config: EngineConfig) -> None:
    """After this, workers on the same machine can load offline. Raises StartError; the largest comes last."""
    plan_model(config)
    open_adapters(config.adapters)
    if not config.simulated:
        if config.has_draft_head:
            find_head(config.draft)
        Checkpoint.open(config.model, weights=True)
