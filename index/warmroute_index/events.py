"""The changes to a worker's cache, as its publisher takes them.

An *entry* is a whole block, the start of one (a partial entry) or a recurrent state. Every physical copy of an
entry, in every tier, has its own store and its own removal. Never remove what was not stored in that tier. A cache
keeps up to millions of these, so the garbage collector is spared them.
"""

import msgspec

from warmroute_index.tiers import Tier


class BlockStored(msgspec.Struct, frozen=True, gc=False):
    digests: tuple[bytes, ...]
    """The hashes of the units from the start of the entry's block to its end. A state needs only the last."""
    parent: bytes | None
    """The hash just before them, or None at the start of a prompt."""
    group: int
    end_tokens: int
    """The length of the prefix that the entry completes."""
    tier: Tier = Tier.DEVICE


class BlockRemoved(msgspec.Struct, frozen=True, gc=False):
    digest: bytes
    """The entry's last hash."""
    group: int
    tier: Tier = Tier.DEVICE


CacheEvent = BlockStored | BlockRemoved
