"""Works out which prefixes a store's hashes stand for. vLLM's hashes are only names: we hash the tokens ourselves.

Rules:

- A store that lists a hash for each of its blocks is located behind its parent. One that skips blocks does not say
  which, so its hashes are located through the group that has them already.
- A parent that was never announced lies inside a block, or is older than the events that we have. The store is then
  located only if the prompts lately sent leave no doubt about where it belongs.
- A chunk that a cache of its own names, as LMCache does, has no salt. It is located only where the main cache holds
  the same tokens, and under one salt alone.
- Blocks with an image or embeddings, and all behind them, are known but not claimed: our hashes cannot cover those.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import NamedTuple

import msgspec

from warmroute_index.events import BlockStored
from warmroute_index.hashing import ROOT, Encoding, chain, packed_encoding
from warmroute_index.layout import GroupKind, Layout
from warmroute_proto.token_ids import ID_BYTES, pack_ids
from warmroute_servers.backend import BlockName, Stored
from warmroute_workers.bridge.mirror.recent_prompts import RecentPrompts
from warmroute_workers.bridge.mirror.sent_blocks import whole_blocks

_LAST_UNITS = 3
"""A prompt's own partial entry ends within this many hash units of its end, whatever the draft mode."""


class Entry(msgspec.Struct, gc=False):
    claim: BlockStored | None
    encoding: Encoding
    copies: int = 1
    ancestors: tuple[BlockStored, ...] = ()
    """Blocks whose names we never heard. vLLM evicts a tail before its head, so they last as long as this one."""


Located = list[tuple[BlockName, Entry]]


class _Start(NamedTuple):
    """Where a store's tokens begin."""

    position: int
    encoding: Encoding
    digests: Sequence[bytes] = ()
    """The last hashes before that place, at least back to the start of its block."""


