"""Reads a draft head's files, in any of the published layouts, and checks them against the model.

The tensors say which kind a head is, since EAGLE's own checkpoints all call themselves `LlamaForCausalLM`.
"""

import hashlib
import json
import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from warmroute_host.checkpoint import Checkpoint
from warmroute_host.hub import read_json
from warmroute_proto.errors import StartError, one_line
from warmroute_workers.model_files.downloads import HEAD_PICKLES, HEAD_SAFETENSORS, find_head

_LAYER_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_TAPS = "eagle_aux_hidden_state_layer_ids"
_DIGEST_SAMPLES = 4099

_RENAMES = {r"^model\.": "", r"^(midlayer|transformer)\.": "layers.0.", r"^fusion_fc\.": "fc."}
_TRAINING_TENSORS = re.compile(r"t2d|mask_hidden|verifier_.*|.*\.inv_freq")


class UnfitHeadError(Exception):
    """Says what is wrong with a head, without naming it."""


class Settings(msgspec.Struct, frozen=True):
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    vocab_size: int
    model_type: str = "llama"
    num_hidden_layers: int = 1
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    max_position_embeddings: int = 2048
    rope_theta: float = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    sliding_window: int | None = None
    layer_types: list[str] | None = None
    draft_vocab_size: int | None = None
    target_hidden_size: int | None = None
    logit_scale: float = 1.0
    norm_before_residual: bool = False
    norm_output: bool = False

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_dimensions(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> dict[str, Any]:
        given = self.rope_parameters or self.rope_scaling or {}
        return {"rope_type": given.get("type", "default"), "rope_theta": self.rope_theta} | given

    def window(self, layer: int) -> int | None:
        return self.sliding_window if (self.layer_types or [])[layer : layer + 1] == ["sliding_attention"] else None


@dataclass(frozen=True)
class HeadFiles:
    source: str
    settings: Settings
    tensors: dict[str, Tensor]
    """Under one spelling of their names."""
    is_eagle3: bool
    taps: tuple[int, ...]
    """The model's layers whose inputs the head reads. With none, it reads the last hidden state."""
    digest: str


def open_head(source: str, target: Checkpoint, target_layers: int) -> HeadFiles:
    """`source` is a folder or a hub name. Raises StartError."""
    folder = find_head(source)
    try:
        config = _flatten(read_json(folder / "config.json"))
        settings = _read_settings(config)
        _check_fit(settings, target)
        tensors = _read_tensors(folder)
        is_eagle3 = "layers.0.hidden_norm.weight" in tensors
        if not is_eagle3 and "fc.weight" not in tensors:
            raise UnfitHeadError("it has neither fc.weight nor a hidden_norm, so it is no EAGLE or EAGLE-3 head")
        taps = _taps(config, target_layers) if is_eagle3 else ()
        return HeadFiles(source, settings, tensors, is_eagle3, taps, _digest(settings, taps, tensors))
    except UnfitHeadError as error:
        raise StartError(f"draft head {source!r}: {error}") from None


def _digest(settings: Settings, taps: tuple[int, ...], tensors: dict[str, Tensor]) -> str:
    """Tells heads apart, by their settings and evenly spread samples of each tensor."""
    digest = hashlib.sha256(msgspec.json.encode((settings, taps)))
    for name in sorted(tensors):
        values = tensors[name].detach().flatten()
        digest.update(values[:: max(1, len(values) // _DIGEST_SAMPLES)].double().numpy().tobytes())
    return digest.hexdigest()[:16]


def _flatten(config: dict[str, Any]) -> dict[str, Any]:
    """The `speculators` format nests the layer's settings, and so do heads that were converted for vLLM."""
    if (algorithm := config.get("speculators_model_type")) not in (None, "eagle", "eagle3"):
        raise UnfitHeadError(f"speculators_model_type {algorithm!r} is not supported; these are: eagle, eagle3")
    nested = config.get("transformer_layer_config", config.get("model"))
    if not isinstance(nested, dict):
        return config
    outer = {key: value for key, value in config.items() if value is not None and key != "model_type"}
    return {"norm_before_residual": algorithm == "eagle3"} | outer | nested


def _read_settings(config: dict[str, Any]) -> Settings:
    try:
        settings = msgspec.convert(config, Settings)
    except msgspec.ValidationError as error:
        raise UnfitHeadError(f"config.json is malformed: {error}") from None
    for name, value, allowed in (
        ("model_type", settings.model_type, _LAYER_TYPES),
        ("rope type", settings.rope["rope_type"], _ROPE_TYPES),
        (
            "partial_rotary_factor",
            settings.rope.get("partial_rotary_factor", settings.partial_rotary_factor),
            (None, 1),
        ),
        ("quantization_config", config.get("quantization_config") or None, (None,)),
    ):
        if value not in allowed:
            raise UnfitHeadError(f"{name} {json.dumps(value)} is not supported in a head")
    heads = settings.num_attention_heads
    if min(heads, settings.kv_heads, settings.num_hidden_layers) < 1 or heads % settings.kv_heads:
        shape = f"{settings.num_hidden_layers} layers of {heads} heads on {settings.kv_heads} KV heads"
        raise UnfitHeadError(f"config.json is malformed: it asks for {shape}")
    return settings


def _check_fit(settings: Settings, target: Checkpoint) -> None:
    for name, own, needed in (
        ("hidden size", settings.target_hidden_size or settings.hidden_size, target.hidden_size),
        ("vocabulary size", settings.vocab_size, target.vocab_size),
    ):
        if own != needed:
            raise UnfitHeadError(f"it is made for a {name} of {own}, but the model's is {needed}")


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    paths = sorted(folder.glob(HEAD_SAFETENSORS)) or sorted(folder.glob(HEAD_PICKLES))
    if not paths:
        raise UnfitHeadError(f"it has no weights ({HEAD_SAFETENSORS} or {HEAD_PICKLES})")
    tensors = {}
    for path in paths:
        for name, tensor in _read_file(path).items():
            for pattern, replacement in _RENAMES.items():
                name = re.sub(pattern, replacement, name)
            if not _TRAINING_TENSORS.fullmatch(name):
                tensors[name] = tensor
    return tensors


def _read_file(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        return msgspec.convert(torch.load(path, map_location="cpu", weights_only=True), dict[str, Tensor])
    except (pickle.UnpicklingError, msgspec.ValidationError):  # Torch's message suggests turning the check off.
        raise UnfitHeadError(f"{path.name} is damaged, or holds more than tensors") from None
    except Exception as error:  # Damaged files come as many types.
        raise UnfitHeadError(f"cannot read {path.name}: {one_line(error)}") from None


def _taps(config: dict[str, Any], layers: int) -> tuple[int, ...]:
    """At the top of a config the ids name layers by their input. In `eagle_config` they name them by their output."""
    nested = config.get("eagle_config")
    nested = nested if isinstance(nested, dict) else {}
    if not nested.get("use_aux_hidden_state", True):
        return ()
    given, offset = (config[_TAPS], 0) if config.get(_TAPS) else (nested.get(_TAPS), 1)
    if not given:
        given, offset = [2, layers // 2, layers - 3], 0
    if not isinstance(given, list) or any(type(layer) is not int for layer in given):
        raise UnfitHeadError(f"{_TAPS} must be a list of integers, not {given!r}")
    taps = sorted({layer + offset for layer in given})
    if len(taps) < len(given) or taps[0] < 0 or taps[-1] > layers:
        raise UnfitHeadError(f"it reads the layers {given}, which are not {len(given)} of the model's {layers} layers")
    return tuple(taps)
