"""Measures JSON and protobuf before they are parsed.

Parsed, a few megabytes of brackets would take gigabytes and seconds, and two bytes of protobuf can take a hundred.
"""

import numpy as np
from google.protobuf.descriptor import Descriptor

from warmroute_router.errands import stop_if_abandoned
from warmroute_router.json_slices import COMMA, slices_of

MAX_DEPTH = 128
MAX_ITEMS = 2**20
"""Strings, arrays and objects together."""

MAX_VALUES = 2**23
"""Those and numbers, such as token ids."""

LARGE_BYTES = 2 * MAX_ITEMS
"""No JSON of this size is past any limit but that on depth. Larger JSON is read in slices, on a thread."""

_AS_ARRAYS = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def count_up_to(text: bytes, byte: bytes, limit: int) -> int:
    """For a rare byte, this is ten times as fast as `bytes.count`."""
    return len(text) - len(text.replace(byte, b"", limit))


def check_json_limits(text: bytes) -> None:
    """Raises ValueError. Text that is not JSON may pass."""
    if len(text) > LARGE_BYTES:
        _check_in_slices(text)
        return
    if count_up_to(text, b"[", MAX_DEPTH) + count_up_to(text, b"{", MAX_DEPTH) < MAX_DEPTH:
        return
    marks = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_AS_ARRAYS, _NOT_STRUCTURE)
    brackets = b"".join(marks.split(b'"')[::2])  # Those outside strings.
    for _ in range(MAX_DEPTH):
        outer = brackets.replace(b"[]", b"")
        if outer == brackets:
            break
        brackets = outer
    if b"[]" in brackets or brackets.count(b"[") > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")


def _check_in_slices(text: bytes) -> None:
    quotes = containers = commas = 0
    for part in slices_of(text):
        stop_if_abandoned()
        quotes += len(part.quotes)
        containers += int(np.count_nonzero(part.is_opening))
        commas += int(np.count_nonzero(part.marks == COMMA))
        if quotes // 2 + containers > MAX_ITEMS:
            raise ValueError(f"it has more than {MAX_ITEMS} strings, arrays and objects")
        if commas >= MAX_VALUES:
            raise ValueError(f"it has more than {MAX_VALUES} values")
        if part.depths.max(initial=0) > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")


MAX_FIELDS = 2**19
MAX_PACKED_BYTES = 2**25
"""For lists of numbers, such as token ids."""
MAX_NUMBERS = MAX_VALUES + 2**11
"""In those lists: all the tokens that a request may have, and its stop tokens. Parsed, each takes 16 bytes."""
SMALL_BYTES = 2 * MAX_FIELDS
"""No message of this size can be past a limit."""

_VARINT, _FIXED64, SIZED, _FIXED32 = 0, 1, 2, 5


def check_protobuf_limits(data: bytes, descriptor: Descriptor) -> None:
    """Raises ValueError. Bytes that are no such message may pass."""
    if len(data) <= SMALL_BYTES:
        return
    fields = packed_bytes = numbers = 0
    messages = [(descriptor, 0, len(data))]
    while messages:
        stop_if_abandoned()
        descriptor, at, end = messages.pop()
        while at < end:
            if (fields := fields + 1) > MAX_FIELDS:
                raise ValueError(f"it has more than {MAX_FIELDS} fields")
            tag, at = read_varint(data, at)
            start, at = bounds_of_value(data, tag, at)
            if tag & 7 == SIZED:
                field = descriptor.fields_by_number.get(tag >> 3) if tag < 2**32 else None
                if field and field.message_type:
                    messages.append((field.message_type, start, min(at, end)))
                elif field and field.is_packed:
                    packed_bytes += at - start
                    numbers += _count_varints(memoryview(data)[start:at])
    if packed_bytes > MAX_PACKED_BYTES:
        raise ValueError(f"its lists of ids take more than {MAX_PACKED_BYTES} bytes")
    if numbers > MAX_NUMBERS:
        raise ValueError(f"a request may have {MAX_VALUES} tokens in all")


def bounds_of_value(data: bytes, tag: int, at: int) -> tuple[int, int]:
    """Where the value of a field begins and ends, whose tag ends `at`. Raises ValueError."""
    if tag & 7 in (_FIXED64, _FIXED32):
        return at, at + (8 if tag & 7 == _FIXED64 else 4)
    if tag & 7 not in (_VARINT, SIZED):
        raise ValueError("it is not protobuf 3")
    value, end = read_varint(data, at)
    return (end, end + value) if tag & 7 == SIZED else (at, end)


def _count_varints(packed: memoryview) -> int:
    return int(np.count_nonzero(np.frombuffer(packed, np.uint8) < 0x80))


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for place, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, at + place + 1
    raise ValueError("it is cut short")
