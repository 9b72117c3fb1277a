"""Parses and writes large protobuf messages in parts, since the library lets no other thread run until it is done.

Runs of short fields are merged as they are. A long field is merged with a short stand-in for its value, so the library
still decides what repeats, replaces or clears what. Its real value is read a slice at a time.
"""

import codecs
import re
import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from warmroute_proto.v1 import router_pb2 as pb
from warmroute_router.apis.joining import join_in_turns
from warmroute_router.apis.large_encoding import encode_utf8, ids_in_slices
from warmroute_router.errands import stop_if_abandoned
from warmroute_router.limits import SIZED, bounds_of_value, read_varint

_PART_BYTES = 2**17
VARINT_END = re.compile(rb"[\x00-\x7f]")
_ANYWHERE = re.compile(b"")
_FIRST_TAG = b"\x0a"
"""Of a field numbered 1."""
_LEAST_STAND_IN = 2**62

_Ids = NDArray[np.int64] | NDArray[np.uint32]


def parse_in_parts(message: Message, data: bytes) -> Any:
    """For bytes that are within the limits. The result can be read like a message. Raises ValueError or DecodeError."""
    parser = _Parser(data)
    parser.merge(message, 0, len(data))
    return _Restored(message, parser) if parser.texts or parser.ids else message


def parse_ids(packed: bytes) -> NDArray[np.int64]:
    """Through NumPy, no id becomes a Python object. Raises DecodeError."""
    return np.asarray(pb.TokenIds.FromString(_field(_FIRST_TAG, packed)).ids, np.int64)


def encode_prompts(prompts: list[bytes]) -> bytes:
    """A TokenizeResponse with these packed ids."""
    pieces = []
    for packed in prompts:
        parts = [pb.TokenIds(ids=ids).SerializeToString() for ids in ids_in_slices(packed)]
        pieces += [_FIRST_TAG + _varint(sum(map(len, parts))), *parts]
    return b"".join(pieces)


def encode_text(text: str) -> bytes:
    """A DetokenizeResponse."""
    return _field(_FIRST_TAG, encode_utf8(text)) if text else b""


class _Parser:
    """It keeps the real `texts` and `ids` by their stand-ins."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.texts: dict[str, str] = {}
        self.ids: dict[int, list[_Ids]] = {}

    def merge(self, message: Message, start: int, end: int) -> None:
        data = self._data
        at = start
        while at < end:
            tag, tag_end = read_varint(data, at)
            value_at, field_end = bounds_of_value(data, tag, tag_end)
            if field_end > end:
                raise ValueError("it is cut short")
            if tag & 7 == SIZED and field_end - value_at > _PART_BYTES:
                message.MergeFromString(data[start:at])
                self._merge_long(message, data[at:tag_end], value_at, field_end)
                start = field_end
            elif field_end - start >= _PART_BYTES or field_end == end:
                stop_if_abandoned()
                message.MergeFromString(data[start:field_end])
                start = field_end
            at = field_end

    def _merge_long(self, message: Message, tag: bytes, start: int, end: int) -> None:
        number = read_varint(tag, 0)[0] >> 3
        field = next((field for field in message.DESCRIPTOR.fields if field.number == number), None)
        if field is not None and _is_map(field):
            message.MergeFromString(_field(tag, self._data[start:end]))
        elif field is not None and field.type == field.TYPE_STRING:
            message.MergeFromString(_field(tag, self._take_text(start, end)))
        elif field is not None and field.is_packed:
            message.MergeFromString(_field(tag, self._take_ids(start, end)))
        else:
            message.MergeFromString(_field(tag, b""))
            if field is not None and field.message_type:
                inner = getattr(message, field.name)
                self.merge(inner[-1] if field.is_repeated else inner, start, end)

    def _take_text(self, start: int, end: int) -> bytes:
        stand_in = secrets.token_hex(16)
        self.texts[stand_in] = join_in_turns(list(codecs.iterdecode(self._slices(start, end, _ANYWHERE), "utf-8")))
        return stand_in.encode()

    def _take_ids(self, start: int, end: int) -> bytes:
        stand_in = _LEAST_STAND_IN + secrets.randbits(62)
        self.ids[stand_in] = [_narrowed(parse_ids(part)) for part in self._slices(start, end, VARINT_END)]
        return _varint(stand_in)

    def _slices(self, start: int, end: int, cut_after: re.Pattern[bytes]) -> Iterator[bytes]:
        while start < end:
            stop_if_abandoned()
            found = cut_after.search(self._data, start + _PART_BYTES, end)
            cut = found.end() if found else end
            yield self._data[start:cut]
            start = cut


class _Restored:
    """A message whose fields give real values for stand-ins."""

    def __init__(self, message: Message, parser: _Parser) -> None:
        self._message = message
        self._parser = parser

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._message, name)
        field = self._message.DESCRIPTOR.fields_by_name.get(name)
        if field is None or _is_map(field):
            return value
        if field.is_packed:
            return self._restore_ids(np.asarray(value, np.int64))
        return list(map(self._restore, value)) if field.is_repeated else self._restore(value)

    def _restore(self, value: Any) -> Any:
        if isinstance(value, Message):
            return _Restored(value, self._parser)
        return self._parser.texts.get(value, value)

    def _restore_ids(self, given: NDArray[np.int64]) -> memoryview:
        places = np.flatnonzero(given >= _LEAST_STAND_IN)
        parts = []
        start = 0
        for at in places[np.isin(given[places], list(self._parser.ids))]:
            parts += [_narrowed(given[start:at]), *self._parser.ids[given.item(at)]]
            start = at + 1
        return np.concatenate([*parts, _narrowed(given[start:])]).data


def _narrowed(ids: NDArray[np.int64]) -> _Ids:
    narrow = ids.astype(np.uint32)
    return narrow if np.array_equal(narrow, ids) else ids


def _is_map(field: Any) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def _field(tag: bytes, value: bytes) -> bytes:
    return b"".join((tag, _varint(len(value)), value))


def _varint(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, value.bit_length() or 1, 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
