"""Turns one rank's events into ours. vLLM's hashes are only names: we hash each store's tokens ourselves.

Rules:

- Each copy that vLLM stores or removes is one copy for us. A name is forgotten with its group's last copy.
- A store that lists a hash for each of its blocks is placed behind its parent. One that skips blocks does not say
  which, so its hashes are placed through full attention, whose events of a batch therefore go first.
- A parent that was never announced lies inside a block, or is older than the events that we have. The store is then
  placed only if the prompts lately sent agree on where it belongs.
- Blocks with an image or embeddings, and all behind them, are known but not claimed: our hashes cannot cover those.
- When in doubt, claim less. A lost store makes no claim untrue; a lost removal may make any untrue.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from warmroute_index.events import BlockRemoved, BlockStored, CacheEvent
from warmroute_index.hashing import ROOT, Encoding, chain, packed_encoding
from warmroute_index.layout import CacheGroup, GroupKind, Layout
from warmroute_proto.token_ids import ID_BYTES, pack_ids
from warmroute_workers.vllm.events import Cleared, Event, Malformed, Removed, Stored, VllmHash
from warmroute_workers.vllm.groups import CacheSettings, Groups
from warmroute_workers.vllm.recent_prompts import RecentPrompts


@dataclass
class EventCounts:
    malformed: int = 0
    last_problem: str = ""
    ignored: int = 0
    """Those of other tiers than the main cache."""
    clearings: int = 0
    """How often every claim was withdrawn."""

    def add_malformed(self, problem: str) -> None:
        self.malformed += 1
        self.last_problem = problem[:200]


class _Entry(msgspec.Struct, gc=False):
    claim: BlockStored | None
    encoding: Encoding
    copies: int = 1
    ancestors: tuple[BlockStored, ...] = ()
    """Blocks whose names we never heard. vLLM evicts a tail before its head, so they last as long as this one."""


class _Start(NamedTuple):
    """Where a store's tokens begin."""

    position: int
    encoding: Encoding
    digests: Sequence[bytes] = ()
    """The last hashes before that place, at least back to the start of its block."""


