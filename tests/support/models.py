"""Small models made on the spot."""

import json
import warnings

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

TOY_VOCAB_SIZE, TOY_CONTEXT_TOKENS = 2000, 32768
TOY_EOS = 1
HYBRID_WINDOW_TOKENS = 12
HYBRIDS = {
    "gpt_oss": {
        "sliding_window": HYBRID_WINDOW_TOKENS,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "max_position_embeddings": 131_072,  # What its default rope scaling is for.
    },
    "gemma3_text": {
        "num_hidden_layers": 3,
        "sliding_window_pattern": 3,
        "sliding_window": HYBRID_WINDOW_TOKENS,
        "query_pre_attn_scalar": 24,
        "tie_word_embeddings": False,  # Tied, a random model only repeats its last token.
    },
    "qwen3_next": {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 12,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
}


def byte_tokenizer(words=(), *, adds_bos=False):
    """Byte-level, like GPT-2's. Without merges, ASCII text has one token for each character."""
    entries = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *words]
    tokenizer = Tokenizer(models.BPE({entry: number for number, entry in enumerate(entries)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


def piece_tokenizer():
    """SentencePiece style, like Llama 2's: a space mark in front, and byte tokens for unknown characters."""
    entries = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyz", "▁a", "▁w"]
    vocabulary = {entry: number for number, entry in enumerate(entries)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "w")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    return tokenizer


def toy_tokenizer(**settings):
    return byte_tokenizer([f"Ġw{number}" for number in range(TOY_VOCAB_SIZE - 258)], **settings)


def write_description(folder, *, tokenizer=None, generation=None, **config):
    folder.mkdir(exist_ok=True)
    defaults = {"vocab_size": TOY_VOCAB_SIZE, "max_position_embeddings": TOY_CONTEXT_TOKENS, "eos_token_id": TOY_EOS}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **defaults, **config}))
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    (tokenizer or toy_tokenizer()).save(str(folder / "tokenizer.json"))
    return str(folder)


def write_checkpoint(folder, model_type="llama", *, saved_dtype="float32", embedding_scale=1, **settings):
    """Random weights, large enough that attention matters, with biases and norms that are not neutral.

    With an `embedding_scale` of 100 the last token mostly decides the next, which a draft head can learn.
    """
    import torch
    import transformers

    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 2048}
    if model_type != "gpt2":
        sizes |= {"intermediate_size": 96, "num_key_value_heads": 2}
    tokens = {"vocab_size": TOY_VOCAB_SIZE, "bos_token_id": 0, "eos_token_id": TOY_EOS}
    config = transformers.AutoConfig.for_model(model_type, **{"initializer_range": 0.15, **sizes, **tokens, **settings})
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # At the usual rates a state forgets within a few tokens, which hides a wrong one.
            parameter.data = torch.linspace(-6, -1, len(parameter))
        elif parameter.dim() == 1 or name.endswith("_bias"):
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.get_input_embeddings().weight.data *= embedding_scale
    model.to(getattr(torch, saved_dtype)).save_pretrained(folder)
    toy_tokenizer().save(str(folder / "tokenizer.json"))
    return str(folder)


def write_hybrid(folder, kind, **settings):
    """One of `HYBRIDS`: full attention mixed with sliding windows or with recurrent layers."""
    return write_checkpoint(folder, kind, **{"head_dim": 16, **HYBRIDS[kind], **settings})


def write_adapter(folder, base_model, seed=0, *, strength=0.05, **lora_settings):
    """A PEFT LoRA adapter for a folder or hub name. `strength` is the spread of its B factors, which PEFT zeroes."""
    import peft
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(base_model, dtype=torch.float32)
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM", **lora_settings}
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):  # PEFT remarks on Conv1D, tied weights and lm_head.
        model = peft.get_peft_model(model, peft.LoraConfig(**settings))
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(std=strength)
        # Left to decide this itself, PEFT would ask the hub about the base model.
        model.save_pretrained(folder, save_embedding_layers="lm_head" in settings["target_modules"])
    return str(folder)


def write_simulated_adapter(folder, seed=0):
    """Files that only a simulated worker takes for an adapter. Each seed gives another digest."""
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    (folder / "adapter_model.safetensors").write_text(f"weights {seed}")
    return str(folder)
