"""Encodes large JSON in pieces, since msgspec lets no other thread run until it is done."""

import msgspec

from warmroute_router import json_slices
from warmroute_router.errands import stop_if_abandoned

_encode = msgspec.json.Encoder().encode


def encode_in_pieces(value: object) -> bytes:
    """The very bytes that msgspec would give, for a value that was decoded from JSON."""
    writer = _Writer()
    writer.write(value)
    return b"".join([*writer.pieces, bytes(writer.rest)])  # This lets other threads run.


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
        else:
            self._add(_encode(value))

    def _add(self, text: bytes) -> None:
        self.rest += text
        if len(self.rest) > json_slices.SLICE_BYTES:
            stop_if_abandoned()
            self.pieces.append(bytes(self.rest))
            self.rest.clear()
