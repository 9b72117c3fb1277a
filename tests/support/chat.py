"""Toy chat models, and simulated workers that say what a test tells them to."""

import json
from pathlib import Path

import pytest
from tokenizers import AddedToken

from tests.support.models import TOY_EOS, byte_tokenizer, write_description

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's weather in 서울 <or> elsewhere",
        "parameters": {
            "type": "object",
            "properties": {"zone": {"enum": ["north", "south"]}, "alert": {"type": "boolean"}},
            "required": ["zone", "alert"],
            "additionalProperties": False,
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}


def write_chat_model(folder, template="hermes", markers=None, **description):
    """`markers` is "added" or "special" to make them tokens of their own. Returns the folder and the tokenizer."""
    words = [f"Ġw{number}" for number in range(2000 - 258 - len(MARKERS))]
    tokenizer = byte_tokenizer(words, adds_bos=True)
    if markers:
        tokenizer.add_tokens([AddedToken(marker, special=markers == "special", normalized=False) for marker in MARKERS])
    if not (folder / "model.safetensors").exists():
        write_description(folder, **description)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    source = (Path(__file__).parent / "templates" / f"{template}.jinja").read_text()
    (folder / "chat_template.jinja").write_text(source)
    return str(folder), tokenizer


def published_template(name):
    """From the trl package, which `make test-tools` installs."""
    path = Path(__file__).parents[2] / ".tools" / "trl" / "trl" / "chat_templates" / f"{name}.jinja"
    if not path.exists():
        pytest.skip(f"{path} is missing: run make .tools/trl/.installed")
    return path.read_text()


def say(cluster, tokenizer, text):
    """From now on, every sample is `text` and then EOS."""
    token_ids = [*tokenizer.encode(text, add_special_tokens=False).ids, TOY_EOS]
    for worker in cluster.workers.values():
        worker.core.runner._next_tokens = lambda sequence, _: [token_ids[sequence.output_tokens]]


def reference_chain(links):
    """A schema of definitions that each hold the next."""
    definitions = {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(links)}
    return {"$ref": "#/$defs/d0", "$defs": {**definitions, f"d{links}": {"type": "null"}}}
