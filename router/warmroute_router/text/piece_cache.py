"""Tokenizes only those pieces of a text that it has not seen before.

A text is looked up in long *stretches*, so that a known one takes few steps. Only a stretch that is new is cut into
short *pieces*, so that little is tokenized again.
"""

import json
import sys

from tokenizers import Tokenizer

from warmroute_index.memo import Memo
from warmroute_proto.token_ids import ID_BYTES, pack_ids
from warmroute_router.errands import leave_the_loop
from warmroute_router.text.cuts import LEAD, cut, find_cut_pattern
from warmroute_router.text.words import find_word_encoder

STRETCH_CHARACTERS, PIECE_CHARACTERS = 4096, 256
MAX_BYTES = 2**27
"""About 7 million tokens of English."""

_BRIEF_CHARACTERS = 2048
"""Only the batch call lets other threads run. But it wakes a pool of its own, which costs more than so little text."""
_WORDWISE_CHARACTERS = 16_384
"""Going word by word costs least, but holds up other threads too."""

_Key = tuple[str, bool, str]
"""Whose piece it is, whether it comes behind another, and its text."""


class PieceCache:
    """A tokenizer with a memory of pieces. Threads may share one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.ids: Memo[_Key, bytes] = Memo(MAX_BYTES, lambda key, ids: sys.getsizeof(key[2]) + len(ids))
        self._tokenizer = tokenizer
        settings = json.loads(tokenizer.to_str())
        self._pattern = find_cut_pattern(tokenizer, settings)
        self._words = find_word_encoder(tokenizer, settings)
        self._lead_bytes = ID_BYTES * len(tokenizer.encode(LEAD, add_special_tokens=False).ids)

    def encode(self, text: str, owner: str) -> bytes:
        """Packed ids, without added special tokens. Owners share nothing, so timing tells none of another's text."""
        stretches = self._cut((owner, False, text), STRETCH_CHARACTERS)
        known = self.ids.recall(stretches)
        pieces = {key: self._cut(key, PIECE_CHARACTERS) for key in stretches if key not in known}
        if pieces:
            wanted = {key: None for own in pieces.values() for key in own}
            known |= self.ids.recall(wanted)
            new = self._tokenize([key for key in wanted if key not in known])
            known |= new
            joined = {key: b"".join([known[piece] for piece in own]) for key, own in pieces.items()}
            known |= joined
            if len(text) >= PIECE_CHARACTERS:  # A short text costs less to tokenize than to keep.
                joined.pop(stretches[-1], None)  # The next turn makes it longer.
                self.ids.keep(new | joined)
        return b"".join([known[key] for key in stretches])

    def _cut(self, key: _Key, least_characters: int) -> list[_Key]:
        owner, is_later, text = key
        first, *later = cut(text, self._pattern, least_characters) if self._pattern else [text]
        return [(owner, is_later, first), *[(owner, True, piece) for piece in later]]

    def _tokenize(self, keys: list[_Key]) -> dict[_Key, bytes]:
        texts = [LEAD * is_later + piece for _, is_later, piece in keys]
        known: dict[str, bytes] = {}
        if self._words and sum(map(len, texts)) <= _WORDWISE_CHARACTERS:
            known = {text: ids for text in texts if (ids := self._words.encode(text))}
        known |= self._ask_library([text for text in texts if text not in known])
        return {key: known[text][self._lead_bytes * key[1] :] for key, text in zip(keys, texts, strict=True)}

    def _ask_library(self, texts: list[str]) -> dict[str, bytes]:
        if sum(map(len, texts)) <= _BRIEF_CHARACTERS:
            results = [self._tokenizer.encode(text, add_special_tokens=False) for text in texts]
        else:
            leave_the_loop()
            results = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return {text: pack_ids(result.ids) for text, result in zip(texts, results, strict=True)}