@dataclass(frozen=True)
class Locator:
    """Finds where in a prompt the stores of one group belong: the group of the layout that has this `number`."""

    layout: Layout
    number: int
    find: Callable[[BlockName | None], Entry | None]
    claims: Callable[[bytes], bool]
    recent: RecentPrompts

    def locate(self, event: Stored, token_ids: bytes) -> Located:
        """A store's entries, less those that cannot be located, plus a parent that is only now known to be held."""
        if located := self._as_elsewhere(event):
            return located
        return self._sparse(event, token_ids) if event.is_sparse else self._dense(event, token_ids)

    def recall(self, name: BlockName) -> Entry | None:
        """A new entry, without hashing, if the name is known already from one that spans no less."""
        if (known := self.find(name)) is None:
            return None
        if claim := known.claim:
            units = self._units_of(claim.end_tokens)
            if units > len(claim.digests):
                return None
            parent = claim.digests[-units - 1] if units < len(claim.digests) else claim.parent
            claim = BlockStored(claim.digests[-units:], parent, self.number, claim.end_tokens)
        return Entry(claim, known.encoding)

    def locate_chunks(self, event: Stored) -> Located:
        """Each chunk's entry is its last block, with the others as ancestors. Raises ValueError."""
        block_tokens = self.layout.groups[self.number].block_tokens
        blocks_each, rest = divmod(event.block_size, block_tokens)
        is_whole = len(event.token_ids) == len(event.block_hashes) * event.block_size
        if rest or not is_whole or not self.layout.is_plain:
            return []
        token_ids = pack_ids(event.token_ids)
        found = []
        for start in self._starts_of_chunk(event, token_ids):
            ends = range(start.position, start.position + len(event.token_ids) + 1, block_tokens)[1:]
            claims = self._claims_at(ends, start, token_ids)
            if len(claims) == len(ends) and self.claims(claims[-1].digests[-1]):
                found.append((claims, start.encoding))
        if len(found) != 1:
            return []
        claims, encoding = found[0]
        chunks = [claims[at : at + blocks_each] for at in range(0, len(claims), blocks_each)]
        entries = [Entry(chunk[-1], encoding, ancestors=tuple(chunk[:-1])) for chunk in chunks]
        return [*zip(event.block_hashes, entries, strict=True)]

    def _starts_of_chunk(self, event: Stored, token_ids: bytes) -> list[_Start]:
        if event.parent_block_hash is None:
            return [_Start(0, encoding) for encoding in self.recent.encodings_of(token_ids)]
        parent = self.find(event.parent_block_hash)
        return [_behind(parent.claim, parent.encoding)] if parent and parent.claim else []

    def _as_elsewhere(self, event: Stored) -> Located:
        """If every name is known already."""
        located = []
        for name in event.block_hashes:
            if (entry := self.recall(name)) is None:
                return []
            located.append((name, entry))
        return located

    def _dense(self, event: Stored, token_ids: bytes) -> Located:
        names = event.block_hashes
        located = []
        if event.parent_block_hash is None:
            start = _Start(0, packed_encoding(adapter=event.lora_name or "", cache_key=_salt_of(event)))
        elif (parent := self.find(event.parent_block_hash)) and parent.claim:
            start = _behind(parent.claim, parent.encoding)
        elif parent:
            return [(name, Entry(None, parent.encoding)) for name in names]
        elif found := self._search_prompts(event, token_ids):
            start = found
            group = self.layout.groups[self.number]
            if group.kind is GroupKind.FULL and not start.position % group.block_tokens:
                # The request that made this store holds every block before it.
                *ancestors, claim = whole_blocks(self.layout, self.number, start.digests, 0, len(start.digests))
                located.append((event.parent_block_hash, Entry(claim, start.encoding, ancestors=tuple(ancestors))))
        else:
            return []
        text_blocks = _count_text_blocks(event)
        ends = range(start.position, start.position + text_blocks * event.block_size + 1, event.block_size)[1:]
        claims = self._claims_at(ends, start, token_ids)
        located += zip(names, map(Entry, claims, repeat(start.encoding)), strict=False)
        return located + [(name, Entry(None, start.encoding)) for name in names[text_blocks:]]

    def _sparse(self, event: Stored, token_ids: bytes) -> Located:
        """For a group whose blocks differ in size from full attention's, which names only some of their ends."""
        known = {name: entry for name in event.block_hashes if (entry := self.find(name)) and entry.claim}
        parent = self.find(event.parent_block_hash)
        if not known or (event.parent_block_hash is not None and not (parent and parent.claim)):
            return []
        encoding = next(iter(known.values())).encoding
        start = _behind(parent.claim, encoding) if parent and parent.claim else _Start(0, encoding)
        ends: dict[BlockName, int] = {}
        end = 0
        for name in reversed(event.block_hashes):
            # A window is kept as a run of blocks that ends where all groups end one.
            end = claim.end_tokens if name in known and (claim := known[name].claim) else end - event.block_size
            ends[name] = end
        every_end = range(start.position + event.block_size, max(ends.values()) + 1, event.block_size)
        claims = {claim.end_tokens: claim for claim in self._claims_at(every_end, start, token_ids)}
        return [(name, Entry(claims[end], encoding)) for name, end in reversed(ends.items()) if end in claims]

    def _claims_at(self, ends: range, start: _Start, token_ids: bytes) -> list[BlockStored]:
        """The entries at `ends`, as far as there are hashes for them."""
        layout, number = self.layout, self.number
        unit, before = layout.hash_unit_tokens, start.digests[-1] if start.digests else None
        digests = chain(token_ids, start.encoding, unit, layout.lookahead_tokens, before or ROOT)
        if layout.groups[number].block_tokens == unit:
            return [*map(BlockStored, zip(digests), [before, *digests], repeat(number), ends)]
        known, first_unit, claims = [*start.digests, *digests], start.position // unit - len(start.digests), []
        for end in ends:
            last = end // unit - first_unit
            first = last - self._units_of(end)
            if first < (1 if first_unit else 0) or last > len(known):
                break
            claims.append(BlockStored(tuple(known[first:last]), known[first - 1] if first else None, number, end))
        return claims

    def _units_of(self, end: int) -> int:
        """How many hashes an entry that ends there has."""
        group = self.layout.groups[self.number]
        if group.kind is GroupKind.RECURRENT:
            return 1
        return (end % group.block_tokens or group.block_tokens) // self.layout.hash_unit_tokens

    def _search_prompts(self, event: Stored, token_ids: bytes) -> _Start | None:
        layout, size = self.layout, event.block_size
        unit, block = layout.hash_unit_tokens, layout.groups[self.number].block_tokens
        own_ids = token_ids[: len(event.token_ids) * ID_BYTES]
        by_likelihood: defaultdict[tuple[bool, bool], dict[bytes, _Start]] = defaultdict(dict)
        for prompt, position in self.recent.find(own_ids, event.lora_name or "", size):
            digests, end_unit = prompt.digests(layout), (position + size) // unit
            # Had this prompt made the store, its entry would be new, and behind a block that is held.
            if end_unit > len(digests) or self.claims(digests[end_unit - 1]):
                continue
            if size < block <= position and not self.claims(digests[position // block * block // unit - 1]):
                continue
            likelihood = size < block and len(digests) - end_unit < _LAST_UNITS, self.recent.is_running(prompt)
            before = digests[: position // unit]
            by_likelihood[likelihood][before[-1]] = _Start(position, prompt.encoding, before)
        starts = by_likelihood[max(by_likelihood, default=(False, False))]
        return starts.popitem()[1] if len(starts) == 1 else None


def _behind(claim: BlockStored, encoding: Encoding) -> _Start:
    return _Start(claim.end_tokens, encoding, (claim.parent, *claim.digests) if claim.parent else claim.digests)


def _salt_of(event: Stored) -> str:
    """Extra keys have no labels. The adapter's name comes first."""
    keys = (event.extra_keys[0] if event.extra_keys else None) or []
    return next((key for key in keys[1 if event.lora_name else 0 :] if isinstance(key, str)), "")


def _count_text_blocks(event: Stored) -> int:
    """How many blocks come before the first with media or embeddings."""
    if event.extra_keys and any(event.extra_keys):
        for number, keys in enumerate(event.extra_keys[: len(event.block_hashes)]):
            if keys and not all(isinstance(key, str) for key in keys):
                return number
    return len(event.block_hashes)
