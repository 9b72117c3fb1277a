"""Loads a transformers model with paged attention in place of its own."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.utils.quantization_config import Mxfp4Config

from warmroute_host.checkpoint import Checkpoint
from warmroute_proto.errors import StartError, one_line
from warmroute_workers.engine.attention import paged_attention
from warmroute_workers.engine.decoders import Decoder, FusedDecoder, StockDecoder
from warmroute_workers.engine.gpu.support import has_gpu_kernels
from warmroute_workers.engine.lora import Lora
from warmroute_workers.engine.lora_weights import load_lora
from warmroute_workers.engine.pages import KvShape
from warmroute_workers.model_files.adapters import AdapterFiles
from warmroute_workers.model_files.architectures import is_mxfp4

_ATTENTION_NAME = "warmroute"


@dataclass(frozen=True)
class Model:
    decoder: Decoder
    head: nn.Module
    """From hidden states to logits."""
    embeddings: Tensor
    lora: Lora
    kv_shape: KvShape
    widest_activation: int


def load_model(
    checkpoint: Checkpoint,
    device: torch.device,
    dtype: torch.dtype,
    adapters: Iterable[AdapterFiles],
    taps: tuple[int, ...] = (),
) -> Model:
    """Call `check_supported` first. Of a multimodal checkpoint only the language model is kept. Raises StartError."""
    transformers.AttentionInterface.register(_ATTENTION_NAME, paged_attention)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    unpacking = {"quantization_config": Mxfp4Config(dequantize=True)} if is_mxfp4(checkpoint) else {}
    try:
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint.folder,
            dtype=dtype,
            device_map=None if device.type == "cpu" else device,  # Or experts would be joined in host memory first.
            attn_implementation=_ATTENTION_NAME,
            use_safetensors=True,
            use_kernels=False,  # On a GPU, transformers would download code from the hub and run it.
            output_loading_info=True,
            **unpacking,
        )
        model, loading = loaded
        body = getattr(model.base_model, "language_model", model.base_model)
        nn.ModuleList([body, model.get_output_embeddings()]).requires_grad_(False).eval()
    except Exception as error:  # Damaged files and full memory come as many types.
        raise StartError(f"cannot load the model in {checkpoint.folder}: {one_line(error)}") from error
    if missing := sorted(loading["missing_keys"]):  # Transformers would fill them with random numbers.
        raise StartError(f"the model in {checkpoint.folder} lacks {len(missing)} weights, such as {missing[0]}")
    lora = Lora({files.digest: load_lora(files, model) for files in adapters})
    if has_gpu_kernels(device):
        from warmroute_workers.engine.gpu.modules import replace_modules

        replace_modules(body)
    config = body.config
    kv_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_dimensions = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    decoder = FusedDecoder if config.model_type in FusedDecoder.MODEL_TYPES else StockDecoder
    return Model(
        decoder=decoder(body, lora.make_linear, taps),
        head=lora.make_linear(model.get_output_embeddings()),
        embeddings=body.get_input_embeddings().weight.data,
        lora=lora,
        kv_shape=(2, kv_heads, head_dimensions),
        widest_activation=max(getattr(config, "intermediate_size", 0), 4 * config.hidden_size),
    )
