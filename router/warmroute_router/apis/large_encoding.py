"""Encodes large JSON in pieces, since msgspec lets no other thread run until it is done."""

from collections.abc import Iterator

import msgspec

from warmroute_proto.token_ids import unpack_ids
from warmroute_router import json_slices
from warmroute_router.errands import stop_if_abandoned

_encode = msgspec.json.Encoder().encode
_ID_SLICE_BYTES = 2**16


def encode_in_pieces(value: object) -> bytes:
    """What msgspec would give for a value that was decoded from JSON. Bytes in it are packed ids, and become lists."""
    writer = _Writer()
    writer.write(value)
    return b"".join([*writer.pieces, bytes(writer.rest)])  # This lets other threads run.


def encode_utf8(text: str) -> bytes:
    starts = range(0, len(text), json_slices.SLICE_BYTES)
    return b"".join([text[start : start + json_slices.SLICE_BYTES].encode() for start in starts])


def ids_in_slices(packed: bytes) -> Iterator[tuple[int, ...]]:
    for start in range(0, len(packed), _ID_SLICE_BYTES):
        stop_if_abandoned()
        yield unpack_ids(packed[start : start + _ID_SLICE_BYTES])


class _Writer:
    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.rest = bytearray()

    def write(self, value: object) -> None:
        if isinstance(value, dict) and value:
            for number, (name, item) in enumerate(value.items()):
                self.rest += b"," if number else b"{"
                self.write(name)
                self.rest += b":"
                self.write(item)
            self.rest += b"}"
        elif isinstance(value, list) and value:
            for number, item in enumerate(value):
                self.rest += b"," if number else b"["
                self.write(item)
            self.rest += b"]"
        elif isinstance(value, str) and len(value) > json_slices.SLICE_BYTES:
            self.rest += b'"'
            for start in range(0, len(value), json_slices.SLICE_BYTES):
                self._add(_encode(value[start : start + json_slices.SLICE_BYTES])[1:-1])
            self.rest += b'"'
        elif isinstance(value, bytes):
            self.rest += b"["
            for number, ids in enumerate(ids_in_slices(value)):
                self.rest += b"," if number else b""
                self._add(_encode(ids)[1:-1])
            self.rest += b"]"
        else:
            self._add(_encode(value))

    def _add(self, text: bytes) -> None:
        self.rest += text
        if len(self.rest) > json_slices.SLICE_BYTES:
            stop_if_abandoned()
            self.pieces.append(bytes(self.rest))
            self.rest.clear()
