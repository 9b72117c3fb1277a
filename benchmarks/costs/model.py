"""The model that every contender serves: a real tokenizer, a long context, and a published template with tools."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from warmroute.cli.demo import MODEL, REVISION

CONTEXT_TOKENS = 140_000
_TEMPLATES = Path(__file__).parents[2] / ".tools" / "trl" / "trl" / "chat_templates"


@contextmanager
def model_folder(template: str) -> Iterator[str]:
    """`template` names one of those in the trl package."""
    template_path = _TEMPLATES / f"{template}.jinja"
    if not template_path.exists():
        raise click.ClickException(f"{template_path} is missing; `make .tools/trl/.installed` fetches the templates")
    disable_progress_bars()
    source = Path(snapshot_download(MODEL, revision=REVISION, allow_patterns=["*.json"], ignore_patterns=["*/*"]))
    with tempfile.TemporaryDirectory() as folder:
        for path in source.glob("*.json"):
            shutil.copyfile(path, Path(folder, path.name))
        shutil.copyfile(template_path, Path(folder, "chat_template.jinja"))
        config = json.loads((source / "config.json").read_text()) | {"max_position_embeddings": CONTEXT_TOKENS}
        Path(folder, "config.json").write_text(json.dumps(config))
        yield folder
