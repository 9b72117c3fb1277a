"""A model's tokenizer file, loaded once for a process.

A base model and its fine-tunes have the same file, and in `serve` both the router and the mirrors need it.
"""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from warmroute_host.checkpoint import Checkpoint, hash_file, tokenizer_digest
from warmroute_host.text_stream import Detokenizer

_Prepared = TypeVar("_Prepared")


class Vocabulary:
    """Threads may share one. Raises StartError."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.tokenizer = checkpoint.load_tokenizer_or_blank()
        self.is_missing = not checkpoint.has_tokenizer
        self.digest = tokenizer_digest(self.tokenizer)
        self.detokenizer = Detokenizer(self.tokenizer)


class ByTokenizerFile(Generic[_Prepared]):
    """Prepares each different file once, and keeps the result while it is in use. Threads may share one."""

    def __init__(self, prepare: Callable[[Checkpoint], _Prepared]) -> None:
        """What `prepare` makes must depend on the tokenizer file alone."""
        self._prepare = prepare
        self._loaded: WeakValueDictionary[bytes, _Prepared] = WeakValueDictionary()
        self._locks: dict[bytes, threading.Lock] = {}  # One each, so that a slow load holds up no other file's.

    def load(self, checkpoint: Checkpoint) -> _Prepared:
        """Raises StartError."""
        try:
            digest = hash_file(checkpoint.tokenizer_path)
        except OSError:  # The model has none, or loading will name the fault.
            return self._prepare(checkpoint)
        with self._locks.setdefault(digest, threading.Lock()):
            return self._loaded.get(digest) or self._loaded.setdefault(digest, self._prepare(checkpoint))


load_vocabulary = ByTokenizerFile(Vocabulary).load
