"""Our engine's cache events as vLLM words them, and the two sockets on which vLLM offers them."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

import msgspec
import zmq
import zmq.asyncio

from warmroute_index.events import BlockStored, CacheEvent
from warmroute_index.layout import GroupKind, Layout
from warmroute_proto.errors import StartError
from warmroute_workers.cache.sequence import Sequence

_KINDS = {GroupKind.FULL: "full_attention", GroupKind.SLIDING_WINDOW: "sliding_window", GroupKind.RECURRENT: "mamba"}
_END_OF_REPLAY = b"\xff" * 8
_BACKLOG_BATCHES = 100_000

VllmEvent = dict[str, Any]


class Origin(NamedTuple):
    adapter: str
    salt: str


def word_events(events: Iterable[CacheEvent], layout: Layout, sequences: Mapping[Sequence, Origin]) -> list[VllmEvent]:
    """`sequences` are those that may have stored something. A run of blocks becomes one store, as in vLLM."""
    worded: list[VllmEvent] = []
    sequence = None
    for event in events:
        if not isinstance(event, BlockStored):
            hashes = [_foreign_hash(event.digest)]
            worded.append({"type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU", "group_idx": event.group})
            continue
        unit = event.end_tokens // layout.hash_unit_tokens
        if sequence is None or sequence.digests[unit - 1 : unit] != [event.digests[-1]]:
            sequence = next(other for other in sequences if other.digests[unit - 1 : unit] == [event.digests[-1]])
        store = _word_store(event, layout, sequence, sequences[sequence])
        if worded and _continues(worded[-1], store):
            for name in ("block_hashes", "token_ids", "extra_keys", "lookahead_token_ids"):
                if name in store:
                    worded[-1][name] += store[name]
        else:
            worded.append(store)
    return worded


def _word_store(event: BlockStored, layout: Layout, sequence: Sequence, origin: Origin) -> VllmEvent:
    group, end, unit = layout.groups[event.group], event.end_tokens, layout.hash_unit_tokens
    size = unit if end % group.block_tokens else group.block_tokens
    start = end - size
    adapter, salt = origin
    store: VllmEvent = {
        "type": "BlockStored",
        "block_hashes": [_foreign_hash(event.digests[-1])],
        "parent_block_hash": _foreign_hash(sequence.digests[start // unit - 1]) if start else None,
        "token_ids": sequence.token_ids[start:end],
        "block_size": size,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": adapter or None,
        "extra_keys": [[key for key in (adapter, "" if start else salt) if key] or None],
        "group_idx": event.group,
        "kv_cache_spec_kind": _KINDS[group.kind],
    }
    if group.window_tokens:
        store["kv_cache_spec_sliding_window"] = group.window_tokens
    if layout.lookahead_tokens:
        store["lookahead_token_ids"] = [sequence.token_ids[end : end + layout.lookahead_tokens]]
    return store


def _continues(earlier: VllmEvent, store: VllmEvent) -> bool:
    is_alike = all(earlier.get(name) == store[name] for name in ("type", "group_idx", "block_size"))
    return is_alike and earlier["block_hashes"][-1] == store["parent_block_hash"]


def _foreign_hash(digest: bytes) -> int:
    """From the end of the digest, which the index never sees."""
    return int.from_bytes(digest[-8:])


class EventSockets:
    """Port 0 takes a free one. Raises StartError."""

    def __init__(self, host: str, port: int, replay_port: int | None, buffer_batches: int) -> None:
        self._context = zmq.asyncio.Context()
        self._live = self._context.socket(zmq.PUB)
        self._live.sndhwm = _BACKLOG_BATCHES
        self._buffer: deque[list[bytes]] = deque(maxlen=buffer_batches)
        self._sequence = 0
        self._replaying: asyncio.Task[NoReturn] | None = None
        self.replay_endpoint = None
        try:
            self.endpoint = _bind(self._live, host, port)
            if replay_port is not None:
                replay = self._context.socket(zmq.ROUTER)
                replay.sndhwm = buffer_batches + 1
                self.replay_endpoint = _bind(replay, host, replay_port)
                self._replaying = asyncio.create_task(self._replay_forever(replay))
        except zmq.ZMQError as error:
            self.close()
            raise StartError(f"cannot listen for subscribers: {error}") from None

    async def publish(self, events: list[VllmEvent], rank: int) -> None:
        frames = [b"", self._sequence.to_bytes(8), msgspec.msgpack.encode([time.time(), events, rank])]
        self._sequence += 1
        self._buffer.append(frames)
        await self._live.send_multipart(frames)

    def close(self) -> None:
        if self._replaying:
            self._replaying.cancel()
        self._context.destroy(linger=0)

    async def _replay_forever(self, socket: zmq.asyncio.Socket) -> NoReturn:
        while True:
            client, *_, first = await socket.recv_multipart()
            for frames in [*(frames for frames in self._buffer if frames[1] >= first), [b"", _END_OF_REPLAY, b""]]:
                await socket.send_multipart([client, b"", *frames])


def _bind(socket: zmq.asyncio.Socket, host: str, port: int) -> str:
    socket.bind(f"tcp://{host}:{port}")
    return socket.getsockopt_string(zmq.LAST_ENDPOINT)
