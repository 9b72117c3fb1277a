"""What a worker holds, and what the index has yet to be told.

Rules:

- An entry is held while it has a copy. The index gets the first full-attention group's unbroken chain and, unless
  that tells the hit by itself, the resume points with their markers.
- Only differences are sent: a block that comes and goes between two batches costs nothing.
- Removals go first, children before parents. Stores follow, parents before children. After any batch the
  index therefore names a worker only on unbroken chains, which is what lets a lookup bisect.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum
from itertools import groupby
from operator import attrgetter

from warmroute_index.chain import Chain
from warmroute_index.events import BlockRemoved, BlockStored, CacheEvent
from warmroute_index.hashing import KEY_BYTES
from warmroute_index.layout import GroupKind, Layout
from warmroute_index.resume_points import ResumePoints

_KIND_AND_GROUP = attrgetter("__class__", "group")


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

    def __init__(self) -> None:
        self.wanted: dict[bytes, None] = {}
        self.stores: OrderedDict[bytes, None] = OrderedDict()
        self.removals: OrderedDict[bytes, None] = OrderedDict()

    def note(self, item: bytes, is_wanted: bool) -> None:
        self.note_all([item], is_wanted)

    def note_all(self, items: list[bytes], is_wanted: bool) -> None:
        wanted = self.wanted
        unsent, cancelled = (self.stores, self.removals) if is_wanted else (self.removals, self.stores)
        for item in items:
            if is_wanted is (item in wanted):  # Two hashes share a key.
                continue
            if is_wanted:
                wanted[item] = None
            else:
                del wanted[item]
            if item in cancelled:
                del cancelled[item]
            else:
                unsent[item] = None


class Ledger:
    def __init__(self, layout: Layout) -> None:
        self._published_group = layout.chain_group
        self._entries: list[dict[bytes, BlockStored]] = [{} for _ in layout.groups]
        self._spare_copies: list[dict[bytes, int]] = [{} for _ in layout.groups]
        self._differences = {kind: _Difference() for kind in EntryKind}
        self._units, markers, points = self._differences.values()
        self._chains = {number: Chain() for number, group in enumerate(layout.groups) if group.kind is GroupKind.FULL}
        self._points = (
            None if layout.is_plain else ResumePoints(layout, self._entries, self._chains, points.note, markers.note)
        )

    def record(self, *events: CacheEvent) -> None:
        """Many at once take less time than one by one."""
        for (kind, group), alike in groupby(events, _KIND_AND_GROUP):
            is_held = kind is BlockStored
            count: Callable[..., list[BlockStored]] = self._count_stores if is_held else self._count_removals
            entries = count(group, alike)
            if entries and group in self._chains:
                self._update_chain(group, entries, is_held)
            if self._points:
                for entry in entries:
                    self._points.note_entry(entry, is_held)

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

    def _count_stores(self, group: int, stores: Iterable[BlockStored]) -> list[BlockStored]:
        """Returns the entries that had no copy."""
        entries, spare_copies, new = self._entries[group], self._spare_copies[group], []
        for store in stores:
            if (digest := store.digests[-1]) in entries:
                spare_copies[digest] = spare_copies.get(digest, 0) + 1
            else:
                entries[digest] = store
                new.append(store)
        return new

    def _count_removals(self, group: int, removals: Iterable[BlockRemoved]) -> list[BlockStored]:
        """Returns the entries that have no copy left."""
        entries, spare_copies, gone = self._entries[group], self._spare_copies[group], []
        for removal in removals:
            if spare_copies and removal.digest in spare_copies:
                if left := spare_copies.pop(removal.digest) - 1:
                    spare_copies[removal.digest] = left
            elif entry := entries.pop(removal.digest, None):
                gone.append(entry)
        return gone

    def _update_chain(self, group: int, entries: list[BlockStored], is_held: bool) -> None:
        chain = self._chains[group]
        if is_held:
            changed = [unit for run, parent in _runs(entries) for unit in chain.add(run, parent)]
        else:  # Caches evict a tail before its head.
            changed = [unit for run, _ in reversed(_runs(entries[::-1])) for unit in chain.remove(run)]
        if group == self._published_group:
            self._units.note_all([digest[:KEY_BYTES] for digest in changed], is_held)
        if self._points:
            for digest in changed:
                self._points.note_chain(digest)


def _runs(entries: list[BlockStored]) -> list[tuple[list[bytes], bytes | None]]:
    """The units of each stretch of entries that follow on from one another, and the parent of the first."""
    run: list[bytes] = []
    runs: list[tuple[list[bytes], bytes | None]] = []
    for entry in entries:
        if not run or entry.parent != run[-1]:
            runs.append((run := [], entry.parent))
        run += entry.digests
    return runs
