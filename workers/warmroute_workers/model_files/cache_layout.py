"""Reads a model's cache groups from its config. This loads neither torch nor transformers."""

from dataclasses import dataclass, replace
from typing import Any

from warmroute_host.checkpoint import Checkpoint
from warmroute_index.layout import CacheGroup, DraftMode, GroupKind, Layout
from warmroute_proto.errors import StartError
from warmroute_workers.config import EngineConfig

_FULL, _WINDOW, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_KINDS = {_FULL: GroupKind.FULL, _WINDOW: GroupKind.SLIDING_WINDOW, _LINEAR: GroupKind.RECURRENT}


@dataclass(frozen=True)
class CachePlan:
    layout: Layout
    layer_groups: tuple[int, ...]
    """For each layer of the model, the number of its group in the layout."""


def plan_cache(checkpoint: Checkpoint, config: EngineConfig) -> CachePlan:
    """Raises StartError."""
    model = checkpoint.text_config
    window = model.get("sliding_window", 128 if model.get("model_type") == "gpt_oss" else 4096)  # As in transformers.
    kinds = _layer_kinds(model, has_window=bool(window))
    if GroupKind.SLIDING_WINDOW in kinds and (type(window) is not int or window < 2):
        raise StartError(f"config.json has {_WINDOW} layers, so sliding_window must be 2 or more, not {window!r}")
    if set(kinds) == {GroupKind.RECURRENT}:
        raise StartError(f"a model of only {_LINEAR} layers is not supported")
    if config.has_draft_head and GroupKind.FULL not in kinds:
        # A head attends to everything. Sharing its blocks, the windows act as masks.
        kinds = [GroupKind.FULL if kind is GroupKind.SLIDING_WINDOW else kind for kind in kinds]

    present = [kind for kind in GroupKind if kind in kinds]
    groups = tuple(
        CacheGroup(
            kind,
            config.block_tokens,
            window if kind is GroupKind.SLIDING_WINDOW else None,
            has_draft_layers=config.has_draft_head and kind is GroupKind.FULL,
        )
        for kind in present
    )
    mode = DraftMode(config.draft_cache) if config.has_draft_head else DraftMode.NONE
    return CachePlan(
        _with_hash_unit(Layout(groups, config.block_tokens, mode), config), tuple(map(present.index, kinds))
    )


def _with_hash_unit(layout: Layout, config: EngineConfig) -> Layout:
    unit = config.hash_unit_tokens or config.block_tokens
    if config.block_tokens % unit:
        raise StartError(f"--hash-unit {unit} must divide --block-size {config.block_tokens}")
    finer = replace(layout, hash_unit_tokens=unit)
    return finer if finer.partial_hits else layout


def _layer_kinds(model: dict[str, Any], *, has_window: bool) -> list[GroupKind]:
    listed = model.get("layer_types") or []
    if not isinstance(listed, list):
        raise StartError(f"layer_types in config.json must be a list, not {listed!r}")
    if unknown := [name for name in listed if not isinstance(name, str) or name not in _KINDS]:
        raise StartError(f"layer type {unknown[0]!r} is not supported; these are: {', '.join(_KINDS)}")
    layers = _count(model, "num_hidden_layers", _count(model, "n_layer", 1))
    if not listed or model.get("model_type") in ("gpt2", "llama", "mistral", "qwen3_moe"):  # These ignore the list.
        listed = [_implied_layer_type(model, layer, has_window) for layer in range(layers)]
    return [_KINDS[name] for name in listed]


def _implied_layer_type(model: dict[str, Any], layer: int, has_window: bool) -> str:
    """What transformers takes a layer to be where the config has no list, as in many published checkpoints."""
    asks_for_window = has_window and bool(model.get("use_sliding_window"))
    match model.get("model_type"):
        case "qwen3_next" | "qwen3_5_text" | "qwen3_5_moe_text":
            return _LINEAR if (layer + 1) % _count(model, "full_attention_interval", 4) else _FULL
        case "gemma3_text":
            slides = (layer + 1) % _count(model, "sliding_window_pattern", 6) != 0
        case "gpt_oss":
            slides = layer % 2 == 0
        case "mistral":
            slides = has_window
        case "qwen2" | "qwen3":
            slides = asks_for_window and layer >= _count(model, "max_window_layers", 28, least=0)
        case "qwen2_moe":
            slides = asks_for_window and layer % 2 == 0 and layer < _count(model, "max_window_layers", 28, least=0)
        case "qwen3_moe":
            slides = asks_for_window
        case _:
            slides = False
    return _WINDOW if slides else _FULL


def _count(model: dict[str, Any], name: str, default: int, *, least: int = 1) -> int:
    value = model.get(name, default)
    if type(value) is not int or value < least:
        raise StartError(f"{name} in config.json must be an integer from {least} up, not {value!r}")
    return value
