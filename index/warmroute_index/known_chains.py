"""Hashes prompts, and skips the *stretches* of ids that it has hashed before.

A stretch is found by its parent and its last few ids, and then compared whole. So known ids are read once only.
"""

from typing import NamedTuple

from warmroute_index.hashing import DIGEST_BYTES, ID_BYTES, ROOT, chain, packed_encoding
from warmroute_index.layout import Layout
from warmroute_index.memo import Memo

STRETCH_TOKENS = 1024

_ENDING_BYTES = 16 * ID_BYTES
_OBJECT_BYTES = 400
"""What the objects of a stretch take beside their ids and hashes."""

_Place = tuple[tuple[int, int, str, str], bytes, bytes]
"""The unit, lookahead, adapter and cache key, so tenants share nothing. Then the parent, and the last ids."""


class _Stretch(NamedTuple):
    token_ids: bytes
    hashes: bytes
    last_digest: bytes


class KnownChains:
    """Threads may share one."""

    def __init__(self, max_bytes: int, hash_bytes: int = DIGEST_BYTES) -> None:
        """`hash_bytes` is how much of each digest is wanted."""
        self.stretches: Memo[_Place, _Stretch] = Memo(max_bytes, _measure)
        self._hash_bytes = hash_bytes

    def hashes(self, token_ids: bytes, layout: Layout, adapter: str, cache_key: str) -> bytes:
        """Those of packed ids, end to end."""
        encoding = packed_encoding(adapter=adapter, cache_key=cache_key)
        unit = layout.hash_unit_tokens
        lookahead = layout.lookahead_tokens
        kind = unit, lookahead, adapter, cache_key
        step_bytes = max(1, STRETCH_TOKENS // unit) * unit * ID_BYTES
        stretch_bytes = step_bytes + lookahead * ID_BYTES
        ending_bytes = min(_ENDING_BYTES, stretch_bytes)
        parts = []
        parent = ROOT
        start = 0
        for end in range(stretch_bytes, len(token_ids) + 1, step_bytes):
            place = kind, parent, token_ids[end - ending_bytes : end]
            stretch = self.stretches.get(place)
            if stretch is None or not token_ids.startswith(stretch.token_ids, start):
                own_ids = token_ids[start:end]
                digests = chain(own_ids, encoding, unit, lookahead, parent)
                stretch = _Stretch(own_ids, self._join(digests), digests[-1])
                self.stretches.keep({place: stretch})
            parts.append(stretch.hashes)
            parent = stretch.last_digest
            start += step_bytes
        parts.append(self._join(chain(token_ids[start:], encoding, unit, lookahead, parent)))
        return b"".join(parts)

    def _join(self, digests: list[bytes]) -> bytes:
        size = self._hash_bytes
        return b"".join(digests if size == DIGEST_BYTES else [digest[:size] for digest in digests])


def _measure(_: _Place, stretch: _Stretch) -> int:
    return _OBJECT_BYTES + len(stretch.token_ids) + len(stretch.hashes)
