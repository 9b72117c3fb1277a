"""vLLM's KV cache events, as versions from 0.24 encode them. Unknown fields and unknown event types are skipped."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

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


class _Batch(msgspec.Struct, array_like=True):
    time: float
    events: list[Stored | Removed | Cleared]


class _RawBatch(msgspec.Struct, array_like=True):
    time: Any
    events: list[msgspec.Raw]


class _Tag(msgspec.Struct):
    type: str


_KINDS: dict[str, type[Stored | Removed | Cleared]] = {
    "BlockStored": Stored,
    "BlockRemoved": Removed,
    "AllBlocksCleared": Cleared,
}
_DECODER = msgspec.msgpack.Decoder(_Batch)
_FAULTS = (ValueError, RecursionError, OverflowError)  # Which covers msgspec's errors and invalid UTF-8.


def decode_batch(payload: bytes) -> list[Event]:
    """Never raises: what cannot be read comes back as `Malformed`."""
    try:
        return [*_DECODER.decode(payload).events]
    except _FAULTS:
        pass
    try:
        raw_events = msgspec.msgpack.decode(payload, type=_RawBatch).events
    except _FAULTS as error:
        return [Malformed(str(error), may_remove=True)]
    return [event for raw in raw_events if (event := _decode_event(raw))]


def _decode_event(raw: msgspec.Raw) -> Event | None:
    kind = None
    try:
        kind = _KINDS.get(msgspec.msgpack.decode(raw, type=_Tag).type)
        return msgspec.msgpack.decode(raw, type=kind) if kind else None
    except _FAULTS as error:
        return Malformed(str(error), may_remove=kind is not Stored)
