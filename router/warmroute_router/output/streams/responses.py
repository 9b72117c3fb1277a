"""The stream of /v1/responses: numbered events about items, whose whole text is said again when they end."""

import msgspec
from msgspec import Struct

from warmroute_proto.errors import UpstreamError
from warmroute_router.output.streams.stream import UNREADABLE, Json, Resumption, Splice, Stream
from warmroute_router.output.streams.transcript import Kind, Transcript
from warmroute_router.request import Relaying

_OPENINGS = ("response.created", "response.in_progress")
_ENDS = ("response.completed", "response.incomplete")
_FIRST_SERVERS_FIELDS = {"id", "created_at", "max_output_tokens"}
_ITEM_ADDED = "response.output_item.added"
_ITEM_DONE = "response.output_item.done"
_DELTA_KINDS = {"response.output_text.delta": Kind.TEXT, "response.reasoning_text.delta": Kind.REASONING}
_ITEM_KINDS = {"message": Kind.TEXT, "reasoning": Kind.REASONING}
_CALLS = ("function_call", "custom_tool_call")
_PARTS_ADDED = ("response.content_part.added", "response.reasoning_part.added")
_FRAMES = (
    *_PARTS_ADDED,
    *("response.content_part.done", "response.reasoning_part.done"),
    *("response.output_text.done", "response.reasoning_text.done"),
)


class _Item(Struct, gc=False):
    type: str


class _Response(Struct, gc=False):
    id: str | None = None
    created_at: int | float | None = None
    max_output_tokens: int | None = None
    status: str | None = None


class _Event(Struct, gc=False):
    type: str
    sequence_number: int = 0
    delta: str | None = None
    item: _Item | None = None
    response: _Response | None = None


_read_event = msgspec.json.Decoder(_Event).decode


class ResponsesStream(Stream):
    heartbeat = b'event: keepalive\ndata: {"type":"keepalive"}\n\n'

    def __init__(self, relaying: Relaying) -> None:
        super().__init__(relaying)
        self._response = _Response()
        self._sent_openings: set[str] = set()
        self._frames: list[bytes] = []
        self._sent_frames = 0

    def _new_splice(self, resumption: Resumption | None) -> Splice:
        del self._frames[self._sent_frames :]
        sent = _Sent(self._response, set(self._sent_openings), self._frames[:], self.next_sequence_number)
        return _ResponsesSplice(resumption, self.said, sent)

    def _take(self, event: bytes, data: bytes) -> bytes:
        try:
            read = _read_event(data)
        except UNREADABLE:
            return self._take_other(event, data)
        if kind := _DELTA_KINDS.get(read.type):
            if not read.delta or self._held:
                return self._defer(event)
            self.said.add(kind, read.delta)
            self._sent_frames = len(self._frames)
            self.next_sequence_number = read.sequence_number + 1
            return self._send(event)
        if read.type in _FRAMES or (read.item and read.item.type in _ITEM_KINDS):
            self._frames.append(data)
            return self._defer(event)
        if read.item and read.item.type in _CALLS:
            return self._hold(event)
        if read.response and read.response.status == "cancelled":
            return self._fail(event, UpstreamError("the reply was aborted", 503))
        if read.type in _ENDS:
            self.is_whole = True
        if read.type in _OPENINGS and read.response:
            self._response = read.response
            self._sent_openings.add(read.type)
            events = self._open(event)
        else:
            events = self._take_other(event, data)
        if events:
            self.next_sequence_number = read.sequence_number + 1
        return events


class _Sent(Struct):
    """What the caller has had, besides text."""

    response: _Response
    openings: set[str]
    frames: list[bytes]
    next_sequence_number: int


class _OpenItem:
    """The item in whose text the reply broke off. Whoever carries it on, it is closed from here."""

    def __init__(self, frames: list[Json], text: str) -> None:
        added = [frame for frame in frames if frame["type"] == _ITEM_ADDED][-1]
        self._part_added = [frame for frame in frames if frame["type"] in _PARTS_ADDED][-1]
        self._item = added["item"]
        self.kind = _ITEM_KINDS[self._item["type"]]
        self.place = {name: self._part_added[name] for name in ("content_index", "item_id", "output_index")}
        self.pieces = [text]

    def close(self, status: str) -> list[Json]:
        text = "".join(self.pieces)
        part = self._part_added["part"] | {"text": text}
        text_done = {**self.place, "text": text, "type": f"response.{part['type']}.done"}
        if self.kind is Kind.TEXT:
            text_done["logprobs"] = []
        if "logprobs" in part:
            part["logprobs"] = None
        part_done = {**self.place, "part": part, "type": self._part_added["type"].replace(".added", ".done")}
        item = self._item | {"content": [part], "status": status}
        return [text_done, part_done, {"item": item, "output_index": self.place["output_index"], "type": _ITEM_DONE}]


