"""Where a rank's KV events are, and how a batch of them is read. vLLM and SGLang send them alike. This does no I/O."""

from typing import Any, Generic, TypeVar
from urllib.parse import urlsplit

import msgspec

from warmroute_servers.backend import EventSource, Malformed, Server

NO_EVENTS = "so prompts are routed by what has been sent to it"

_FAULTS = (ValueError, RecursionError, OverflowError)  # Which covers msgspec's errors and invalid UTF-8.
_Event = TypeVar("_Event", bound=msgspec.Struct)


class _RawBatch(msgspec.Struct, array_like=True):
    time: Any
    events: list[msgspec.Raw]


class _Tag(msgspec.Struct):
    type: str


class BatchDecoder(Generic[_Event]):
    """Unknown fields and unknown event types are skipped."""

    def __init__(self, store: type[_Event], removal: type[_Event], clearing: type[_Event]) -> None:
        self._store = store
        self._kinds = {kind.__struct_config__.tag: kind for kind in (store, removal, clearing)}
        events: Any = list.__class_getitem__(store | removal | clearing)
        batch = msgspec.defstruct("Batch", [("time", float), ("events", events)], array_like=True)
        self._decoder: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(batch)

    def decode(self, payload: bytes) -> list[_Event | Malformed]:
        """The events of one message. What cannot be read comes back as `Malformed`."""
        try:
            return [*self._decoder.decode(payload).events]
        except _FAULTS:
            pass
        try:
            raw_events = msgspec.msgpack.decode(payload, type=_RawBatch).events
        except _FAULTS as error:
            return [Malformed(str(error), may_remove=True)]
        return [event for event in map(self._decode_event, raw_events) if event]

    def _decode_event(self, raw: msgspec.Raw) -> _Event | Malformed | None:
        kind = None
        try:
            kind = self._kinds.get(msgspec.msgpack.decode(raw, type=_Tag).type)
            return msgspec.msgpack.decode(raw, type=kind) if kind else None
        except _FAULTS as error:
            return Malformed(str(error), may_remove=kind is not self._store)


def find_source(server: Server, place: int, told_events: str | None, told_replay: str | None) -> EventSource | None:
    """For the rank at this place among the server's. The user's endpoints go before those that the server has told."""
    events = _for_rank(server.events, place) or told_events
    replay = _for_rank(server.replay, place) or told_replay
    if not events:
        return None
    host = urlsplit(server.url).hostname or ""
    # Unless its endpoint has one of these marks, the server may be connecting, and waiting for us to listen.
    server_binds = any(mark in f"{events} {told_events}" for mark in ("*", "::", "ipc://"))
    return EventSource(_on_host(events, host), replay and _on_host(replay, host), may_listen=not server_binds)


def _for_rank(endpoint: str | None, place: int) -> str | None:
    if not endpoint or not endpoint.startswith("tcp://"):
        return endpoint
    address, _, port = endpoint.rpartition(":")
    return f"{address}:{int(port) + place}"


def _on_host(endpoint: str, host: str) -> str:
    address, _, port = endpoint.rpartition(":")
    if address not in ("tcp://*", "tcp://0.0.0.0", "tcp://[::]"):
        return endpoint
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
