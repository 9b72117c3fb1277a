"""What the rest of warmroute knows of an outside server, whatever its kind."""

from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from warmroute_index.layout import DraftMode


@dataclass(frozen=True)
class VllmServer:
    url: str
    """Without /v1."""
    events: str | None = None
    """The endpoint of the first rank. None takes what the server says."""
    replay: str | None = None
    api_key: str = field(default="", repr=False)
    draft_mode: DraftMode = DraftMode.NONE


@dataclass(frozen=True)
class EventSource:
    events: str
    replay: str | None = None
    may_listen: bool = False
    """Whether the publisher may be waiting for us to listen at `events`."""


@dataclass(frozen=True)
class CacheSettings:
    block_tokens: int
    hash_unit_tokens: int | None = None
    """vLLM's --prefix-match-unit."""
    draft_mode: DraftMode = DraftMode.NONE
    """What the user says. Events show a lookahead, but never the drop."""


@dataclass(frozen=True)
class RankFacts:
    """When these change, all that was learned about the rank's cache is void."""

    settings: CacheSettings
    cache_tokens: int
    prefix_caching: bool
    source: EventSource | None


@dataclass(frozen=True)
class ServerFacts:
    names: tuple[str, ...]
    adapters: tuple[str, ...]
    context_tokens: int
    ranks: dict[int, RankFacts]
    notes: tuple[str, ...]


VllmHash = int | bytes
"""Opaque: its algorithm, seed and inputs vary by deployment, so it only ever serves as a name."""
_GroupIndex = Annotated[int, msgspec.Meta(ge=0, lt=256)]


class _Event(msgspec.Struct, gc=False, kw_only=True):
    medium: str | None = None
    locality: str | None = None
    ownership: str | None = None

    @property
    def is_in_main_cache(self) -> bool:
        return self.medium in ("GPU", None) and self.locality != "REMOTE" and self.ownership is None


class Stored(_Event, tag="BlockStored"):
    block_hashes: list[VllmHash]
    parent_block_hash: VllmHash | None
    token_ids: list[int]
    block_size: int
    lora_name: str | None = None
    extra_keys: list[list[Any] | None] | None = None
    group_idx: _GroupIndex | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: int | None = None
    lookahead_token_ids: list[list[int]] | None = None

    @property
    def is_sparse(self) -> bool:
        return len(self.block_hashes) * self.block_size < len(self.token_ids)


class Removed(_Event, tag="BlockRemoved"):
    block_hashes: list[VllmHash]
    group_idx: _GroupIndex | None = None


class Cleared(_Event, tag="AllBlocksCleared"):
    pass


@dataclass(frozen=True)
class Malformed:
    problem: str
    may_remove: bool
    """False only if it is known to be a store, whose loss makes no claim untrue."""


Event = Stored | Removed | Cleared | Malformed
