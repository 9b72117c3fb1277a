"""The stream of a /v1/completions that was forwarded whole. No server can carry it on."""

import msgspec
from msgspec import Struct

from warmroute_router.output.streams.stream import DONE, UNREADABLE, Json, Resumption, Splice, Stream, part_usage
from warmroute_servers.usage import ServerUsage


class _Choice(Struct, gc=False):
    text: str = ""
    finish_reason: str | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice]
    usage: ServerUsage | None = None


_read_chunk = msgspec.json.Decoder(_Chunk).decode


class CompletionStream(Stream):
    def _new_splice(self, resumption: Resumption | None) -> Splice:
        return _Afresh(resumption, None)

    def _take(self, event: bytes, data: bytes) -> bytes:
        try:
            chunk = _read_chunk(data)
        except UNREADABLE:
            self.is_whole |= data == DONE
            return self._take_other(event, data)
        if not chunk.choices:
            return self._take_other(event, data)
        self.bar = "text in place of tokens"
        self.unknown_events += any(choice.text for choice in chunk.choices)
        if chunk.usage and any(choice.finish_reason for choice in chunk.choices):
            event, usage = part_usage(data)
            return self._send(event) + self._take_other(b"data: " + usage, usage)
        return self._send(event)


class _Afresh(Splice):
    def translate(self, fields: Json) -> list[Json]:
        return [fields]
