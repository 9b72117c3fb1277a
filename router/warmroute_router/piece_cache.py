"""Tokenizes only those pieces of a text that it has not seen before."""

import sys

from tokenizers import Tokenizer

from warmroute_proto.token_ids import pack_ids
from warmroute_router.loop_budget import spend
from warmroute_router.memo import Memo
from warmroute_router.text_cuts import LEAD, cut, find_cut_pattern

PIECE_CHARACTERS = 512
MAX_BYTES = 2**27
"""About 12 million tokens of English."""

MICROSECONDS_PER_CHARACTER = 0.5

_BRIEF_CHARACTERS = 2048
"""Only the batch call lets other threads run. But it wakes a pool of its own, which costs more than so little text."""

_Key = tuple[str, bool, str]
"""Whose piece it is, whether it comes behind another, and its text."""


class PieceCache:
    """Threads may share one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.ids: Memo[_Key] = Memo(MAX_BYTES, lambda key: sys.getsizeof(key[2]))
        self._tokenizer = tokenizer
        self._pattern = find_cut_pattern(tokenizer)
        self._lead_tokens = len(tokenizer.encode(LEAD, add_special_tokens=False).ids)

    def encode(self, text: str, owner: str) -> bytes:
        """Packed ids, without added special tokens. Owners share nothing, so timing tells none of another's text."""
        pieces = cut(text, self._pattern, PIECE_CHARACTERS) if self._pattern else [text]
        keys = [(owner, number > 0, piece) for number, piece in enumerate(pieces)]
        known = self.ids.recall(keys)
        if missing := [key for key in dict.fromkeys(keys) if key not in known]:
            new = self._tokenize(missing)
            known |= new
            if len(text) >= PIECE_CHARACTERS:  # A short text costs less to tokenize than to keep.
                self.ids.keep(new)
        return b"".join([known[key] for key in keys])

    def _tokenize(self, keys: list[_Key]) -> dict[_Key, bytes]:
        texts = [LEAD * is_later + piece for _, is_later, piece in keys]
        spend(MICROSECONDS_PER_CHARACTER * (characters := sum(map(len, texts))))
        if characters <= _BRIEF_CHARACTERS:
            results = [self._tokenizer.encode(text, add_special_tokens=False) for text in texts]
        else:
            results = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return {
            key: pack_ids(result.ids[self._lead_tokens * key[1] :]) for key, result in zip(keys, results, strict=True)
        }
