"""A model's files, as routers and workers both read them. This loads neither torch nor transformers."""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import msgspec
from tokenizers import Tokenizer, models

from warmroute_host.hub import find_folder, read_json
from warmroute_proto.errors import StartError, one_line

_DESCRIPTION_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]
_NOWHERE = Path(os.devnull)
_WEIGHT_FILES = "model*.safetensors"
_WEIGHT_INDEX = "model.safetensors.index.json"
_WEIGHT_SAMPLES = 1024
_WEIGHT_SAMPLE_BYTES = 256

# A nested config leaves out whatever equals transformers' default, and the published Gemma 3 models rely on that.
_TEXT_DEFAULTS = {
    "gemma3_text": {
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "max_position_embeddings": 131_072,
        "num_hidden_layers": 26,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
    },
}


class _AddedToken(msgspec.Struct):
    id: int
    content: str


class _TokenizerFile(msgspec.Struct):
    """Read so, a large file takes milliseconds."""

    added_tokens: list[_AddedToken] = []


@dataclass(frozen=True)
class Checkpoint:
    """Every method raises StartError if the files do not allow it."""

    folder: Path
    config: dict[str, Any]
    generation_config: dict[str, Any]

    @classmethod
    def open(cls, model: str, *, weights: bool = False, revision: str | None = None) -> Self:
        """Find `model`, a folder or a hub name. Weights are downloaded only if asked for."""
        patterns = [*_DESCRIPTION_FILES, _WEIGHT_FILES, _WEIGHT_INDEX] if weights else _DESCRIPTION_FILES
        folder = find_folder(model, patterns, "model", revision)
        if not (folder / "config.json").is_file():
            raise StartError(f"model {model!r} has no config.json")
        if weights and not any(folder.glob(_WEIGHT_FILES)):
            raise StartError(f"model {model!r} has no weights in safetensors format ({_WEIGHT_FILES})")
        return cls(folder, read_json(folder / "config.json"), _optional_json(folder / "generation_config.json"))

    @classmethod
    def describe(cls, model: str, tokenizer: str | None, revision: str | None) -> Self:
        """Without weights, and from `tokenizer` if that is given. `model` is then read only for a missing config."""
        if tokenizer is None:
            return cls.open(model, revision=revision)
        folder = find_folder(tokenizer, _DESCRIPTION_FILES, "tokenizer", revision)
        return replace(cls.open(str(folder) if (folder / "config.json").is_file() else model), folder=folder)

    @staticmethod
    def find_tokenizer(source: str) -> None:
        """Fetch the files of a folder or a hub name, and see that a tokenizer is among them."""
        if not (find_folder(source, _DESCRIPTION_FILES, "tokenizer") / "tokenizer.json").is_file():
            raise StartError(f"{source!r} has no tokenizer.json")

    @classmethod
    def blank(cls) -> Self:
        """For a model whose files cannot be had. Its servers then tokenize, and have the last word on every limit."""
        return cls(_NOWHERE, {"vocab_size": 2**31, "max_position_embeddings": 2**20}, {})

    @property
    def is_blank(self) -> bool:
        return self.folder == _NOWHERE

    @property
    def text_config(self) -> dict[str, Any]:
        """The language model's settings. A multimodal checkpoint nests them."""
        nested = self.config.get("text_config")
        settings = self.config
        if isinstance(nested, dict):
            settings = {"model_type": f"{self.config.get('model_type')}_text"} | nested
        return _TEXT_DEFAULTS.get(str(settings.get("model_type")), {}) | settings

    @property
    def vocab_size(self) -> int:
        return self._size("vocab_size")

    @property
    def hidden_size(self) -> int:
        return self._size("hidden_size", "n_embd")

    @property
    def context_tokens(self) -> int:
        return self._size("max_position_embeddings", "n_positions")

    @property
    def eos_token_ids(self) -> tuple[int, ...]:
        """Those of the configs, and the tokenizer's `eos_token`, which in Qwen3.5 is another."""
        eos = (self.text_config | self.config | self.generation_config).get("eos_token_id")
        token_ids = eos if isinstance(eos, list) else [] if eos is None else [eos]
        if not all(type(token) is int and token >= 0 for token in token_ids):
            raise StartError(f"eos_token_id in {self.folder} must be a token id or a list of them, not {eos!r}")
        return tuple(dict.fromkeys([*token_ids, *self._tokenizer_eos_ids()]))

    @property
    def weight_files(self) -> list[Path]:
        return sorted(self.folder.glob(_WEIGHT_FILES))

    def chat_templates(self) -> dict[str, str]:
        """By name; the usual one is "default". Template files win over the tokenizer's config, as in transformers."""
        paths = {path.stem: path for path in self.folder.glob("additional_chat_templates/*.jinja")}
        if (default := self.folder / "chat_template.jinja").exists():
            paths["default"] = default
        try:
            if paths:
                return {name: path.read_text(encoding="utf-8-sig") for name, path in paths.items()}
            given = _optional_json(self.folder / "tokenizer_config.json").get("chat_template") or []
            return {"default": given} if isinstance(given, str) else {t["name"]: t["template"] for t in given}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise StartError(f"cannot read the chat template in {self.folder}: {one_line(error)}") from None

    def special_tokens(self) -> dict[str, str]:
        """Such as `bos_token`, for templates."""
        settings = _optional_json(self.folder / "special_tokens_map.json") | _optional_json(
            self.folder / "tokenizer_config.json"
        )
        tokens = {name: value.get("content") if isinstance(value, dict) else value for name, value in settings.items()}
        return {name: token for name, token in tokens.items() if name.endswith("_token") and isinstance(token, str)}

    @property
    def tokenizer_path(self) -> Path:
        return self.folder / "tokenizer.json"

    @property
    def has_tokenizer(self) -> bool:
        """Some models, such as Kimi's and Mistral's, come with one that only their own code can read."""
        return self.tokenizer_path.exists()

    def load_tokenizer_or_blank(self) -> Tokenizer:
        """The blank one finds no token in any text, and no text in any token. Outside servers then have to."""
        return self.load_tokenizer() if self.has_tokenizer else Tokenizer(models.BPE())

    def load_tokenizer(self) -> Tokenizer:
        path = self.tokenizer_path
        try:
            tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises nothing narrower.
            raise StartError(f"cannot read {path}: {one_line(error)}") from None
        # A file may carry the settings of its training run, which would cut prompts without a word.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def weights_digest(self) -> str:
        """Tells checkpoints apart, fine-tunes included, by evenly spread samples of their weight files."""
        digest = hashlib.sha256(self.config_digest().encode())
        for path in self.weight_files:
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(size // _WEIGHT_SAMPLES, 1)):
                    file.seek(offset)
                    digest.update(file.read(_WEIGHT_SAMPLE_BYTES))
        return digest.hexdigest()[:16]

    def exact_digest(self) -> str:
        """Like `weights_digest`, but of every byte: samples miss an edit to a few rows, or to a norm."""
        with ThreadPoolExecutor() as threads:
            digest = hashlib.sha256(b"".join(threads.map(hash_file, self.weight_files)))
        return self.config_digest() + digest.hexdigest()[:16]

    def config_digest(self) -> str:
        settings = {key: value for key, value in self.config.items() if key != "transformers_version"}
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]

    def _tokenizer_eos_ids(self) -> list[int]:
        eos = self.special_tokens().get("eos_token")
        path = self.tokenizer_path
        if eos is None or not path.exists():
            return []
        try:
            added = msgspec.json.decode(path.read_bytes(), type=_TokenizerFile).added_tokens
        except (OSError, ValueError) as error:
            raise StartError(f"cannot read {path}: {one_line(error)}") from None
        return [token.id for token in added if token.content == eos and token.id < self.vocab_size]

    def _size(self, *names: str) -> int:
        for name in names:
            if isinstance(value := self.text_config.get(name), int) and value > 0:
                return value
        kind = self.config.get("model_type")
        raise StartError(f"{self.folder / 'config.json'} (model type {kind!r}) does not give {names[0]} as an integer")


def tokenizer_digest(tokenizer: Tokenizer) -> str:
    return hashlib.sha256(tokenizer.to_str().encode()).hexdigest()[:16]


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def hash_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
