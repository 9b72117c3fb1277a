"""The sizes of published models, as the settings of their configs."""

_LLAMA_3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHAPES = {
    "llama-3.1-8b": {
        "model_type": "llama",
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128_256,
        "max_position_embeddings": 131_072,
        "rope_parameters": {**_LLAMA_3_ROPE, "rope_theta": 5e5, "original_max_position_embeddings": 8192},
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": 151_936,
        "max_position_embeddings": 40_960,
    },
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
    "qwen3.5-9b": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "vocab_size": 248_320,
        "max_position_embeddings": 262_144,
    },
    "gemma-3-4b": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 34,
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "sliding_window": 1024,
    },
}


def describe_shape(folder, name, **settings):
    """Write its config and a tokenizer of its vocabulary's size, without weights. Returns the config."""
    import transformers

    from tests.support.models import TOY_EOS, byte_tokenizer

    config = transformers.AutoConfig.for_model(
        **{**SHAPES[name], "dtype": "bfloat16", "bos_token_id": 0, "eos_token_id": TOY_EOS, **settings}
    )
    config.save_pretrained(folder)
    byte_tokenizer([f"Ġw{number}" for number in range(config.vocab_size - 258)]).save(str(folder / "tokenizer.json"))
    return config


def write_shape(folder, name, device, **settings):
    """With random weights, which are made on `device`."""
    import torch
    import transformers

    config = describe_shape(folder, name, **settings)
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder, max_shard_size="4GB")
    return str(folder)
