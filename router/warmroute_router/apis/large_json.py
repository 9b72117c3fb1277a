"""Decodes a large JSON object in pieces, since msgspec lets no other thread run until it is done.

The text is cut before commas. Each piece is made whole by opening and closing what is open at its ends:

    the text     {"a": [1, 2             , 3], "b": 4}
    piece 1      {"a": [1, 2, END], END: 0}
    piece 2                     {START: [0, 3], "b": 4}

`START` leads to what goes on from the piece before, and `END` shows what the next piece will go on with.
"""

import re
import secrets
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from warmroute_router import json_slices
from warmroute_router.apis.long_strings import LongStrings
from warmroute_router.errands import stop_if_abandoned
from warmroute_router.json_slices import COMMA, OPEN_ARRAY, Slice, slices_of

_START = secrets.token_hex(16)
_END = secrets.token_hex(16)
_OBJECT = msgspec.json.Decoder(dict[str, Any])

_Container = Any
"""A list or a dict."""


def decode_in_pieces(text: bytes, after_piece: Callable[[dict[str, Any]], None] = lambda _: None) -> dict[str, Any]:
    """For text within the limits on JSON. Raises ValueError. `after_piece` may change the lists that it has so far."""
    whole: dict[str, Any] = {}
    open_containers: list[_Container] = []
    start = 0
    open_at_start = b""
    for end, open_at_end, long_spans in _cuts(text):
        stop_if_abandoned()
        piece = _decode_piece(text, _opening(open_at_start), [start, *long_spans, end], _closing(open_at_end))
        left_open = _take_ends(piece, len(open_at_end))
        merged_into = _merge(piece, open_containers)
        open_containers = [merged_into.get(id(container), container) for container in left_open]
        whole = whole if start else piece
        after_piece(whole)
        start = end
        open_at_start = open_at_end
    return whole


def _decode_piece(text: bytes, opening: bytes, bounds: list[int], closing: bytes) -> dict[str, Any]:
    """`bounds` are the piece's own, with those of each long string in between."""
    strings = LongStrings()
    parts = [opening]
    for number, (start, end) in enumerate(pairwise(bounds)):
        parts.append(strings.take(text, start, end) if number % 2 else text[start:end])
    try:
        piece: dict[str, Any] = strings.put_back(_OBJECT.decode(b"".join([*parts, closing])))
    except msgspec.DecodeError as error:
        raise ValueError(re.sub(r"\(byte \d+\)", f"(between bytes {bounds[0]} and {bounds[-1]})", str(error))) from None
    return piece


def _cuts(text: bytes) -> Iterator[tuple[int, bytes, list[int]]]:
    """Where each piece ends, the brackets that are open there, and the bounds of its long strings."""
    brackets = b""
    long_spans: list[int] = []
    quotes = last_quote = 0
    for part in slices_of(text):
        if len(part.quotes):
            if quotes % 2 and part.quotes[0] - last_quote > json_slices.SLICE_BYTES:
                long_spans += [last_quote + 1, int(part.quotes[0])]
            quotes += len(part.quotes)
            last_quote = int(part.quotes[-1])
        commas = np.flatnonzero((part.marks == COMMA) & (part.depths > 0))
        if len(commas) and (open_there := _open_after(part, commas[-1] + 1, brackets)):
            yield int(part.places[commas[-1]]), open_there, long_spans
            long_spans = []
        brackets = _open_after(part, len(part.marks), brackets)
    yield len(text), b"", long_spans


def _open_after(part: Slice, count: int, open_before: bytes) -> bytes:
    """The brackets that are open after the slice's first marks. One is, unless the depth has fallen below it since."""
    depths = part.depths[:count]
    lowest_since = np.minimum.accumulate(depths[::-1])[::-1]
    opened: bytes = part.marks[:count][part.is_opening[:count] & (depths == lowest_since)].tobytes()
    kept = int(depths[-1]) - len(opened) if count else len(open_before)
    return open_before[: max(kept, 0)] + opened


def _opening(brackets: bytes) -> bytes:
    starts = [b"[" if bracket == OPEN_ARRAY else b'{"%b":' % _START.encode() for bracket in brackets]
    return b"".join([*starts, b"0"]) if brackets else b""


def _closing(brackets: bytes) -> bytes:
    return b"".join(
        [(b',"%b"]' if bracket == OPEN_ARRAY else b',"%b":0}') % _END.encode() for bracket in brackets[::-1]]
    )


def _take_ends(piece: _Container, depth: int) -> list[_Container]:
    """The containers that are left open, from the outermost in."""
    left_open = [piece] if depth else []
    for container in left_open:
        container.pop(-1 if isinstance(container, list) else _END)
        if len(left_open) < depth:
            values = container if isinstance(container, list) else container.values()
            left_open.append(next(filter(_has_end, reversed(values))))  # A key that comes again keeps its first place.
    return left_open


def _has_end(value: object) -> bool:
    return (isinstance(value, dict) and _END in value) or (isinstance(value, list) and value[-1:] == [_END])


def _merge(piece: _Container, open_containers: list[_Container]) -> dict[int, _Container]:
    """Returns, by the id of each of the piece's containers that goes on from before, the one that it was added to."""
    merged_into = {}
    for container in open_containers:
        merged_into[id(piece)] = container
        if isinstance(container, list):
            inner = piece.pop(0)
            container.extend(piece)
        else:
            inner = piece.pop(_START)
            container.update(piece)
        piece = inner
    return merged_into
