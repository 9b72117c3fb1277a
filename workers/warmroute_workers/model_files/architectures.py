"""Which models the torch engine runs. This needs only their config, so a refusal comes before any weights."""

import json

from warmroute_host.checkpoint import Checkpoint
from warmroute_proto.errors import StartError

SUPPORTED_MODEL_TYPES = (
    *("gemma3", "gemma3_text", "gpt2", "gpt_oss", "llama", "mistral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
    *("qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
)
_UNSUPPORTED_SETTINGS = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")


def check_supported(checkpoint: Checkpoint) -> None:
    """Raises StartError."""
    config = checkpoint.text_config
    for kind in (checkpoint.config.get("model_type"), config.get("model_type")):
        if kind not in SUPPORTED_MODEL_TYPES:
            raise StartError(f"model type {kind!r} is not supported; these are: {', '.join(SUPPORTED_MODEL_TYPES)}")
    if (checkpoint.config | config).get("quantization_config") and not is_mxfp4(checkpoint):
        raise StartError("quantized models are not supported, but for gpt-oss in MXFP4: see quantization_config")
    for setting in _UNSUPPORTED_SETTINGS:
        if config.get(setting):
            raise StartError(f"{setting}={json.dumps(config[setting])} in config.json is not supported")
    if config.get("is_causal") is False:
        raise StartError("is_causal=false in config.json is not supported")
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    for each in (rope, *rope.values()):  # Gemma 3 has settings for each kind of layer.
        if isinstance(each, dict) and "longrope" in (each.get("rope_type"), each.get("type")):
            raise StartError("rope type 'longrope' is not supported: it changes a prefix's KV as the sequence grows")


def is_mxfp4(checkpoint: Checkpoint) -> bool:
    """The form in which gpt-oss is published. Its experts are unpacked on loading, which loses nothing."""
    match checkpoint.config:
        case {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}:
            return True
    return False