class Translator:
    def __init__(self, settings: CacheSettings, recent: RecentPrompts, counts: EventCounts) -> None:
        self._counts = counts
        self.groups = Groups(settings)
        self.layout = self.groups.layout
        """That of the events returned last. When it changes, they are all that is held, and not a difference."""
        self._settings = settings
        self._recent = recent
        self._numbers = self.groups.numbers
        self._entries: dict[int, dict[VllmHash, _Entry]] = {}  # By vLLM's index of the group.
        self._claimed: Counter[bytes] = Counter()
        self._changes: list[CacheEvent] = []

    @property
    def used_tokens(self) -> int:
        groups = self.layout.groups
        return max((len(held) * groups[self._numbers[i]].block_tokens for i, held in self._entries.items()), default=0)

    def claims(self, digest: bytes) -> bool:
        """Whether an entry that ends in this hash is held by full attention, or by any group if there is none."""
        return digest in self._claimed

    def translate(self, events: Sequence[Event]) -> list[CacheEvent]:
        usable: list[tuple[Stored | Removed, bytes]] = []
        for event in events:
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
            elif isinstance(event, Stored | Removed):
                self._counts.ignored += 1
            else:
                if isinstance(event, Malformed):
                    self._counts.add_malformed(event.problem)
                if isinstance(event, Cleared) or event.may_remove:
                    usable.clear()
                    self._release_all()
        if self.groups.numbers is not self._numbers and self.groups.numbers:
            self._adopt_layout()
        if len(self._entries) > 1:
            usable.sort(key=lambda item: not self._is_full(item[0].group_idx or 0))
        for event, token_ids in usable:
            if (entries := self._entries.get(event.group_idx or 0)) is None:
                continue
            if isinstance(event, Removed):
                self._remove(event.block_hashes, entries)
            elif event.block_hashes:
                self._store(event, token_ids, entries)
        changes, self._changes = self._changes, []
        return changes

    def start_over(self) -> list[CacheEvent]:
        """Withdraw every claim. The groups are learned anew, since the server may be another by now."""
        self._release_all()
        self._entries, self.groups = {}, Groups(self._settings)
        return self.translate(())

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
        if self.layout == old:
            return
        self._changes, self._claimed = [], Counter()
        for index, entries in kept.items():
            number = self._numbers[index]
            for entry in entries.values():
                if entry.claim:
                    entry.claim = entry.claim._replace(group=number)
                    entry.ancestors = tuple(block._replace(group=number) for block in entry.ancestors)
                    self._announce([*entry.ancestors, *[entry.claim] * entry.copies])

    def _announce(self, claims: list[BlockStored]) -> None:
        """All of one group."""
        self._changes += claims
        if claims and self.layout.chain_group in (claims[0].group, None):
            self._claimed.update([claim.digests[-1] for claim in claims])

    def _release_all(self) -> None:
        self._counts.clearings += 1
        for entries in self._entries.values():
            self._remove([name for name, entry in reversed(entries.items()) for _ in range(entry.copies)], entries)

    def _remove(self, names: list[VllmHash], entries: dict[VllmHash, _Entry]) -> None:
        for name in names:
            if (entry := entries.get(name)) is None:
                continue
            entry.copies -= 1
            if entry.claim:
                self._withdraw(entry.claim)
            if not entry.copies:
                del entries[name]
                for block in reversed(entry.ancestors):
                    self._withdraw(block)

    def _withdraw(self, claim: BlockStored) -> None:
        digest = claim.digests[-1]
        self._changes.append(BlockRemoved(digest, claim.group))
        if self.layout.chain_group in (claim.group, None) and (copies := self._claimed.pop(digest)) > 1:
            self._claimed[digest] = copies - 1

    def _store(self, event: Stored, token_ids: bytes, entries: dict[VllmHash, _Entry]) -> None:
        number = self._numbers[event.group_idx or 0]
        if len(event.block_hashes) * event.block_size < len(event.token_ids):
            placed = self._place_sparse(event, token_ids, number)
        elif not (placed := self._place_as_elsewhere(event, number)):
            placed = self._place_dense(event, token_ids, number)
        claims = []
        for name, new in placed:
            if (entry := entries.setdefault(name, new)) is not new:
                entry.copies += 1
            if entry.claim:
                claims.append(entry.claim)
        self._announce(claims)

    def _find(self, name: VllmHash | None) -> _Entry | None:
        """A prefix has the same name in every group. Attention's entry is preferred, as it has more hashes."""
        found = [entries[name] for entries in self._entries.values() if name in entries]
        return max(found, key=lambda entry: len(entry.claim.digests) if entry.claim else 0, default=None)

    def _place_as_elsewhere(self, event: Stored, number: int) -> list[tuple[VllmHash, _Entry]]:
        """Without hashing, if every name is known already from an entry of the same extent."""
        group, unit, placed = self.layout.groups[number], self.layout.hash_unit_tokens, []
        for name in event.block_hashes:
            if (known := self._find(name)) is None:
                return []
            if claim := known.claim:
                if group.kind is not GroupKind.RECURRENT and len(claim.digests) != _units(
                    group, unit, claim.end_tokens
                ):
                    return []
                claim = claim._replace(group=number)
            placed.append((name, _Entry(claim, known.encoding)))
        return placed

    def _place_dense(self, event: Stored, token_ids: bytes, number: int) -> list[tuple[VllmHash, _Entry]]:
        names, size = event.block_hashes, event.block_size
        if (parent := self._find(event.parent_block_hash)) and not parent.claim:
            return [(name, _Entry(None, parent.encoding)) for name in names]
        if (start := self._find_start(event, token_ids, number, parent)) is None:
            return []
        text_blocks = _count_text_blocks(event)
        ends = range(start.position + size, start.position + text_blocks * size + 1, size)
        claims: list[BlockStored | None] = [*self._claims_at(ends, start, token_ids, number)]
        if len(claims) == text_blocks:
            claims += [None] * (len(names) - text_blocks)
        encoding = start.encoding
        return [(name, _Entry(claim, encoding)) for name, claim in zip(names, claims, strict=False)]

    def _place_sparse(self, event: Stored, token_ids: bytes, number: int) -> list[tuple[VllmHash, _Entry]]:
        if placed := self._place_as_elsewhere(event, number):
            return placed
        # This group's blocks differ in size from full attention's, which names only some of their ends.
        known = {name: entry for name in event.block_hashes if (entry := self._find(name)) and entry.claim}
        parent = self._find(event.parent_block_hash)
        if not known or (event.parent_block_hash is not None and not (parent and parent.claim)):
            return []
        encoding = next(iter(known.values())).encoding
        start = _behind(parent.claim, encoding) if parent and parent.claim else _Start(0, encoding)
        ends: dict[VllmHash, int] = {}
        end = 0
        for name in reversed(event.block_hashes):
            # A window is kept as a run of blocks that ends where all groups end one.
            end = claim.end_tokens if name in known and (claim := known[name].claim) else end - event.block_size
            ends[name] = end
        every_end = range(start.position + event.block_size, max(ends.values()) + 1, event.block_size)
        claims = {claim.end_tokens: claim for claim in self._claims_at(every_end, start, token_ids, number)}
        return [(name, _Entry(claims[end], encoding)) for name, end in reversed(ends.items()) if end in claims]

    def _claims_at(self, ends: range, start: _Start, token_ids: bytes, number: int) -> list[BlockStored]:
        """The entries at `ends`, as far as there are hashes for them."""
        layout, group = self.layout, self.layout.groups[number]
        unit, before = layout.hash_unit_tokens, start.digests[-1] if start.digests else None
        digests = chain(token_ids, start.encoding, unit, layout.lookahead_tokens, before or ROOT)
        if group.block_tokens == unit:
            links = zip(digests, [before, *digests], ends, strict=False)
            return [BlockStored((digest,), parent, number, end) for digest, parent, end in links]
        known: list[bytes | None] = [*start.digests, *digests]
        first_unit = start.position // unit - len(start.digests)
        if not first_unit:
            known, first_unit = [None, *known], -1
        claims = []
        for end in ends:
            last = end // unit - first_unit
            first = last - (1 if group.kind is GroupKind.RECURRENT else _units(group, unit, end))
            if first < 1 or last > len(known):
                break
            claims.append(BlockStored(tuple(filter(None, known[first:last])), known[first - 1], number, end))
        return claims

    def _find_start(self, event: Stored, token_ids: bytes, number: int, parent: _Entry | None) -> _Start | None:
        if event.parent_block_hash is None:
            return _Start(0, packed_encoding(adapter=event.lora_name or "", cache_key=_salt_of(event)))
        if parent and parent.claim:
            return _behind(parent.claim, parent.encoding)
        start = self._search_prompts(event, token_ids, number)
        group, unit = self.layout.groups[number], self.layout.hash_unit_tokens
        if start and group.kind is GroupKind.FULL and not start.position % group.block_tokens:
            # The request that made this store holds every block before it.
            digests, units = start.digests, group.block_tokens // unit
            *ancestors, claim = blocks = [
                BlockStored(
                    tuple(digests[at : at + units]), digests[at - 1] if at else None, number, (at + units) * unit
                )
                for at in range(0, len(digests), units)
            ]
            entry = _Entry(claim, start.encoding, ancestors=tuple(ancestors))
            self._entries[event.group_idx or 0][event.parent_block_hash] = entry
            self._announce(blocks)
        return start

    def _search_prompts(self, event: Stored, token_ids: bytes, number: int) -> _Start | None:
        layout, size = self.layout, event.block_size
        unit, block = layout.hash_unit_tokens, layout.groups[number].block_tokens
        starts = {}
        for prompt, position in self._recent.find(
            token_ids[: len(event.token_ids) * ID_BYTES], event.lora_name or "", size
        ):
            digests = prompt.digests(layout)
            if (position + size) // unit > len(digests):
                continue
            # Had this prompt made the store, its own blocks before it would be held, and the entry have this name.
            block_start = position // block * block // unit
            if size < block and block_start and not self.claims(digests[block_start - 1]):
                continue
            if not self.claims(digests[(position + size) // unit - 1]):
                starts[digests[position // unit - 1]] = _Start(position, prompt.encoding, digests[: position // unit])
        return starts.popitem()[1] if len(starts) == 1 else None


def _pack_tokens(event: Stored) -> bytes:
    """With the token after them, where the last hash covers that too. Raises ValueError."""
    lookahead = event.lookahead_token_ids[-1][:1] if event.lookahead_token_ids else ()
    return pack_ids(event.token_ids) + pack_ids(lookahead)


def _behind(claim: BlockStored, encoding: Encoding) -> _Start:
    return _Start(claim.end_tokens, encoding, (claim.parent, *claim.digests) if claim.parent else claim.digests)


def _units(group: CacheGroup, unit: int, end: int) -> int:
    """How many hash units lie between the start of an entry's block and its end."""
    return (end % group.block_tokens or group.block_tokens) // unit


def _cut(layout: Layout, number: int) -> tuple[CacheGroup, int, int]:
    """All that a group's entries depend on."""
    return layout.groups[number], layout.hash_unit_tokens, layout.lookahead_tokens


def _other_keys(event: Stored, keys: list[object] | None) -> list[object]:
    """Extra keys have no labels. The adapter's name comes first."""
    return (keys or [])[1 if event.lora_name else 0 :]


def _salt_of(event: Stored) -> str:
    keys = _other_keys(event, event.extra_keys[0]) if event.extra_keys else []
    return next((key for key in keys if isinstance(key, str)), "")


def _count_text_blocks(event: Stored) -> int:
    """How many blocks come before the first with media or embeddings."""
    if event.extra_keys and any(event.extra_keys):
        for number, keys in enumerate(event.extra_keys[: len(event.block_hashes)]):
            if keys and not all(isinstance(key, str) for key in keys):
                return number
    return len(event.block_hashes)
