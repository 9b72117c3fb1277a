"""Tokenizes only those pieces of a text that it has not seen before."""

import sys
import threading
from collections import OrderedDict

from tokenizers import Tokenizer

from warmroute_proto.token_ids import pack_ids
from warmroute_router.text_cuts import LEAD, cut, find_cut_pattern

PIECE_CHARACTERS = 512
MAX_BYTES = 2**28
"""About 25 million tokens of English."""

_ENTRY_BYTES = 300
"""What Python spends on an entry beside its text and ids."""

_Key = tuple[str, bool, str]
"""Whose piece it is, whether it comes behind another, and its text."""


class PieceCache:
    """Threads may share one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.used_bytes = 0
        self._tokenizer = tokenizer
        self._pattern = find_cut_pattern(tokenizer)
        self._lead_tokens = len(tokenizer.encode(LEAD, add_special_tokens=False).ids)
        self._ids: OrderedDict[_Key, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def encode(self, text: str, owner: str) -> bytes:
        """Packed ids, without added special tokens. Owners share nothing, so timing tells none of another's text."""
        pieces = cut(text, self._pattern, PIECE_CHARACTERS) if self._pattern else [text]
        keys = [(owner, number > 0, piece) for number, piece in enumerate(pieces)]
        with self._lock:
            known = {key: self._ids[key] for key in keys if key in self._ids}
        if new := [key for key in dict.fromkeys(keys) if key not in known]:
            # Unlike `encode`, the batch call lets other threads run.
            texts = [LEAD * is_later + piece for _, is_later, piece in new]
            for key, result in zip(
                new, self._tokenizer.encode_batch_fast(texts, add_special_tokens=False), strict=True
            ):
                known[key] = pack_ids(result.ids[self._lead_tokens * key[1] :])
        if len(text) >= PIECE_CHARACTERS:  # A short text costs less to tokenize than to keep.
            self._keep(known)
        return b"".join([known[key] for key in keys])

    def _keep(self, entries: dict[_Key, bytes]) -> None:
        with self._lock:
            for key, ids in entries.items():
                if key in self._ids:
                    self._ids.move_to_end(key)
                else:
                    self._ids[key] = ids
                    self.used_bytes += _size(key, ids)
            while self.used_bytes > MAX_BYTES:
                self.used_bytes -= _size(*self._ids.popitem(last=False))


def _size(key: _Key, ids: bytes) -> int:
    return _ENTRY_BYTES + sys.getsizeof(key[2]) + len(ids)
