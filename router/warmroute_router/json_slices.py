"""Finds the structure of a JSON text a slice at a time, so that no call holds up other threads for long."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

SLICE_BYTES = 2**17

QUOTE, COMMA, OPEN_ARRAY, OPEN_OBJECT = b'",[{'

_IS_MARK = bytes(byte in b'",[]{}' for byte in range(256))
_DEPTH_CHANGE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int32)


class Slice(NamedTuple):
    """The brackets and commas that stand outside strings."""

    marks: NDArray[np.uint8]
    places: NDArray[np.intp]
    """In the whole text."""
    depths: NDArray[np.int32]
    """Just after each mark."""
    quotes: NDArray[np.intp]
    """The places of those that open or close a string."""

    @property
    def is_opening(self) -> NDArray[np.bool_]:
        is_opening: NDArray[np.bool_] = (self.marks == OPEN_ARRAY) | (self.marks == OPEN_OBJECT)
        return is_opening


def slices_of(text: bytes) -> Iterator[Slice]:
    """Of text that is not JSON, they are right up to its first fault."""
    start = depth = 0
    is_in_string = False
    while start < len(text):
        part = text[start : start + SLICE_BYTES]
        if b"\\" in part:
            part = part.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        if not is_in_string or b'"' in part:
            places = np.flatnonzero(np.frombuffer(part.translate(_IS_MARK), np.bool_))
            marks = np.frombuffer(part, np.uint8)[places]
            is_quote = marks == QUOTE
            is_outside = (np.logical_xor.accumulate(is_quote) == is_in_string) & ~is_quote
            marks = marks[is_outside]
            depths = depth + np.cumsum(_DEPTH_CHANGE[marks], dtype=np.int32)
            quotes = start + places[is_quote]
            yield Slice(marks, start + places[is_outside], depths, quotes)
            is_in_string ^= len(quotes) % 2 == 1
            depth = int(depths[-1]) if len(depths) else depth
        start += len(part) + part.endswith(b"\\")  # What a last backslash escapes is no mark.
