"""Cuts a prompt to `truncate_prompt_tokens`, as vLLM does."""

from warmroute_proto.token_ids import ID_BYTES
from warmroute_router.request import Truncation

MAX_UNCUT_TOKENS = 2**20
"""A text is tokenized whole before it is cut, and that takes memory."""


def truncate(token_ids: bytes, bare_ids: bytes, truncation: Truncation, context_tokens: int) -> bytes:
    """`bare_ids` lack the special tokens that the tokenizer added, such as BOS. Those stay if there is room."""
    size = (context_tokens - 1 if truncation.tokens < 0 else truncation.tokens) * ID_BYTES
    if len(token_ids) <= size:
        return token_ids
    added_size = len(token_ids) - len(bare_ids)
    start = next((at for at in range(0, added_size + 1, ID_BYTES) if token_ids.startswith(bare_ids, at)), None)
    if start is None or added_size > size:
        return _cut(token_ids, size, truncation)
    return token_ids[:start] + _cut(bare_ids, size - added_size, truncation) + token_ids[start + len(bare_ids) :]


def _cut(token_ids: bytes, size: int, truncation: Truncation) -> bytes:
    return token_ids[len(token_ids) - size :] if truncation.keeps_end else token_ids[:size]
