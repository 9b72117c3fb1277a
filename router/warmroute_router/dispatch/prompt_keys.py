"""Hashes prompts into index keys, and skips the stretches that it has hashed before."""

from collections.abc import Collection

from warmroute_index.hashing import KEY_BYTES
from warmroute_index.known_chains import KnownChains
from warmroute_index.members import ChainKind
from warmroute_router.request import Prompt

MAX_BYTES = 2**26
"""About 13 million tokens."""

Chains = dict[ChainKind, bytes]


class PromptHasher:
    """Gives a prompt's keys for each kind of chain. Threads may share one."""

    def __init__(self) -> None:
        self._known = KnownChains(MAX_BYTES, KEY_BYTES)

    def hash(self, prompt: Prompt, kinds: Collection[ChainKind]) -> Chains:
        return {
            kind: self._known.hashes(prompt.token_ids, kind.layout, kind.adapter_digest, prompt.cache_key)
            for kind in kinds
        }
