"""Finds the folder of a model or an adapter, and reads its settings. Both functions raise StartError."""

import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from warmroute_proto.errors import StartError, one_line


class _SlowDownloadBar(tqdm):
    """Stays hidden when the files are here already."""

    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **{**settings, "delay": 1.0, "leave": False})  # type: ignore[no-untyped-call]


def find_folder(source: str, patterns: list[str], subject: str, revision: str | None = None) -> Path:
    """`source` is a folder, or a hub name from which `patterns` are fetched. Errors start with `subject`."""
    folder = os.path.expanduser(source)
    if os.path.isdir(folder):
        return Path(folder)
    if source.startswith(("/", ".", "~")):
        raise StartError(f"{subject} folder {source!r} does not exist")
    try:
        settings: dict[str, Any] = {"revision": revision, "allow_patterns": patterns, "tqdm_class": _SlowDownloadBar}
        return Path(huggingface_hub.snapshot_download(source, **settings))
    except RevisionNotFoundError:
        raise StartError(f"{subject} {source!r} has no revision {revision!r}") from None
    except GatedRepoError:
        raise StartError(f"{subject} {source!r} is gated: accept its terms on the hub and set HF_TOKEN") from None
    except (HFValidationError, RepositoryNotFoundError):
        raise StartError(f"{subject} {source!r} is neither a folder nor a hub model that you can read") from None
    except Exception as error:  # Network faults come in the types of the hub's HTTP client.
        raise StartError(f"{subject} {source!r} is no folder, and downloading it failed: {one_line(error)}") from None


def read_json(path: Path, shown_as: str | None = None) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartError(f"cannot read {shown_as or path}: {one_line(error)}") from None
    if not isinstance(content, dict):
        raise StartError(f"{shown_as or path} must hold a JSON object")
    return content
