"""Hashes prompts into index keys, and skips the stretches that it has hashed before."""

from collections.abc import Collection

from warmroute_index.hashing import ROOT, chain, index_keys, packed_encoding
from warmroute_index.members import ChainKind
from warmroute_proto.token_ids import ID_BYTES
from warmroute_router.memo import Memo
from warmroute_router.request import Prompt

STRETCH_TOKENS = 1024
MAX_BYTES = 2**26
"""About 14 million tokens."""

_DIGEST_BYTES = len(ROOT)

Chains = dict[ChainKind, bytes]

_Stretch = tuple[bytes, bytes, int, int, str, str]
"""All that its hashes depend on: ids, parent, unit, lookahead, adapter and cache key. So tenants share none."""


class PromptHasher:
    """Gives a prompt's keys for each kind of chain. Threads may share one."""

    def __init__(self) -> None:
        # A value is the stretch's last digest, and then its keys.
        self._stretches: Memo[_Stretch, bytes] = Memo(MAX_BYTES, lambda stretch, keys: len(stretch[0]) + len(keys))

    def hash(self, prompt: Prompt, kinds: Collection[ChainKind]) -> Chains:
        return {kind: self._keys(prompt, kind) for kind in kinds}

    def _keys(self, prompt: Prompt, kind: ChainKind) -> bytes:
        encoding = packed_encoding(adapter=kind.adapter_digest, cache_key=prompt.cache_key)
        unit = kind.layout.hash_unit_tokens
        lookahead = kind.layout.lookahead_tokens
        step_bytes = max(1, STRETCH_TOKENS // unit) * unit * ID_BYTES
        stretch_bytes = step_bytes + lookahead * ID_BYTES
        keys = []
        parent = ROOT
        ids = b""
        for start in range(0, len(prompt.token_ids) + 1, step_bytes):
            ids = prompt.token_ids[start : start + stretch_bytes]
            if len(ids) < stretch_bytes:
                break
            stretch = ids, parent, unit, lookahead, kind.adapter_digest, prompt.cache_key
            if (value := self._stretches.get(stretch)) is None:
                digests = chain(ids, encoding, unit, lookahead, parent)
                value = digests[-1] + index_keys(digests)
                self._stretches.keep({stretch: value})
            parent = value[:_DIGEST_BYTES]
            keys.append(value[_DIGEST_BYTES:])
        return b"".join([*keys, index_keys(chain(ids, encoding, unit, lookahead, parent))])
