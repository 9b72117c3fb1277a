"""Gives models with the same tokenizer file one tokenizer, as a base model and its fine-tunes have.

Each takes about half a second to prepare, and 25 MiB before its cache fills.
"""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from warmroute_host.checkpoint import Checkpoint, hash_file

_Tokenizer = TypeVar("_Tokenizer")


class SharedTokenizers(Generic[_Tokenizer]):
    """Threads may share one. A tokenizer goes with its last model."""

    def __init__(self, prepare: Callable[[Checkpoint], _Tokenizer]) -> None:
        """What `prepare` makes must depend on the tokenizer file alone."""
        self._prepare = prepare
        self._loaded: WeakValueDictionary[bytes, _Tokenizer] = WeakValueDictionary()
        self._locks: dict[bytes, threading.Lock] = {}  # One each, so that a slow load holds up no other file's.

    def load(self, checkpoint: Checkpoint) -> _Tokenizer:
        """Raises StartError."""
        try:
            digest = hash_file(checkpoint.tokenizer_path)
        except OSError:  # The model has none, or loading will name the fault.
            return self._prepare(checkpoint)
        with self._locks.setdefault(digest, threading.Lock()):
            return self._loaded.get(digest) or self._loaded.setdefault(digest, self._prepare(checkpoint))
