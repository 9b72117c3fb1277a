"""llama.cpp as a contender in decode, through its own `llama-batched-bench`, which neither samples nor detokenizes."""

import json
import subprocess
from pathlib import Path

import gguf
import torch
import transformers

from benchmarks.engines.local import Prompts


class LlamaCpp:
    def __init__(self, program: Path, model: transformers.PreTrainedModel, folder: Path, threads: int) -> None:
        _write_gguf(model, folder / "model.gguf")
        self._command = [program, "--model", folder / "model.gguf", "--threads", threads, "--output-format", "jsonl"]

    def prefill(self, prompts: Prompts, shared_tokens: int = 0) -> float:
        """The program makes up prompts of these sizes each time it runs."""
        self._sizes = ["-npl", len(prompts), "-npp", len(prompts[0]), "--ctx-size", 4 * len(prompts) * len(prompts[0])]
        return 0.0

    def decode(self, steps: int) -> float:
        command = [str(part) for part in (*self._command, *self._sizes, "-ntg", steps)]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
        return json.loads(next(line for line in lines if line.startswith("{")))["t_tg"] / steps


def _write_gguf(model: transformers.PreTrainedModel, path: Path) -> None:
    """A Llama's weights in their dtype. Good for timing alone: it has no tokenizer, and keeps our rotary layout."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        own_name, weight = names.get_name(name, try_suffixes=(".weight",)), parameter.data
        if weight.dim() > 1 and weight.dtype is torch.bfloat16:
            writer.add_tensor(own_name, weight.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(own_name, weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
