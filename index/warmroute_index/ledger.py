"""What a worker holds, and what the index has yet to be told.

Rules:

- An entry is held while it has a copy. The index gets the first full-attention group's unbroken chain and, unless
  that tells the hit by itself, the resume points with their markers.
- Only differences are sent: a block that comes and goes between two batches costs nothing.
- Removals go first, children before parents. Stores follow, parents before children. After any batch the
  index therefore names a worker only on unbroken chains, which is what lets a lookup bisect.
"""

from collections import OrderedDict
from dataclasses import dataclass
from enum import Enum
from functools import partial

from warmroute_index.chain import Chain
from warmroute_index.events import BlockStored, CacheEvent
from warmroute_index.hashing import KEY_BYTES
from warmroute_index.layout import GroupKind, Layout
from warmroute_index.resume_points import ResumePoints


class EntryKind(Enum):
    """The value is what stands before the key in Redis. Stores go in this order."""

    CHAIN = ""
    MARKER = "m"
    POINT = "p"


@dataclass(frozen=True)
class Batch:
    """Stores or removals, never both: a full Redis refuses the first and must still take the second."""

    is_store: bool
    items: tuple[bytes, ...]
    """Index keys. A point has its tag behind its key."""
    kind: EntryKind = EntryKind.CHAIN


class _Difference:
    """Between the items that the index should have and those that were sent. All three are ordered sets."""

    def __init__(self, *, cuts_keys: bool) -> None:
        """With `cuts_keys`, what is noted are hashes, and the items are their keys."""
        self._cuts_keys = cuts_keys
        self.wanted: dict[bytes, None] = {}
        self.stores: OrderedDict[bytes, None] = OrderedDict()
        self.removals: OrderedDict[bytes, None] = OrderedDict()

    def note(self, item: bytes, is_wanted: bool) -> None:
        if self._cuts_keys:
            item = item[:KEY_BYTES]
        if is_wanted == (item in self.wanted):  # Two hashes share a key.
            return
        if is_wanted:
            self.wanted[item] = None
            unsent, cancelled = self.stores, self.removals
        else:
            del self.wanted[item]
            unsent, cancelled = self.removals, self.stores
        if item in cancelled:
            del cancelled[item]
        else:
            unsent[item] = None


class Ledger:
    def __init__(self, layout: Layout) -> None:
        self._published_group = layout.chain_group
        self._entries: list[dict[bytes, BlockStored]] = [{} for _ in layout.groups]
        self._spare_copies: list[dict[bytes, int]] = [{} for _ in layout.groups]
        self._differences = {kind: _Difference(cuts_keys=kind is EntryKind.CHAIN) for kind in EntryKind}
        self._note_unit, note_marker, note_point = (difference.note for difference in self._differences.values())
        self._chains = {
            number: Chain(self._note_unit if layout.is_plain else partial(self._note_chain, number))
            for number, group in enumerate(layout.groups)
            if group.kind is GroupKind.FULL
        }
        self._points = (
            None if layout.is_plain else ResumePoints(layout, self._entries, self._chains, note_point, note_marker)
        )

    def record(self, event: CacheEvent) -> None:
        group = event.group
        entries, spare_copies, chain = self._entries[group], self._spare_copies[group], self._chains.get(group)
        if isinstance(event, BlockStored):
            if (digest := event.digests[-1]) in entries:
                spare_copies[digest] = spare_copies.get(digest, 0) + 1
                return
            entries[digest] = event
            if chain:
                chain.add(event.digests, event.parent)
            if self._points:
                self._points.note_entry(event, True)
        elif event.digest in spare_copies:
            if left := spare_copies.pop(event.digest) - 1:
                spare_copies[event.digest] = left
        elif entry := entries.pop(event.digest, None):
            if chain:
                chain.remove(entry.digests)
            if self._points:
                self._points.note_entry(entry, False)

    def next_batch(self, max_items: int) -> Batch | None:
        """Take the next batch, which from now on counts as sent."""
        self.settle()
        kinds = self._differences.items()
        queues = [(False, k, d.removals) for k, d in reversed(kinds)] + [(True, k, d.stores) for k, d in kinds]
        for is_store, kind, unsent in queues:
            if unsent:
                if len(unsent) <= max_items:
                    items = tuple(unsent)
                    unsent.clear()
                else:
                    items = tuple([unsent.popitem(last=False)[0] for _ in range(max_items)])
                return Batch(is_store, items, kind)
        return None

    def settle(self) -> None:
        """Work out the resume points. Until then, notes of the changes take up memory."""
        if self._points:
            self._points.update()

    def take_back(self, stores: Batch) -> None:
        """Undo the latest `next_batch`, for stores that certainly did not reach the index."""
        difference = self._differences[stores.kind]
        for item in reversed(stores.items):
            if item in difference.wanted:
                difference.stores[item] = None
                difference.stores.move_to_end(item, last=False)
            else:
                del difference.removals[item]

    def forget_sent(self) -> None:
        """Start again from an index that knows nothing."""
        for difference in self._differences.values():
            difference.stores = OrderedDict(difference.wanted)
            difference.removals.clear()

    def _note_chain(self, group: int, digest: bytes, is_unbroken: bool) -> None:
        if group == self._published_group:
            self._note_unit(digest, is_unbroken)
        if self._points:
            self._points.note_chain(digest)
