"""Real llama.cpp servers on loopback, with a tiny model of random weights and SmolLM2's tokenizer."""

import json
import os
import shutil
import urllib.request
from contextlib import ExitStack, contextmanager

import gguf
import numpy as np

from tests.support.commands import Command
from tests.support.ports import free_port
from tests.support.smol import SMOL
from tests.support.waiting import block_until
from warmroute_host.checkpoint import Checkpoint

CONTEXT_TOKENS = 4096
_WIDTH = 64
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_model(path):
    tokenizer = Checkpoint.open(SMOL).load_tokenizer()
    tokens = [token for token, _ in sorted(tokenizer.get_vocab().items(), key=lambda item: item[1])]
    added = tokenizer.get_added_tokens_decoder()
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_context_length(CONTEXT_TOKENS)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if at in added else gguf.TokenType.NORMAL for at in range(len(tokens))]
    )
    writer.add_token_merges([" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]])
    writer.add_eos_token_id(tokenizer.token_to_id("<|im_end|>"))
    writer.add_add_bos_token(False)
    writer.add_chat_template(_TEMPLATE)
    draw = np.random.default_rng(0)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(_WIDTH, np.float32))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", draw.normal(0, 0.1, (_WIDTH, _WIDTH)).astype(np.float32))
    is_word = np.array([token[1:].isascii() and token[1:].isalpha() and token[0] == "Ġ" for token in tokens])
    writer.add_tensor("token_embd.weight", draw.normal(0, 1, (len(tokens), _WIDTH)).astype(np.float32))
    writer.add_tensor("output.weight", (draw.normal(0, 1, (len(tokens), _WIDTH)) * is_word[:, None]).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


@contextmanager
def run_servers(model, count):
    """Yields their commands by URL, once all answer."""
    program = shutil.which(os.environ.get("LLAMA_SERVER") or "llama-server")
    assert program, "name llama.cpp's server: make test-llama LLAMA_SERVER=/path/to/llama-server"
    with ExitStack() as stack:
        running = {}
        for _ in range(count):
            port = free_port()
            flags = ("--model", model, "--alias", "tiny", "--host", "127.0.0.1", "--port", port, "--threads", 1)
            running[f"http://127.0.0.1:{port}"] = stack.enter_context(Command(*flags, "--offline", program=(program,)))
        block_until(lambda: all(_is_up(command, url) for url, command in running.items()), seconds=120)
        yield running


def _is_up(command, url):
    assert command.process.poll() is None, command.stderr[-3000:]
    try:
        return urllib.request.urlopen(f"{url}/health", timeout=5).status == 200
    except OSError:
        return False
