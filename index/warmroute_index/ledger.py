"""What a worker holds, and what the index has yet to be told.

Rules:

- An entry is held while it has a copy. The index gets the first full-attention group's unbroken chain and, unless
  that tells the hit by itself, the resume points with their markers.
- Only differences are sent: a block that comes and goes between two batches costs nothing.
- Removals go first, children before parents. Stores follow, parents before children. After any batch the
  index therefore names a worker only on unbroken chains, which is what lets a lookup bisect.
"""

from collections.abc import Iterable
from enum import Enum
from itertools import groupby
from operator import attrgetter
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from warmroute_index.chain import Chain
from warmroute_index.difference import Difference
from warmroute_index.events import BlockRemoved, BlockStored, CacheEvent
from warmroute_index.hashing import KEY_BYTES
from warmroute_index.layout import GroupKind, Layout
from warmroute_index.resume_points import ResumePoints
from warmroute_index.tiers import View, Views


class EntryKind(Enum):
    """The value is what stands before the key in Redis. Stores go in this order."""

    CHAIN = ""
    MARKER = "m"
    POINT = "p"


class Batch(Struct, frozen=True):
    """Stores or removals, never both: a full Redis refuses the first and must still take the second."""

    is_store: bool
    items: tuple[bytes, ...]
    """Index keys. A point has its tag behind its key."""
    kind: EntryKind = EntryKind.CHAIN
    views: tuple[View, ...] = (View.DEVICE,)


class Ledger:
    """Of one view. It takes no notice of an event's tier."""

    def __init__(self, layout: Layout) -> None:
        self._published_group = layout.chain_group
        self._entries_are_units = layout.is_plain and layout.groups[0].block_tokens == layout.hash_unit_tokens
        """The chain then counts their copies, and needs no table of entries beside it."""
        self._entries: list[dict[bytes, BlockStored]] = [{} for _ in layout.groups]
        self._spare_copies: list[dict[bytes, int]] = [{} for _ in layout.groups]
        self._units = Difference()
        self._differences = {EntryKind.CHAIN: self._units}
        self._chains = {number: Chain() for number, group in enumerate(layout.groups) if group.kind is GroupKind.FULL}
        self._points: ResumePoints | None = None
        if not layout.is_plain:
            markers = self._differences[EntryKind.MARKER] = Difference()
            points = self._differences[EntryKind.POINT] = Difference()
            self._points = ResumePoints(layout, self._entries, self._chains, points.note, markers.note)

    def record(self, *events: CacheEvent) -> None:
        """Many at once take less time than one by one."""
        for kind, alike in groupby(events, type):
            if self._entries_are_units:
                self._record_units(kind, alike)
            else:
                for group, of_group in groupby(alike, attrgetter("group")):
                    self._record_entries(group, kind is BlockStored, of_group)

    def next_batch(self, max_items: int, *, only_removals: bool = False) -> Batch | None:
        """Take the next batch, which from now on counts as sent."""
        self.settle()
        for kind, difference in reversed(self._differences.items()):
            if difference.removals:
                return Batch(False, difference.removals.take(max_items), kind)
        for kind, difference in () if only_removals else self._differences.items():
            if difference.stores:
                return Batch(True, difference.stores.take(max_items), kind)
        return None

    def settle(self) -> None:
        """Work out the resume points. Until then, notes of the changes take up memory."""
        if self._points:
            self._points.update()

    def take_back(self, stores: Batch) -> None:
        """Undo the latest `next_batch`, for stores that certainly did not reach the index."""
        self._differences[stores.kind].take_back(stores.items)

    def forget_sent(self) -> None:
        """Start again from an index that knows nothing."""
        digests = [] if self._published_group is None else self._chains[self._published_group].unbroken()
        self._units.start_over([digest[:KEY_BYTES] for digest in digests])
        if self._points:
            self._differences[EntryKind.MARKER].start_over(self._points.markers())
            self._differences[EntryKind.POINT].start_over(self._points.points())

    def _record_units(self, kind: type[CacheEvent], events: Iterable[Any]) -> None:
        if kind is BlockStored:
            self._note_chain(0, _add_to(self._chains[0], events), True)
        else:
            self._note_chain(0, self._chains[0].remove([removal.digest for removal in events]), False)

    def _record_entries(self, group: int, is_held: bool, events: Iterable[Any]) -> None:
        entries = self._count_stores(group, events) if is_held else self._count_removals(group, events)
        if chain := self._chains.get(group):
            tails_first = (digest for entry in entries for digest in reversed(entry.digests))
            self._note_chain(group, _add_to(chain, entries) if is_held else chain.remove(tails_first), is_held)
        if self._points:
            for entry in entries:
                self._points.note_entry(entry, is_held)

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

    def _note_chain(self, group: int, changed: list[bytes], is_held: bool) -> None:
        if group == self._published_group:
            self._units.note_all([digest[:KEY_BYTES] for digest in changed], is_held)
        if self._points:
            for digest in changed:
                self._points.note_chain(digest)


class Ledgers:
    """A ledger for each view of a worker's tiers."""

    def __init__(self, layout: Layout, views: Views) -> None:
        self._views = views
        self._ledgers = {view: Ledger(layout) for view in views}

    def record(self, events: list[CacheEvent]) -> None:
        for view, tiers in self._views.items():
            self._ledgers[view].record(*[event for event in events if event.tier in tiers])
            self._ledgers[view].settle()

    def next_batch(self, max_items: int) -> Batch | None:
        """No store goes before any view's removals, which a full Redis still takes. Views share equal stores."""
        if len(self._ledgers) == 1:
            return self._ledgers[View.DEVICE].next_batch(max_items)
        for view, ledger in self._ledgers.items():
            if removals := ledger.next_batch(max_items, only_removals=True):
                return replace(removals, views=(view,))
        stores = None
        views = []
        for view, ledger in self._ledgers.items():
            own = ledger.next_batch(max_items)
            stores = stores or own
            if own and own == stores:
                views.append(view)
            elif own:
                ledger.take_back(own)
        return stores and replace(stores, views=tuple(views))

    def take_back(self, stores: Batch) -> None:
        for view in stores.views:
            self._ledgers[view].take_back(stores)

    def forget_sent(self) -> None:
        for ledger in self._ledgers.values():
            ledger.forget_sent()


def _add_to(chain: Chain, entries: Iterable[BlockStored]) -> list[bytes]:
    """By runs of entries that follow on from one another. Returns the units that have become unbroken."""
    run: list[bytes] = []
    runs: list[tuple[list[bytes], bytes | None]] = []
    for entry in entries:
        if not run or entry.parent != run[-1]:
            runs.append((run := [], entry.parent))
        run += entry.digests
    mended: list[bytes] = []
    for run, parent in runs:
        mended += chain.add(run, parent)
    return mended
