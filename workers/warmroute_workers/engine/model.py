"""Loads a transformers model with paged attention in place of its own."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn

from warmroute_proto.checkpoint import Checkpoint
from warmroute_proto.errors import StartError, one_line
from warmroute_workers.adapters import AdapterFiles
from warmroute_workers.engine.attention import paged_attention
from warmroute_workers.engine.decoders import Decoder, FusedDecoder, StockDecoder
from warmroute_workers.engine.lora import Lora
from warmroute_workers.engine.lora_weights import load_lora

SUPPORTED_MODEL_TYPES = ("gpt2", "llama", "mistral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
_ATTENTION_NAME = "warmroute"


@dataclass(frozen=True)
class Model:
    decoder: Decoder
    head: nn.Module
    """From hidden states to logits."""
    lora: Lora
    layers: int
    kv_heads: int
    head_dimensions: int
    widest_activation: int


def load_model(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, adapters: Iterable[AdapterFiles]
) -> Model:
    """Raises StartError."""
    _check_supported(checkpoint)
    transformers.AttentionInterface.register(_ATTENTION_NAME, paged_attention)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    try:
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint.folder,
            dtype=dtype,
            attn_implementation=_ATTENTION_NAME,
            use_safetensors=True,
            output_loading_info=True,
        )
        model, loading = loaded
        model.requires_grad_(False).eval().to(device)
    except Exception as error:  # Damaged files and full memory come as many types.
        raise StartError(f"cannot load the model in {checkpoint.folder}: {one_line(error)}") from error
    if missing := sorted(loading["missing_keys"]):  # Transformers would fill them with random numbers.
        raise StartError(f"the model in {checkpoint.folder} lacks {len(missing)} weights, such as {missing[0]}")
    lora = Lora({files.digest: load_lora(files, model) for files in adapters}, device)
    config = model.config
    decoder = FusedDecoder if config.model_type in FusedDecoder.MODEL_TYPES else StockDecoder
    return Model(
        decoder=decoder(model.base_model, lora.make_linear),
        head=lora.make_linear(model.get_output_embeddings()),
        lora=lora,
        layers=config.num_hidden_layers,
        kv_heads=getattr(config, "num_key_value_heads", None) or config.num_attention_heads,
        head_dimensions=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        widest_activation=max(getattr(config, "intermediate_size", 0), 4 * config.hidden_size),
    )


def _check_supported(checkpoint: Checkpoint) -> None:
    config = checkpoint.config
    if (kind := config.get("model_type")) not in SUPPORTED_MODEL_TYPES:
        raise StartError(f"model type {kind!r} is not supported; these are: {', '.join(SUPPORTED_MODEL_TYPES)}")
    if config.get("quantization_config"):
        raise StartError("quantized models are not supported: config.json has a quantization_config")
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if "longrope" in (rope.get("rope_type"), rope.get("type")):
        raise StartError("rope type 'longrope' is not supported: it changes a prefix's KV as the sequence grows")
