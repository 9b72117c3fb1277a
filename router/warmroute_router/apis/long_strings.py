"""Decodes the long strings of a JSON text, such as images, apart from the rest and a slice at a time."""

import secrets
from collections.abc import Iterator
from typing import Any

import msgspec

from warmroute_router import json_slices
from warmroute_router.apis.joining import join_in_turns
from warmroute_router.errands import stop_if_abandoned

_LONGEST_ESCAPE_BYTES = len(r"\ud83d\ude42")
_STRING = msgspec.json.Decoder(str)


class LongStrings:
    """Each is replaced by a short stand-in, and put back once the rest has been decoded."""

    def __init__(self) -> None:
        self._by_stand_in: dict[str, str] = {}

    def take(self, text: bytes, start: int, end: int) -> bytes:
        """For what stands between two quotes. Returns its stand-in. Raises ValueError."""
        stand_in = secrets.token_hex(16)
        self._by_stand_in[stand_in] = join_in_turns(list(_decode_parts(text, start, end)))
        return stand_in.encode()

    def put_back(self, value: Any) -> Any:
        if not self._by_stand_in:
            return value
        if isinstance(value, dict):
            return {self.put_back(key): self.put_back(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.put_back, value))
        return self._by_stand_in.get(value, value) if isinstance(value, str) else value


def _decode_parts(text: bytes, start: int, end: int) -> Iterator[str]:
    while start < end:
        stop_if_abandoned()
        part, start = _decode_part(text, start, end)
        yield part


def _decode_part(text: bytes, start: int, end: int) -> tuple[str, int]:
    """With where it ends. A part that is cut within a character or an escape does not decode, so it is made longer."""
    first_cut = start + json_slices.SLICE_BYTES
    for cut in range(first_cut, first_cut + _LONGEST_ESCAPE_BYTES):
        try:
            return _STRING.decode(b'"%b"' % text[start : min(cut, end)]), cut
        except ValueError:
            continue
    raise ValueError(f"JSON is malformed: a string has an invalid character or escape after byte {start}")
