"""Gives models with the same tokenizer file one tokenizer, as a base model and its fine-tunes have.

Each takes about half a second to prepare, and 25 MiB before its cache fills.
"""

import threading
from weakref import WeakValueDictionary

from warmroute_host.checkpoint import Checkpoint, hash_file
from warmroute_router.text.tokenizer import TextTokenizer


class SharedTokenizers:
    """Threads may share one. A tokenizer goes with its last model."""

    def __init__(self) -> None:
        self._loaded: WeakValueDictionary[bytes, TextTokenizer] = WeakValueDictionary()
        self._locks: dict[bytes, threading.Lock] = {}  # One each, so that a slow load holds up no other file's.

    def load(self, checkpoint: Checkpoint) -> TextTokenizer:
        """Raises StartError."""
        try:
            digest = hash_file(checkpoint.tokenizer_path)
        except OSError:  # The model has none, or loading will name the fault.
            return TextTokenizer(checkpoint)
        with self._locks.setdefault(digest, threading.Lock()):
            return self._loaded.get(digest) or self._loaded.setdefault(digest, TextTokenizer(checkpoint))
