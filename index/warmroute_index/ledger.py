"""What a worker holds, and what the index has yet to be told.

Rules:

- A block is *held* while it has a copy, and *announced* while it and all its ancestors are held. Evicting a
  parent thus withdraws its descendants until it returns.
- Only differences are sent: a block that comes and goes between two batches costs nothing.
- Removals go first, children before parents. Stores follow, parents before children. After any batch the
  index therefore names a worker only on unbroken chains, which is what lets a lookup bisect.
"""

from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple


class BlockStored(NamedTuple):
    digest: bytes
    parent: bytes | None


class BlockRemoved(NamedTuple):
    digest: bytes


CacheEvent = BlockStored | BlockRemoved


@dataclass(frozen=True)
class Batch:
    """Stores or removals, never both: a full Redis refuses the first and must still take the second."""

    is_store: bool
    digests: tuple[bytes, ...]


@dataclass(slots=True)
class _Held:
    parent: bytes | None
    copies: int = 1


class Ledger:
    def __init__(self) -> None:
        self._held: dict[bytes, _Held] = {}
        self._children: dict[bytes | None, set[bytes]] = {}
        # These three are ordered sets. Insertion order is the order in which blocks must be sent.
        self._announced: dict[bytes, None] = {}
        self._unsent_stores: OrderedDict[bytes, None] = OrderedDict()
        self._unsent_removals: OrderedDict[bytes, None] = OrderedDict()

    def record(self, event: CacheEvent) -> None:
        if isinstance(event, BlockStored):
            self._store(event.digest, event.parent)
        else:
            self._remove(event.digest)

    def next_batch(self, max_blocks: int) -> Batch | None:
        """Take the next batch, which from now on counts as sent."""
        unsent = self._unsent_removals or self._unsent_stores
        if not unsent:
            return None
        digests = tuple(unsent.popitem(last=False)[0] for _ in range(min(max_blocks, len(unsent))))
        return Batch(is_store=unsent is self._unsent_stores, digests=digests)

    def take_back(self, stores: Batch) -> None:
        """Undo the latest `next_batch`, for stores that certainly did not reach the index."""
        for digest in reversed(stores.digests):
            if digest in self._announced:
                self._unsent_stores[digest] = None
                self._unsent_stores.move_to_end(digest, last=False)
            else:
                del self._unsent_removals[digest]

    def forget_sent(self) -> None:
        """Start again from an index that knows nothing."""
        self._unsent_stores = OrderedDict(self._announced)
        self._unsent_removals.clear()

    def _store(self, digest: bytes, parent: bytes | None) -> None:
        if held := self._held.get(digest):
            held.copies += 1
            return
        self._held[digest] = _Held(parent)
        self._children.setdefault(parent, set()).add(digest)
        if parent is None or parent in self._announced:
            for block in self._subtree(digest):
                self._announced[block] = None
                _note_change(block, self._unsent_stores, cancels=self._unsent_removals)

    def _remove(self, digest: bytes) -> None:
        held = self._held.get(digest)
        if held is None:
            return
        held.copies -= 1
        if held.copies:
            return
        if digest in self._announced:
            for block in reversed(self._subtree(digest)):
                del self._announced[block]
                _note_change(block, self._unsent_removals, cancels=self._unsent_stores)
        del self._held[digest]
        siblings = self._children[held.parent]
        siblings.remove(digest)
        if not siblings:
            del self._children[held.parent]

    def _subtree(self, digest: bytes) -> list[bytes]:
        """`digest` and the held blocks that descend from it without a hole, parents first."""
        blocks = [digest]
        for block in blocks:
            blocks.extend(self._children.get(block, ()))
        return blocks


def _note_change(digest: bytes, unsent: dict[bytes, None], *, cancels: dict[bytes, None]) -> None:
    if digest in cancels:
        del cancels[digest]
    else:
        unsent[digest] = None
