"""What one rank holds in host memory and on disk.

Rules:

- A tier's events may have no tokens, and never have the salt. So their names are looked up among the main cache's.
- A copy is announced some steps after its block, which may be gone by then. So evicted names are kept for a while.
- On a load the copy is announced first. So an unknown name waits for the main cache to store it.
- A disk announces no removals. Of its blocks, those that were used last are kept.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from warmroute_index.events import BlockRemoved, BlockStored, CacheEvent
from warmroute_index.tiers import Tier
from warmroute_servers.backend import BlockName, Removed, Stored
from warmroute_workers.bridge.mirror.locating import Entry, Locator
from warmroute_workers.bridge.mirror.multiset import Multiset

MAX_DISK_BLOCKS = 2**18
_MAX_EVICTED_NAMES = 2**14
_MAX_UNKNOWN_NAMES = 2**16

_Shelf = tuple[Tier, int]
"""A tier, and the server's index of a group."""


class TierCopies:
    def __init__(self) -> None:
        self.heard: set[Tier] = set()
        self.chunk_tokens = 0
        """Of a host tier that hits only in whole chunks of its own."""
        self._locators: Mapping[int, Locator] = {}
        self._held: defaultdict[_Shelf, OrderedDict[BlockName, Entry]] = defaultdict(OrderedDict)
        self._evicted: OrderedDict[BlockName, Entry] = OrderedDict()
        self._unknown: OrderedDict[BlockName, list[_Shelf]] = OrderedDict()
        self._digests = Multiset()
        self._changes: list[CacheEvent] = []

    def count_blocks(self, tier: Tier, index: int) -> int:
        held = self._held[tier, index]
        return len(held) * (1 + len(next(iter(held.values())).ancestors)) if held else 0

    def all_claims(self) -> Iterator[BlockStored]:
        for held in self._held.values():
            for entry in held.values():
                yield from _claims_of(entry)

    def holds(self, digest: bytes) -> bool:
        """Whether some tier has an entry that ends in this hash."""
        return digest in self._digests

    def find(self, name: BlockName) -> list[Entry]:
        return [held[name] for held in (self._evicted, *self._held.values()) if name in held]

    def take_changes(self) -> list[CacheEvent]:
        changes, self._changes = self._changes, []
        return changes

    def adopt(self, locators: Mapping[int, Locator], *, is_new_layout: bool) -> None:
        """By the server's index of each group. Under a new layout, the index has dropped all claims."""
        self._locators = locators
        if is_new_layout:
            self._held.clear()
            self._evicted.clear()
            self._digests = Multiset()
            self._changes.clear()

    def release_all(self) -> None:
        for held in self._held.values():
            for entry in reversed(held.values()):
                self._withdraw(entry)
        self._held.clear()
        self._evicted.clear()
        self._unknown.clear()

    def note_evicted(self, name: BlockName, entry: Entry) -> None:
        """From the main cache. Tails go first, so a disk's heads are the last to be forgotten."""
        self._evicted[name] = entry
        if len(self._evicted) > _MAX_EVICTED_NAMES:
            self._evicted.popitem(last=False)
        for (tier, _), held in self._held.items():
            if tier is Tier.DISK and name in held:
                held.move_to_end(name)

    def note_stored(self, names: Iterable[BlockName]) -> None:
        """In the main cache."""
        for name in names if self._unknown else ():
            for shelf in self._unknown.pop(name, ()):
                self._store(shelf, name)

    def take(self, event: Stored | Removed, tier: Tier) -> None:
        """Raises ValueError."""
        shelf = tier, event.group_idx or 0
        if isinstance(event, Removed):
            for name in event.block_hashes:
                self._remove(shelf, name)
            return
        self.heard.add(tier)
        if event.has_names_of_its_own:
            self._store_chunks(shelf, event)
        else:
            for name in event.block_hashes:
                self._store(shelf, name)

    def _store(self, shelf: _Shelf, name: BlockName) -> None:
        tier, index = shelf
        if entry := self._held[shelf].get(name):
            entry.copies += 1
        elif index in self._locators and (entry := self._locators[index].recall(name)):
            self._hold(shelf, name, entry)
        else:
            shelves = self._unknown.setdefault(name, [])
            if tier is not Tier.DISK or shelf not in shelves:
                shelves.append(shelf)
            if len(self._unknown) > _MAX_UNKNOWN_NAMES:
                self._unknown.popitem(last=False)

    def _store_chunks(self, shelf: _Shelf, event: Stored) -> None:
        """Two tenants' chunks may have one name, so copies are not counted: the first removal ends the claim."""
        if locator := self._locators.get(shelf[1]):
            for name, entry in locator.locate_chunks(event):
                self.chunk_tokens = event.block_size
                if name not in self._held[shelf]:
                    self._hold(shelf, name, entry)

    def _hold(self, shelf: _Shelf, name: BlockName, entry: Entry) -> None:
        tier, index = shelf
        entry.claim = entry.claim and replace(entry.claim, tier=tier)
        entry.ancestors = tuple([replace(block, tier=tier) for block in entry.ancestors])
        held = self._held[shelf]
        held[name] = entry
        claims = _claims_of(entry)
        self._changes += claims
        self._digests.add([claim.digests[-1] for claim in claims])
        if tier is Tier.DISK and len(held) > MAX_DISK_BLOCKS:
            self._forget_oldest(held, self._locators[index])

    def _forget_oldest(self, held: OrderedDict[BlockName, Entry], locator: Locator) -> None:
        """A block that is still in the main cache, such as a system prompt's, is not old."""
        for _ in range(len(held)):
            name, entry = next(iter(held.items()))
            if not (entry.claim and locator.claims(entry.claim.digests[-1])):
                break
            held.move_to_end(name)
        self._withdraw(held.popitem(last=False)[1])

    def _remove(self, shelf: _Shelf, name: BlockName) -> None:
        held = self._held[shelf]
        if entry := held.get(name):
            entry.copies -= 1
            if not entry.copies:
                self._withdraw(held.pop(name))
        elif shelf in self._unknown.get(name, ()):
            self._unknown[name].remove(shelf)

    def _withdraw(self, entry: Entry) -> None:
        removals = [BlockRemoved(claim.digests[-1], claim.group, claim.tier) for claim in _claims_of(entry)[::-1]]
        self._changes += removals
        self._digests.remove([removal.digest for removal in removals])


def _claims_of(entry: Entry) -> list[BlockStored]:
    return [*entry.ancestors, entry.claim] if entry.claim else []
