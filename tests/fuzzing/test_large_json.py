"""A body that is decoded in pieces must equal one that msgspec decodes whole, and likewise when encoded.

Here every body counts as large.
"""

import sys

import msgspec

from tests.support.fuzzing import JSON_SPLINTERS, any_spelling, any_value, spoilt
from warmroute_proto.token_ids import unpack_ids
from warmroute_router import json_slices
from warmroute_router.apis import fields
from warmroute_router.apis.fields import HttpError, decode_object
from warmroute_router.apis.id_runs import joined
from warmroute_router.apis.joining import join_in_turns
from warmroute_router.apis.large_encoding import encode_in_pieces
from warmroute_router.request import PackedIds

REFUSED = object()


def any_ids(rng):
    ids = [rng.randrange(2 ** rng.choice([4, 17, 32])) for _ in range(rng.randrange(30))]
    if rng.random() < 0.2:
        ids.insert(rng.randint(0, len(ids)), rng.choice([-1, 2**32, 2**64, True, 1.0, None, "1", [1]]))
    return ids


def unpacked(value):
    value = joined(value)
    if isinstance(value, PackedIds):
        ids = list(unpack_ids(value.token_ids))
        assert value.largest == max(ids)
        return ids
    return list(map(unpacked, value)) if isinstance(value, list) else value


def test_parts_of_any_width_join_to_the_string_that_python_would_make(cases):
    for rng in cases:
        parts = [
            "".join(rng.choices("a\x7f\xff\u0100\uffff🙂"[: rng.randint(1, 6)], k=rng.randrange(4))) for _ in range(3)
        ]
        ours = join_in_turns(parts)
        assert (ours, ours.isascii()) == ("".join(parts), "".join(parts).isascii())
        assert len(ours) < 2 or sys.getrefcount(ours) == 2


def test_large_json(cases, monkeypatch):
    monkeypatch.setattr(fields, "LARGE_BYTES", 0)
    monkeypatch.setattr(json_slices, "SLICE_BYTES", 0)
    for rng in cases:
        json_slices.SLICE_BYTES = rng.choice([9, 40, 40, 200])
        prompt = rng.choice([any_ids(rng), [any_ids(rng) for _ in range(rng.randrange(4))]])
        pairs = [(b"a", any_value(rng, 4)), (b"b", any_value(rng, 2)), (b"prompt", prompt)]
        members = [b'"%b":%b' % (name, any_spelling(rng, value)) for name, value in rng.choices(pairs, k=3)]
        body = spoilt(rng, b"{%b}" % b",".join(members), JSON_SPLINTERS)
        try:
            expected = msgspec.json.decode(body, type=dict)
        except ValueError:
            expected = REFUSED
        try:
            ours = {name: unpacked(value) for name, value in decode_object(body, ids_field="prompt").items()}
        except HttpError:
            ours = REFUSED
        assert repr(ours) == repr(expected), body
        if expected is not REFUSED:
            assert encode_in_pieces(expected) == msgspec.json.encode(expected), body
