"""vLLM's KV cache events, as versions from 0.24 encode them. Unknown fields and unknown event types are skipped."""

from typing import Any, get_args

import msgspec

from warmroute_servers.backend import Cleared, Event, Malformed, Removed, Stored


class _Batch(msgspec.Struct, array_like=True):
    time: float
    events: list[Stored | Removed | Cleared]


class _RawBatch(msgspec.Struct, array_like=True):
    time: Any
    events: list[msgspec.Raw]


class _Tag(msgspec.Struct):
    type: str


_KINDS = {kind.__struct_config__.tag: kind for kind in get_args(Stored | Removed | Cleared)}
_DECODER = msgspec.msgpack.Decoder(_Batch)
_FAULTS = (ValueError, RecursionError, OverflowError)  # Which covers msgspec's errors and invalid UTF-8.


def decode_batch(payload: bytes) -> list[Event]:
    """The events of one message. What cannot be read comes back as `Malformed`."""
    try:
        return [*_DECODER.decode(payload).events]
    except _FAULTS:
        pass
    try:
        raw_events = msgspec.msgpack.decode(payload, type=_RawBatch).events
    except _FAULTS as error:
        return [Malformed(str(error), may_remove=True)]
    return [event for event in map(_decode_event, raw_events) if event]


def _decode_event(raw: msgspec.Raw) -> Event | None:
    kind = None
    try:
        kind = _KINDS.get(msgspec.msgpack.decode(raw, type=_Tag).type)
        return msgspec.msgpack.decode(raw, type=kind) if kind else None
    except _FAULTS as error:
        return Malformed(str(error), may_remove=kind is not Stored)
