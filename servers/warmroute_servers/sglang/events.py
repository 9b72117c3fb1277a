"""SGLang's KV cache events, put into the terms of `backend.py`. They are of pages, which the mirror makes blocks of."""

import hashlib
from typing import Any

import msgspec
from msgspec.structs import replace

from warmroute_proto.token_ids import pack_ids
from warmroute_servers.backend import Cleared, Event, Malformed, Removed, Stored
from warmroute_servers.event_sources import BatchDecoder

_MEDIA = {"CPU_PINNED": "CPU", "DISK": "STORAGE"}
_UNKNOWN_SALT = "an extra_key"


class _Stored(msgspec.Struct, tag="BlockStored", gc=False):
    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int | tuple[int, int]]
    """With EAGLE, each token stands in a pair with the next."""
    block_size: int
    medium: str | None = None
    cache_salt: str | None = None
    lora_name: str | None = None
    ownership: str | None = None


_DECODER = BatchDecoder[_Stored | Removed | Cleared](_Stored, Removed, Cleared)


class EventReader:
    def __init__(self) -> None:
        self._knows_names = False

    def decode_batch(self, payload: bytes) -> list[Event]:
        events: list[Event] = []
        for event in _DECODER.decode(payload):
            if isinstance(event, _Stored):
                if self._is_of_another_namespace(event):
                    event.cache_salt = _UNKNOWN_SALT
                events.append(_reword(event))
            else:
                events.append(replace(event, medium=_medium_of(event.medium)) if isinstance(event, Removed) else event)
        return events

    def _is_of_another_namespace(self, event: _Stored) -> bool:
        """In the "dynamo" format, only its name shows that a first page has an `extra_key`.

        Names count for nothing until one has proved to be made as we think.
        """
        if event.parent_block_hash is not None or event.cache_salt or event.lora_name or not event.block_hashes:
            return False
        units = event.token_ids[: event.block_size]
        try:
            page = pack_ids([token for unit in units for token in (unit if isinstance(unit, tuple) else (unit,))])
        except ValueError:
            return False
        is_plain = int.from_bytes(hashlib.sha256(page).digest()[:8], signed=True) == event.block_hashes[0]
        self._knows_names |= is_plain
        return self._knows_names and not is_plain


def _reword(event: _Stored) -> Event:
    token_ids: list[Any] = event.token_ids
    kinds = set(map(type, token_ids))
    if len(kinds) > 1:
        return Malformed("a store has both tokens and pairs", may_remove=False)
    has_pairs = tuple in kinds
    return Stored(
        [*event.block_hashes],
        event.parent_block_hash,
        [token for token, _ in token_ids] if has_pairs else token_ids,
        event.block_size,
        event.lora_name,
        extra_keys=[[key for key in (event.lora_name, event.cache_salt) if key]],
        kv_cache_spec_kind="full_attention",
        lookahead_token_ids=[[token_ids[-1][1]]] if has_pairs else None,
        medium=_medium_of(event.medium),
        ownership=event.ownership,
    )


def _medium_of(medium: str | None) -> str:
    return _MEDIA.get(medium or "", medium or "GPU")
