"""Learns a server's cache layout. Its settings give only a block size; each store describes its own group."""

import math

from warmroute_index.layout import CacheGroup, DraftMode, GroupKind, Layout
from warmroute_servers.backend import CacheSettings, Stored

_KINDS: dict[str | None, GroupKind] = {
    None: GroupKind.FULL,
    **dict.fromkeys(("full_attention", "mla_attention", "sink_full_attention"), GroupKind.FULL),
    **dict.fromkeys(("sliding_window", "sliding_window_mla"), GroupKind.SLIDING_WINDOW),
    "mamba": GroupKind.RECURRENT,
}


class Groups:
    """Until a store says otherwise, the layout is one group of full attention."""

    def __init__(self, settings: CacheSettings) -> None:
        self.unknown_kinds: set[str] = set()
        """Groups of these are left out, so predictions may be too high."""
        self.numbers: dict[int, int] = {}
        """By vLLM's index of a group, its place in the layout."""
        self._settings = settings
        self._groups: dict[int, CacheGroup] = {}
        self._certain: set[int] = set()  # The groups whose block size a store has shown. The others' is a guess.
        self._draft_mode = settings.draft_mode
        self.layout = self._build({0: CacheGroup(GroupKind.FULL, settings.block_tokens)})

    def learn(self, event: Stored) -> None:
        """Raises ValueError, and learns nothing, if the store cannot be right."""
        size, index = event.block_size, event.group_idx or 0
        if size < 1 or len(event.token_ids) % size or len(event.block_hashes) * size > len(event.token_ids):
            raise ValueError(f"{len(event.token_ids)} tokens do not make {len(event.block_hashes)} blocks of {size}")
        kind = _KINDS.get(event.kv_cache_spec_kind)
        if kind is None:
            if len(self.unknown_kinds) < len(_KINDS):
                self.unknown_kinds.add(str(event.kv_cache_spec_kind)[:40])
            return
        known, draft_mode = self._groups.get(index), self._draft_mode_of(event)
        if known and (known.kind, known.block_tokens, self._draft_mode) == (kind, size, draft_mode):
            self._certain.add(index)
            return
        if kind is GroupKind.SLIDING_WINDOW:  # It has no partial entries.
            group = CacheGroup(kind, size, event.kv_cache_spec_sliding_window)
        else:
            group = CacheGroup(kind, self._block_tokens_of(event, known))
        if known and (known.kind is not kind or (group.block_tokens % known.block_tokens and index in self._certain)):
            raise ValueError(f"group {index} has {known.kind} blocks of {known.block_tokens}, not {kind} of {size}")
        if (group, draft_mode) != (known, self._draft_mode):
            groups = dict(sorted({**self._groups, index: group}.items()))
            self.layout = self._build(groups, draft_mode)
            self._groups, self._draft_mode = groups, draft_mode
            self.numbers = {index: number for number, index in enumerate(groups)}
        if group.block_tokens == size:
            self._certain.add(index)

    def _block_tokens_of(self, event: Stored, known: CacheGroup | None) -> int:
        """A partial entry gives the hash unit as its block size."""
        size = event.block_size
        if len(event.token_ids) == size == self._settings.hash_unit_tokens:
            return known.block_tokens if known else max(size, self._settings.block_tokens)
        if len(event.token_ids) == size == self.layout.hash_unit_tokens and known:
            return known.block_tokens
        return size

    def _draft_mode_of(self, event: Stored) -> DraftMode:
        if event.lookahead_token_ids is not None:
            return DraftMode.LOOKAHEAD
        if not event.block_hashes:
            return self._draft_mode
        return DraftMode.DROP if self._settings.draft_mode is DraftMode.DROP else DraftMode.NONE

    def _build(self, groups: dict[int, CacheGroup], draft_mode: DraftMode | None = None) -> Layout:
        unit = self._settings.hash_unit_tokens or math.gcd(*(group.block_tokens for group in groups.values()))
        draft_mode = draft_mode or self._draft_mode
        has_pairs = self._settings.looks_ahead_by_pairs and draft_mode is DraftMode.LOOKAHEAD
        return Layout(tuple(groups.values()), unit, draft_mode, has_pairs)
