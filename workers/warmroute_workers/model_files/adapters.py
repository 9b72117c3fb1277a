"""Finds the files of PEFT adapters and gives each adapter its digest. This loads neither torch nor peft."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warmroute_host.hub import find_folder, read_json
from warmroute_proto.errors import StartError, one_line

SETTINGS_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"

PROVENANCE_SETTINGS = frozenset(
    {"auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision"}
)
"""These say how an adapter was saved, and never change what it computes."""


@dataclass(frozen=True)
class AdapterFiles:
    name: str
    settings: dict[str, Any]
    weights: Path
    digest: str


def open_adapters(sources: Iterable[tuple[str, str]]) -> tuple[AdapterFiles, ...]:
    """Takes each adapter's name with its folder or hub name. Raises StartError."""
    adapters: dict[str, AdapterFiles] = {}
    for name, source in sources:
        if not name:
            raise StartError(f"the adapter in {source!r} needs a name")
        if name in adapters:
            raise StartError(f"adapter {name!r} is given twice")
        adapters[name] = _open(name, source)
    return tuple(adapters.values())


def _open(name: str, source: str) -> AdapterFiles:
    folder = find_folder(source, [SETTINGS_FILE, WEIGHTS_FILE], f"adapter {name!r}:")
    for file_name in (SETTINGS_FILE, WEIGHTS_FILE):
        if not (folder / file_name).is_file():
            raise StartError(f"adapter {name!r}: {source} has no {file_name}")
    try:
        settings = read_json(folder / SETTINGS_FILE, shown_as=SETTINGS_FILE)
    except StartError as error:
        raise StartError(f"adapter {name!r}: {error}") from None
    try:
        return AdapterFiles(name, settings, folder / WEIGHTS_FILE, _digest(settings, folder / WEIGHTS_FILE))
    except OSError as error:
        raise StartError(f"adapter {name!r}: cannot read {WEIGHTS_FILE}: {one_line(error)}") from None


def _digest(settings: dict[str, Any], weights: Path) -> str:
    with weights.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    for key in sorted(settings.keys() - PROVENANCE_SETTINGS):
        # PEFT writes its sets as lists in any order. The order of a pattern's keys does count.
        value = sorted(settings[key], key=str) if isinstance(settings[key], list) else settings[key]
        digest.update(json.dumps([key, value]).encode())
    return digest.hexdigest()[:16]
