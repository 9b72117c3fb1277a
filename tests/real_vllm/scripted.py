"""A tiny model that real vLLM serves quickly, with any chat template, and that says what a test tells it to."""

import json
from pathlib import Path

from tokenizers import AddedToken

from tests.real_vllm.servers import Server
from tests.support.smol import SMOL
from warmroute_host.checkpoint import Checkpoint

END = "<|im_end|>"
MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
CONTEXT_TOKENS = 65_536


def marked_tokenizer():
    tokenizer = Checkpoint.open(SMOL).load_tokenizer()
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
    return tokenizer


def write_tiny_model(folder, template, answers=None):
    """One layer of random weights, and SmolLM2's tokenizer with Qwen's markers."""
    import torch
    import transformers

    tokenizer = marked_tokenizer()
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=tokenizer.get_vocab_size(),
        max_position_embeddings=CONTEXT_TOKENS,
        eos_token_id=tokenizer.token_to_id(END),
        **sizes,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, chat_template=template)
    wrapped.save_pretrained(folder)
    set_answers(folder, answers or {})
    return str(folder)


def set_answers(folder, answers):
    """The model gives the answer whose key stands last in its prompt. Each ends in `END`. This works while it runs."""
    (Path(folder) / "answers.json").write_text(json.dumps(answers))


def scripted_server(*flags):
    own = ("--logits-processors", "scripted_answers:ScriptedAnswers", "--max-model-len", CONTEXT_TOKENS)
    sizes = ("--block-size", 32, "--dtype", "float32", "--kv-cache-memory-bytes", 2**28)
    return Server((*own, *sizes, *flags), {"PYTHONPATH": str(Path(__file__).with_name("plugin"))})
