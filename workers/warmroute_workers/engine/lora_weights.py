"""Reads a PEFT LoRA adapter against the model that it is for.

Whatever would make PEFT compute something else than a plain low-rank update is refused by name. So is a setting
that is switched on and unknown here, since PEFT gains new variants with most releases.
"""

import json
import math
import re
from typing import Any

import msgspec
import safetensors.torch
import torch
from torch import Tensor, nn

from warmroute_proto.errors import StartError, one_line
from warmroute_workers.engine.linear import is_linear, weight_of
from warmroute_workers.engine.lora import LowRank
from warmroute_workers.model_files.adapters import PROVENANCE_SETTINGS, SETTINGS_FILE, WEIGHTS_FILE, AdapterFiles

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")

_HARMLESS_SETTINGS = PROVENANCE_SETTINGS | {
    # The names and shapes of the saved weights say all that these do.
    *("exclude_modules", "fan_in_fan_out", "layers_pattern", "layers_to_transform", "target_modules", "task_type"),
    # These matter only in training, or beside a setting that is refused.
    *("eva_config", "lora_dropout", "megatron_core", "qalora_group_size", "runtime_config"),
}
_ALLOWED_VALUES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The other ways to start, such as PiSSA, change the base model's weights.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}

_ROUNDING = 2**-7
"""How far two copies of a weight can be apart after a trip through bfloat16."""


class _UnusableError(Exception):
    pass


class _Scaling(msgspec.Struct):
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None

    def rank(self, module: str) -> int:
        return int(_first_match(self.rank_pattern or {}, module, self.r))

    def scale(self, module: str) -> float:
        alpha, rank = _first_match(self.alpha_pattern or {}, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def load_lora(files: AdapterFiles, model: nn.Module) -> dict[nn.Module, LowRank]:
    """The update to each of the model's linear layers that the adapter targets. Raises StartError."""
    try:
        scaling = _read_settings(files.settings)
        factors = _read_factors(files, model)
        modules = dict(model.named_modules())
        updates = {}
        for name, pair in factors.items():
            if name not in modules or not is_linear(modules[name]):
                raise _UnusableError(f"it targets {name}, which is no linear layer of this model")
            updates[modules[name]] = _low_rank(name, pair, weight_of(modules[name]), scaling)
    except (_UnusableError, torch.OutOfMemoryError) as error:
        raise StartError(f"adapter {files.name!r}: {one_line(error)}") from None
    return updates


def _read_settings(settings: dict[str, Any]) -> _Scaling:
    for key, value in settings.items():
        if key in _HARMLESS_SETTINGS or key in _Scaling.__struct_fields__:
            continue
        is_supported = value in _ALLOWED_VALUES[key] if key in _ALLOWED_VALUES else not value
        if not is_supported:
            raise _UnusableError(f"{key}={json.dumps(value)} in {SETTINGS_FILE} is not supported")
    try:
        return msgspec.convert(settings, _Scaling)
    except msgspec.ValidationError as error:
        raise _UnusableError(f"{SETTINGS_FILE} is malformed: {error}") from None


def _read_factors(files: AdapterFiles, model: nn.Module) -> dict[str, dict[str, Tensor]]:
    """By module name, then by "A" and "B"."""
    try:
        tensors = safetensors.torch.load_file(files.weights)
    except (OSError, safetensors.SafetensorError) as error:
        raise _UnusableError(f"cannot read {WEIGHTS_FILE}: {error}") from None
    if embedding := next((key for key in tensors if ".lora_embedding_" in key), None):
        raise _UnusableError(f"adapters on embeddings are not supported, and it has {embedding}")
    parameters = dict(model.named_parameters(remove_duplicate=False))
    factors: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        name = key.removeprefix(_PREFIX)
        if match := _FACTOR.fullmatch(name):
            factors.setdefault(match[1], {})[match[2]] = tensor
        # With lm_head among its targets, PEFT also saves the embeddings, though it has not trained them.
        elif not _is_copy(tensor, parameters.get(name.replace(".base_layer.", "."))):
            raise _UnusableError(f"{name} is neither a LoRA factor nor a copy of the base model's weight")
    if not factors:
        raise _UnusableError(f"{WEIGHTS_FILE} holds no LoRA weights")
    return factors


def _is_copy(saved: Tensor, own: Tensor | None) -> bool:
    if own is None or saved.shape != own.shape:
        return False
    slices = zip(saved.split(4096), own.split(4096), strict=True)  # Embeddings take gigabytes in float32.
    return all(torch.allclose(a.float(), b.float().cpu(), rtol=_ROUNDING, atol=1e-6) for a, b in slices)


def _low_rank(name: str, pair: dict[str, Tensor], weight: Tensor, scaling: _Scaling) -> LowRank:
    (outputs, inputs), rank = weight.shape, scaling.rank(name)
    if rank < 1:
        raise _UnusableError(f"the rank of {name} must be at least 1, not {rank}")
    for factor, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
        if factor not in pair:
            raise _UnusableError(f"{name}.lora_{factor} is missing")
        if pair[factor].shape != shape:
            raise _UnusableError(
                f"{name}.lora_{factor} has shape {tuple(pair[factor].shape)}, "
                f"but this model and a rank of {rank} need {shape}"
            )
    down, up = (pair[factor].to(weight.device, torch.float32) for factor in "AB")
    return LowRank(down, up * scaling.scale(name))


def _first_match(patterns: dict[str, int] | dict[str, float], module: str, default: float) -> float:
    """PEFT's rule: a key is a regular expression for the last dotted parts of a module's name."""
    try:
        return next((value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module)), default)
    except re.error as error:
        raise _UnusableError(f"a key of rank_pattern or alpha_pattern is no regular expression: {error}") from None
