"""Turns one rank's events into ours, and keeps what each of vLLM's hashes stands for.

Rules:

- Each copy that vLLM stores or removes is one copy for us. A name is forgotten with its group's last copy.
- Other groups skip blocks and are located through full attention, whose events of a batch therefore go first.
- When in doubt, claim less. A lost store makes no claim untrue; a lost removal may make any untrue.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, repeat
from operator import attrgetter
from typing import cast

from msgspec.structs import replace

from warmroute_index.events import BlockRemoved, BlockStored, CacheEvent
from warmroute_index.layout import CacheGroup, GroupKind, Layout
from warmroute_index.tiers import Tier
from warmroute_proto.token_ids import pack_ids
from warmroute_servers.backend import BlockName, CacheSettings, Cleared, Event, Malformed, Removed, Stored
from warmroute_workers.bridge.mirror.groups import Groups
from warmroute_workers.bridge.mirror.locating import Entry, Locator
from warmroute_workers.bridge.mirror.multiset import Multiset
from warmroute_workers.bridge.mirror.pages import Pages
from warmroute_workers.bridge.mirror.recent_prompts import RecentPrompts
from warmroute_workers.bridge.mirror.tier_copies import TierCopies

_ORIGIN = attrgetter("group_idx", "medium", "locality", "ownership")


@dataclass
class EventCounts:
    malformed: int = 0
    last_problem: str = ""
    ignored: int = 0
    """Those of a tier that cannot be followed."""
    clearings: int = 0
    """How often every claim was withdrawn."""

    def add_malformed(self, problem: str) -> None:
        self.malformed += 1
        self.last_problem = problem[:200]


class Translator:
    def __init__(self, settings: CacheSettings, recent: RecentPrompts, counts: EventCounts) -> None:
        self.copies = TierCopies()
        self.tiers = settings.tiers
        """Beside the main cache. The same goes for a change in these as for one in the layout."""
        self.has_evicted = False
        self._counts = counts
        self.groups = Groups(settings)
        self.layout = self.groups.layout
        """That of the events returned last. When it changes, they are all that is held, and not a difference."""
        self._settings = settings
        self._recent = recent
        self._pages = Pages(settings.page_tokens, settings.block_tokens, recent) if settings.page_tokens else None
        self._numbers = self.groups.numbers
        self._entries: dict[int, dict[BlockName, Entry]] = {}  # By vLLM's index of the group.
        self._locators: dict[int, Locator] = {}
        self._claimed = Multiset()
        self._changes: list[CacheEvent] = []
        self._has_missed_sparse = False

    def used_tokens(self, tier: Tier) -> int:
        used = [0]
        for index, entries in self._entries.items():
            blocks = len(entries) if tier is Tier.DEVICE else self.copies.count_blocks(tier, index)
            used.append(blocks * self.layout.groups[self._numbers[index]].block_tokens)
        return max(used)

    @property
    def is_blind(self) -> bool:
        """Whether stores skip blocks, and no full attention is there to tell which."""
        return self._has_missed_sparse and self.layout.chain_group is None

    def claims(self, digest: bytes) -> bool:
        """Whether an entry that ends in this hash is held by full attention, or by any group if there is none."""
        return digest in self._claimed

    def translate(self, events: Sequence[Event]) -> list[CacheEvent]:
        usable: list[tuple[Stored | Removed, bytes]] = []
        of_tiers: list[tuple[Stored | Removed, Tier]] = []
        for event in _join_removals(self._pages.regroup(events) if self._pages else events):
            if isinstance(event, Removed) and event.is_in_main_cache:
                usable.append((event, b""))
            elif isinstance(event, Stored) and event.is_in_main_cache:
                try:
                    token_ids = _pack_tokens(event)
                    self.groups.learn(event)
                except ValueError as error:
                    self._counts.add_malformed(str(error))
                else:
                    usable.append((event, token_ids))
            elif isinstance(event, Stored | Removed) and event.tier:
                of_tiers.append((event, event.tier))
            elif isinstance(event, Stored | Removed):
                self._counts.ignored += 1
            else:
                if isinstance(event, Malformed):
                    self._counts.add_malformed(event.problem)
                if isinstance(event, Cleared) or event.may_remove:
                    usable.clear()
                    of_tiers.clear()
                    self._release_all()
        if self.groups.numbers is not self._numbers and self.groups.numbers:
            self._adopt_layout()
        if len(self._entries) > 1:
            usable.sort(key=lambda item: not self._is_full(item[0].group_idx or 0))
        for event, token_ids in usable:
            if (entries := self._entries.get(event.group_idx or 0)) is None:
                continue
            if isinstance(event, Removed):
                self._evict(event.block_hashes, entries)
            elif event.block_hashes:
                self._store(event, token_ids, entries)
        for event, tier in of_tiers:
            try:
                self.copies.take(event, tier)
            except ValueError as error:
                self._counts.add_malformed(str(error))
        return self._take_changes()

    def start_over(self) -> list[CacheEvent]:
        """Withdraw every claim. The groups are learned anew, since the server may be another by now."""
        self._release_all()
        if self._pages:
            self._pages.clear()
        self._entries = {}
        self.groups = Groups(self._settings)
        self._has_missed_sparse = False
        return self.translate(())

    def _take_changes(self) -> list[CacheEvent]:
        changes, self._changes = self._changes, []
        changes += self.copies.take_changes()
        if self.copies.heard <= self.tiers:
            return changes
        self.tiers |= self.copies.heard
        held = [entry for entries in self._entries.values() for entry in entries.values()]
        return [*(claim for entry in held for claim in _all_copies(entry)), *self.copies.all_claims()]

    def _is_full(self, index: int) -> bool:
        return index in self._numbers and self.layout.groups[self._numbers[index]].kind is GroupKind.FULL

    def _adopt_layout(self) -> None:
        old, old_numbers = self.layout, self._numbers
        self.layout, self._numbers = self.groups.layout, self.groups.numbers
        kept = {
            index: entries
            for index, entries in self._entries.items()
            if _cut(old, old_numbers[index]) == _cut(self.layout, self._numbers[index])
        }
        self._entries = {index: kept.get(index, {}) for index in self._numbers}
        self._locators = self._make_locators(self._find)
        self.copies.adopt(self._make_locators(self._find_in_any_tier), is_new_layout=self.layout != old)
        if self.layout == old:
            return
        self._changes, self._claimed = [], Multiset()
        for index, entries in kept.items():
            number = self._numbers[index]
            for entry in entries.values():
                if entry.claim:
                    entry.claim = replace(entry.claim, group=number)
                    entry.ancestors = tuple(replace(block, group=number) for block in entry.ancestors)
                    self._announce(_all_copies(entry))

    def _make_locators(self, find: Callable[[BlockName | None], Entry | None]) -> dict[int, Locator]:
        numbers = self._numbers
        return {index: Locator(self.layout, numbers[index], find, self.claims, self._recent) for index in numbers}

    def _announce(self, claims: list[BlockStored]) -> None:
        """All of one group."""
        self._changes += claims
        if claims and self.layout.chain_group in (claims[0].group, None):
            self._claimed.add([claim.digests[-1] for claim in claims])

    def _release_all(self) -> None:
        self._counts.clearings += 1
        self.copies.release_all()
        for entries in self._entries.values():
            self._remove([name for name, entry in reversed(entries.items()) for _ in range(entry.copies)], entries)

    def _evict(self, names: list[BlockName], entries: dict[BlockName, Entry]) -> None:
        self.has_evicted = True
        for name in names if self.tiers else ():
            if entry := entries.get(name):
                self.copies.note_evicted(name, entry)
        self._remove(names, entries)

    def _remove(self, names: list[BlockName], entries: dict[BlockName, Entry]) -> None:
        claims: list[BlockStored] = []
        for name in names:
            if (entry := entries.pop(name, None)) is None:
                continue
            if entry.claim is not None:
                claims.append(entry.claim)
            if entry.copies > 1:
                entry.copies -= 1
                entries[name] = entry
            elif entry.ancestors:
                claims += entry.ancestors[::-1]
        if claims:
            digests = [claim.digests[-1] for claim in claims]
            self._changes += map(BlockRemoved, digests, repeat(claims[0].group))
            if self.layout.chain_group in (claims[0].group, None):
                self._claimed.remove(digests)

    def _store(self, event: Stored, token_ids: bytes, entries: dict[BlockName, Entry]) -> None:
        claims: list[BlockStored] = []
        located = self._locators[event.group_idx or 0].locate(event, token_ids)
        self._has_missed_sparse |= event.is_sparse and not located
        for name, new in located:
            if (entry := entries.setdefault(name, new)) is not new:
                entry.copies += 1
            elif new.ancestors:
                claims += new.ancestors
            if entry.claim is not None:
                claims.append(entry.claim)
        self._announce(claims)
        self.copies.note_stored(event.block_hashes)

    def _find(self, name: BlockName | None) -> Entry | None:
        """A prefix has the same name in every group. The entry with the most hashes tells the most."""
        found = [entries[name] for entries in self._entries.values() if name in entries]
        return max(found, key=_count_hashes, default=None)

    def _find_in_any_tier(self, name: BlockName | None) -> Entry | None:
        if name is None:
            return None
        return self._find(name) or max(self.copies.find(name), key=_count_hashes, default=None)


def _join_removals(events: Iterable[Event]) -> list[Event]:
    """vLLM sends an event for each evicted block. A run of them from one group's main cache is taken as one."""
    joined: list[Event] = []
    for kind, alike in groupby(events, type):
        if kind is not Removed:
            joined += alike
            continue
        for _, same_origin in groupby(cast(Iterator[Removed], alike), _ORIGIN):
            run = [*same_origin]
            names = [name for event in run for name in event.block_hashes]
            joined += [Removed(names, run[0].group_idx)] if run[0].is_in_main_cache else run
    return joined


def _pack_tokens(event: Stored) -> bytes:
    """With the token after them, where the last hash covers that too. Raises ValueError."""
    lookahead = event.lookahead_token_ids[-1][:1] if event.lookahead_token_ids else ()
    return pack_ids(event.token_ids) + pack_ids(lookahead)


def _all_copies(entry: Entry) -> list[BlockStored]:
    return [*entry.ancestors, *[entry.claim] * entry.copies] if entry.claim else []


def _count_hashes(entry: Entry) -> int:
    return len(entry.claim.digests) if entry.claim else 0


def _cut(layout: Layout, number: int) -> tuple[CacheGroup, int, int]:
    """All that a group's entries depend on."""
    return layout.groups[number], layout.hash_unit_tokens, layout.lookahead_tokens
