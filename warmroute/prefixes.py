"""The hash chain and the hit rule, for use without a cluster."""

from collections.abc import Container, Iterable

from warmroute_index.hashing import chain, pickle_encoding
from warmroute_index.hit_rule import hit_tokens
from warmroute_index.layout import Layout
from warmroute_proto.token_ids import pack_ids


def block_hashes(tokens: Iterable[int], extra: object = None, *, block_size: int = 16) -> list[bytes]:
    """The SHA-256 digest of each full block of `tokens`. A partial tail has none.

    A digest covers every token up to the end of its block, and `extra`: whatever else changes the KV, such as
    an adapter or a tenant.
    """
    layout = Layout.full_attention(block_size)
    return chain(pack_ids(list(tokens)), pickle_encoding(extra), layout.hash_unit_tokens)


def cache_hit_tokens(
    cache: Container[bytes], tokens: Iterable[int], extra: object = None, *, block_size: int = 16
) -> int:
    """How many of `tokens` need no prefill, if `cache` holds digests from `block_hashes`.

    The hit stops at the first missing block. It never includes the last token, which must run to give logits.
    """
    tokens = list(tokens)
    digests = block_hashes(tokens, extra, block_size=block_size)
    layout = Layout.full_attention(block_size)
    return hit_tokens(layout, len(tokens), lambda _, end: digests[end // block_size - 1] in cache)
