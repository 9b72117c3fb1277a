"""The stream of /v1/messages: numbered blocks, each with a start, deltas and a stop."""

import secrets

import msgspec
from msgspec import Struct

from warmroute_proto.errors import UpstreamError
from warmroute_proto.link.sse import split_event
from warmroute_router.apis.forwarded import find_usage, with_usage_field
from warmroute_router.output.streams.stream import UNREADABLE, Json, Resumption, Splice, Stream
from warmroute_router.output.streams.transcript import Kind
from warmroute_servers.usage import ServerUsage

_KINDS = {"thinking": Kind.REASONING, "text": Kind.TEXT}
_PROMPT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class _Delta(Struct, gc=False):
    text: str | None = None
    thinking: str | None = None
    stop_reason: str | None = None


class _Block(Struct, gc=False):
    type: str


class _Message(Struct, gc=False):
    usage: ServerUsage | None = None


class _Event(Struct, gc=False):
    type: str
    index: int = 0
    delta: _Delta | None = None
    content_block: _Block | None = None
    message: _Message | None = None


_read_event = msgspec.json.Decoder(_Event).decode


class MessagesStream(Stream):
    heartbeat = b'event: ping\ndata: {"type":"ping"}\n\n'
    _open_index = 0

    def _new_splice(self, resumption: Resumption | None) -> Splice:
        return _MessagesSplice(resumption, self.said.kind, self._open_index)

    def _take(self, event: bytes, data: bytes) -> bytes:
        try:
            read = _read_event(data)
        except UNREADABLE:
            return self._take_other(event, data)
        delta = read.delta
        if read.type == "content_block_delta" and delta:
            text = delta.text or delta.thinking
            if not text or self._held:
                return self._defer(event)
            self.said.add(Kind.TEXT if delta.text else Kind.REASONING, text)
            self._open_index = read.index
            return self._send(event)
        if read.content_block:
            return self._defer(event) if read.content_block.type in _KINDS else self._hold(event)
        if read.type == "content_block_stop":
            return self._defer(event)
        if read.type == "ping":
            return event + b"\n\n"
        if read.message:
            self.prompt_usage = read.message.usage
            return b"" if self._is_open else self._open(event)
        if read.type == "message_delta" and not (delta and delta.stop_reason):
            return self._fail(event, UpstreamError("the reply was aborted", 503))
        if read.type == "message_delta":
            return self._take_last_delta(event, data)
        if read.type == "message_stop":
            self.is_whole = self.usage is not None
            return self._hold(event)
        return self._take_other(event, data)

    def _take_last_delta(self, event: bytes, data: bytes) -> bytes:
        """Only vLLM is sure to repeat the prompt's counts here."""
        usage = find_usage(data, is_event=True)
        if usage and not usage.all_prompt_tokens and self.prompt_usage:
            for name in _PROMPT_COUNTS:
                if (tokens := getattr(self.prompt_usage, name)) is not None:
                    data = with_usage_field(data, name, tokens)
            event = b"%bdata: %b" % (split_event(event)[0], data)
        return self._take_other(event, data)


class _MessagesSplice(Splice):
    def __init__(self, resumption: Resumption | None, last_kind: Kind | None, open_index: int) -> None:
        super().__init__(resumption, last_kind)
        self._open_kind = last_kind  # Until the new server has carried that block on, or it has been closed.
        self._first_index = open_index

    def translate(self, fields: Json) -> list[Json]:
        resumption = self.resumption
        if resumption is None:
            return [fields]
        if fields["type"] == "message_start":
            resumption.check_prompt(msgspec.convert(fields["message"]["usage"], ServerUsage).all_prompt_tokens)
            return []
        if fields["type"] == "message_delta":
            _restate(fields["usage"], resumption)
            if resumption.is_spent:
                fields["delta"] = {"stop_reason": "max_tokens", "stop_sequence": None}
            return [*self._close_block(), fields]
        if "index" not in fields:
            return [fields]
        if resumption.is_spent:
            return []
        closing = []
        if self._open_kind:
            kind = _KINDS.get(fields["content_block"]["type"])
            self._check_first_kind(kind or Kind.TEXT)
            if kind is self._open_kind:
                self._open_kind = None
                return []
            closing = self._close_block()
        fields["index"] += self._first_index
        for name in fields.get("delta", {}).keys() & _KINDS.keys():
            fields["delta"][name] = self._without_repeat(fields["delta"][name])
        return [*closing, fields]

    def _close_block(self) -> list[Json]:
        kind, self._open_kind = self._open_kind, None
        if kind is None:
            return []
        index = self._first_index
        self._first_index += 1
        stop = {"type": "content_block_stop", "index": index}
        signature = {"type": "signature_delta", "signature": secrets.token_hex(16)}  # vLLM's is random too.
        return (
            [stop] if kind is Kind.TEXT else [{"type": "content_block_delta", "delta": signature, "index": index}, stop]
        )


def _restate(usage: Json, resumption: Resumption) -> None:
    usage["output_tokens"] += len(resumption.output.ids)
    usage["input_tokens"] = resumption.prompt_tokens
    shares = {
        "cache_read_input_tokens": resumption.cached_tokens or 0,
        "cache_creation_input_tokens": resumption.created_tokens,
    }
    for name, tokens in shares.items():
        if usage.pop(name, None) is not None and resumption.cached_tokens is not None:
            usage[name] = tokens
            usage["input_tokens"] -= tokens
