"""The router's one use of the tokenizer library."""

from collections.abc import Sequence

from warmroute_proto.checkpoint import Checkpoint, tokenizer_digest

_NORMALIZER_SHRINKAGE = 3
"""Unicode normalization joins at most about this many characters into one."""


class TextTokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tokenizer = checkpoint.load_tokenizer()
        self.digest = tokenizer_digest(self._tokenizer)
        self._max_token_characters = _NORMALIZER_SHRINKAGE * max(map(len, self._tokenizer.get_vocab()))

    def fewest_tokens(self, text: str) -> int:
        """A bound that costs nothing, to refuse a huge text without tokenizing it."""
        return len(text) // self._max_token_characters

    def encode(self, text: str) -> list[int]:
        # Unlike `encode`, the batch call lets other threads run.
        ids: list[int] = self._tokenizer.encode_batch_fast([text])[0].ids
        return ids

    def decode(self, token_ids: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(list(token_ids), skip_special_tokens=False)
        return text
