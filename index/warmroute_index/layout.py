"""How a worker's KV cache is cut up. Equal layouts give equal hash chains and equal hits."""

import math
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Self


class GroupKind(StrEnum):
    FULL = "full"
    SLIDING_WINDOW = "sliding_window"
    RECURRENT = "recurrent"


class DraftMode(StrEnum):
    """How a cache copes with draft layers, whose KV at one position depends on the next token."""

    NONE = "none"
    DROP = "drop"
    """A group with draft layers must match one unit past the hit, and gives that unit up."""
    LOOKAHEAD = "lookahead"
    """Each hash also covers the token after its unit."""


@dataclass(frozen=True)
class CacheGroup:
    """Layers that share a block table."""

    kind: GroupKind
    block_tokens: int
    window_tokens: int | None = None
    """For a sliding window: its width, counting the current token."""
    has_draft_layers: bool = False
    """If no group of a layout says so, all have them."""

    def __post_init__(self) -> None:
        if self.block_tokens < 1:
            raise ValueError(f"a block needs at least one token, not {self.block_tokens}")
        if (self.kind is GroupKind.SLIDING_WINDOW) != (self.window_tokens is not None):
            raise ValueError("sliding-window groups, and only they, have a window")
        if self.window_tokens is not None and self.window_tokens < 2:
            raise ValueError(f"a window of {self.window_tokens} has no earlier token to cache")


@dataclass(frozen=True)
class Layout:
    groups: tuple[CacheGroup, ...]
    hash_unit_tokens: int
    draft_mode: DraftMode = DraftMode.NONE
    has_pairs: bool = False
    """Whether the lookahead is never a prompt's last token. With EAGLE, SGLang keys its cache by pairs."""

    def __post_init__(self) -> None:
        if not self.groups:
            raise ValueError("a layout needs at least one cache group")
        if self.hash_unit_tokens < 1 or any(g.block_tokens % self.hash_unit_tokens for g in self.groups):
            raise ValueError(f"the hash unit, {self.hash_unit_tokens}, must divide every block size")

    @classmethod
    def full_attention(cls, block_tokens: int) -> Self:
        return cls((CacheGroup(GroupKind.FULL, block_tokens),), block_tokens)

    @cached_property
    def is_plain(self) -> bool:
        """Whether a hit follows from how far full attention matches. All other layouts need resume points."""
        return [group.kind for group in self.groups] == [GroupKind.FULL]

    @cached_property
    def chain_group(self) -> int | None:
        """The number of the first full-attention group, whose chain the index holds."""
        return next((number for number, group in enumerate(self.groups) if group.kind is GroupKind.FULL), None)

    @cached_property
    def scheduler_block_tokens(self) -> int:
        """The shortest length at which every group ends a block."""
        return math.lcm(*(group.block_tokens for group in self.groups))

    @cached_property
    def partial_hits(self) -> bool:
        """Whether a hit may end inside a block. A recurrent group asks for it; a coarse window forbids it."""
        coarse = {group.kind for group in self.groups if group.block_tokens > self.hash_unit_tokens}
        return len(self.groups) > 1 and GroupKind.RECURRENT in coarse and GroupKind.SLIDING_WINDOW not in coarse

    @cached_property
    def alignment_tokens(self) -> int:
        """Every hit is a multiple of this."""
        return self.hash_unit_tokens if self.partial_hits else self.scheduler_block_tokens

    @property
    def lookahead_tokens(self) -> int:
        return 1 if self.draft_mode is DraftMode.LOOKAHEAD else 0

    def drop_tokens(self, group: CacheGroup) -> int:
        """How far past a hit `group` must match."""
        if self.draft_mode is not DraftMode.DROP or group.kind is GroupKind.RECURRENT:
            return 0
        if not group.has_draft_layers and any(other.has_draft_layers for other in self.groups):
            return 0
        return self.hash_unit_tokens if self.partial_hits else group.block_tokens