class _ResponsesSplice(Splice):
    def __init__(self, resumption: Resumption | None, said: Transcript, sent: _Sent) -> None:
        super().__init__(resumption, said.kind)
        self._sent = sent
        self._sent_text = said.last_part
        self._has_begun = False
        self._items: list[Json] = []
        self._open_item: _OpenItem | None = None
        self._is_carried_on = False
        self._first_index = 0

    def translate(self, fields: Json) -> list[Json]:
        if self.resumption and not self._has_begun:
            self._recall_items()
        events = self._translate_whole(fields) if "response" in fields else self._translate_part(fields)
        for event in events:
            event["sequence_number"] = self._sent.next_sequence_number
            self._sent.next_sequence_number += 1
        return events

    def _recall_items(self) -> None:
        self._has_begun = True
        frames = [msgspec.json.decode(frame) for frame in self._sent.frames]
        self._items = [frame["item"] for frame in frames if frame["type"] == _ITEM_DONE]
        self._open_item = _OpenItem(frames, self._sent_text)
        self._first_index = self._open_item.place["output_index"]

    def _translate_whole(self, fields: Json) -> list[Json]:
        if fields["type"] in self._sent.openings:
            return []
        response = fields["response"]
        for name in response.keys() & _FIRST_SERVERS_FIELDS:
            response[name] = getattr(self._sent.response, name)
        resumption = self.resumption
        if resumption is None or fields["type"] not in _ENDS:
            return [fields]
        resumption.check_prompt(response["usage"]["input_tokens"])
        self._restate(response["usage"], resumption)
        if resumption.is_spent:
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        closing = self._close_item("completed")
        response["output"] = self._items
        return [*closing, fields]

    def _translate_part(self, fields: Json) -> list[Json]:
        if self.resumption is None or "output_index" not in fields:
            return [fields]
        if self.resumption.is_spent:
            return []
        closing = []
        if self._open_item and not self._is_carried_on:
            kind = _ITEM_KINDS.get(fields["item"]["type"])
            self._check_first_kind(kind or Kind.TEXT)
            self._is_carried_on = kind is self._open_item.kind
            if not self._is_carried_on:
                closing = self._close_item("completed")
                self._first_index += 1
        if self._open_item:
            return self._carry_on(self._open_item, fields)
        fields["output_index"] += self._first_index
        if fields["type"] == _ITEM_DONE:
            self._items.append(fields["item"])
        return [*closing, fields]

    def _carry_on(self, item: _OpenItem, fields: Json) -> list[Json]:
        if fields["type"] in _DELTA_KINDS:
            fields["delta"] = self._without_repeat(fields["delta"])
            item.pieces.append(fields["delta"])
            return [fields | item.place]
        return self._close_item(fields["item"]["status"]) if fields["type"] == _ITEM_DONE else []

    def _close_item(self, status: str) -> list[Json]:
        item, self._open_item = self._open_item, None
        if item is None:
            return []
        events = item.close(status)
        self._items.append(events[-1]["item"])
        return events

    def _restate(self, usage: Json, resumption: Resumption) -> None:
        """This API has no way to say that the cached count is unknown."""
        usage["input_tokens"] = resumption.prompt_tokens
        usage["output_tokens"] += len(resumption.output.ids)
        usage["total_tokens"] = usage["input_tokens"] + usage["output_tokens"]
        output = usage["output_tokens_details"]
        output["reasoning_tokens"] = self._all_reasoning_tokens(output["reasoning_tokens"])
        details = usage["input_tokens_details"]
        details["cached_tokens"] = resumption.cached_tokens or 0
        if "cache_write_tokens" in details:
            details["cache_write_tokens"] = resumption.created_tokens
