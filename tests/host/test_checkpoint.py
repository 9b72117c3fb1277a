import json
import random
from pathlib import Path

import pytest

from tests.support.models import toy_tokenizer, write_description
from tests.support.smol import SMOL
from warmroute_host.checkpoint import Checkpoint
from warmroute_proto.errors import StartError


@pytest.mark.parametrize("model", [SMOL, "distilbert/distilgpt2"])
def test_the_tokenizer_gives_the_ids_that_transformers_gives(model):
    from transformers import AutoTokenizer

    text = "<|im_start|>user\nIt's 12345  o'clock,\t안녕 👩‍👩‍👧 <|endoftext|>\r\n"
    assert Checkpoint.open(model).load_tokenizer().encode(text).ids == AutoTokenizer.from_pretrained(model).encode(text)


def test_truncation_and_padding_saved_in_a_tokenizer_are_turned_off(tmp_path):
    tokenizer = toy_tokenizer()
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=20)
    loaded = Checkpoint.open(write_description(tmp_path, tokenizer=tokenizer)).load_tokenizer()
    assert len(loaded.encode("0123456789").ids) == 10


def test_the_generation_config_names_the_end_of_sequence_tokens(tmp_path):
    assert Checkpoint.open(write_description(tmp_path, generation={"eos_token_id": [4, 5]})).eos_token_ids == (4, 5)


def test_the_digest_follows_the_weights_and_not_the_folder(tmp_path):
    weights = random.Random(0).randbytes(2**20)
    tuned = weights[:500_000] + bytes(4096) + weights[504_096:]
    digests = []
    for name, content in (("a", weights), ("copy", weights), ("tuned", tuned)):
        folder = write_description(tmp_path / name)
        Path(folder, "model.safetensors").write_bytes(content)
        digests.append(Checkpoint.open(folder, weights=True).weights_digest())
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_a_windows_editor_saved_is_read(tmp_path, encoding):
    path = Path(write_description(tmp_path), "config.json")
    path.write_text(path.read_text().replace(", ", ",\r\n"), encoding=encoding)
    assert Checkpoint.open(str(tmp_path)).vocab_size == 2000


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", "{", "config.json: Expecting"),
        ("config.json", "[]", "JSON object"),
        ("config.json", "{}", "does not give vocab_size"),
        ("generation_config.json", '{"eos_token_id": ["1"]}', "eos_token_id"),
        ("tokenizer.json", None, "tokenizer.json"),
        ("model.safetensors", None, "no weights"),
    ],
)
def test_a_broken_folder_is_named(tmp_path, name, content, named):
    folder = write_description(tmp_path)
    (tmp_path / "model.safetensors").touch()
    (tmp_path / name).unlink() if content is None else (tmp_path / name).write_text(content)

    def read_all():
        checkpoint = Checkpoint.open(folder, weights=True)
        return checkpoint.load_tokenizer(), checkpoint.vocab_size, checkpoint.eos_token_ids

    with pytest.raises(StartError, match=named):
        read_all()


def test_a_multimodal_config_gives_its_language_models_settings_with_their_defaults(tmp_path):
    text = {"model_type": "gemma3_text", "num_hidden_layers": 34, "sliding_window": 1024}
    config = {"model_type": "gemma3", "eos_token_id": [1, 106], "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(config))
    checkpoint = Checkpoint.open(str(tmp_path))
    assert (checkpoint.vocab_size, checkpoint.context_tokens, checkpoint.eos_token_ids) == (262_208, 131_072, (1, 106))
    assert checkpoint.text_config.items() >= {**text, "sliding_window_pattern": 6}.items()
