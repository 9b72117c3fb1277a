"""Measures JSON before it is parsed. Parsed, a few megabytes of brackets would take gigabytes and seconds."""

MAX_DEPTH = 128
MAX_ITEMS = 2**20
"""Strings, arrays and objects together."""

MAX_VALUES = 2**23
"""Those and numbers, such as token ids."""

_AS_ARRAYS = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


def count_up_to(text: bytes, byte: bytes, limit: int) -> int:
    """For a rare byte, this is ten times as fast as `bytes.count`."""
    return len(text) - len(text.replace(byte, b"", limit))


def check_json_limits(text: bytes) -> None:
    """Raises ValueError. Text that is not JSON may pass."""
    if len(text) <= MAX_ITEMS and count_up_to(text, b"[", MAX_DEPTH) + count_up_to(text, b"{", MAX_DEPTH) < MAX_DEPTH:
        return
    marks = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_AS_ARRAYS, _NOT_STRUCTURE)
    items = marks.count(b'"') // 2
    if items <= MAX_ITEMS:
        marks = b"".join(marks.split(b'"')[::2])  # What stands outside strings.
        items += marks.count(b"[")
    if items > MAX_ITEMS:
        raise ValueError(f"it has more than {MAX_ITEMS} strings, arrays and objects")
    if marks.count(b",") >= MAX_VALUES:
        raise ValueError(f"it has more than {MAX_VALUES} values")
    brackets = marks.replace(b",", b"")[: 2 * MAX_ITEMS]
    for _ in range(MAX_DEPTH):
        outer = brackets.replace(b"[]", b"")
        if outer == brackets:
            break
        brackets = outer
    if b"[]" in brackets or brackets.count(b"[") > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
