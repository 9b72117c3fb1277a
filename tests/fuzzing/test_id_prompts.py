"""Ids that are lifted out of a request must be those that msgspec or the protobuf package finds."""

import msgspec

from tests.support.fuzzing import JSON_SPLINTERS, any_spelling, any_value, spoilt
from warmroute_proto.token_ids import unpack_ids
from warmroute_proto.v1 import router_pb2 as pb
from warmroute_router.front import id_prompts
from warmroute_router.front.id_prompts import JsonLifter, ProtobufLifter
from warmroute_router.tenants import Tenant

ANYONE = Tenant()
ODD = ["-1", "-0", "01", "1.0", "1e2", "4294967296", "9" * 30, "true", "null", '"]"', "[1]", "[", "]", "", " ", "1 2"]
PROTOBUF_SPLINTERS = [b"\xff", b"\x80", b"\x80" * 9, b"\0", b"\x0a", b"\x12"]


def related_ids(rng, earlier):
    """Some of the ids before, which the lifter knows, and then new ones."""
    return earlier[: rng.randrange(60)] + [rng.randrange(2 ** rng.choice([4, 17, 32])) for _ in range(40)]


def check_json(rng, lifter, ids):
    items = list(map(str, ids))
    if is_odd := rng.random() < 0.3:
        items[rng.randrange(len(items))] = rng.choice([*ODD, " " * 40])
    listed = rng.choice([",", ", ", ",\n"]).join(items)
    whole = f'{{"model": "m", "prompt":{rng.choice(["", " "])}[{listed}], "user": '.encode()
    whole += any_spelling(rng, any_value(rng, 2)) + b"}"
    body = spoilt(rng, whole, [*JSON_SPLINTERS, b'"prompt":[1],'])
    lifted = lifter.lift(body, ANYONE)
    assert lifted or is_odd or body != whole
    if lifted:
        fields, packed = lifted
        parsed = msgspec.json.decode(body)
        assert {**fields, "prompt": list(unpack_ids(packed.token_ids))} == parsed, body
        assert packed.largest == max(msgspec.convert(parsed["prompt"], list[int])), body


def check_protobuf(rng, lifter, ids):
    prompts = [{"token_ids": {"ids": ids}}, {"text": "second"}][: rng.choice([1, 2])]
    whole = pb.GenerateRequest(prompts=prompts, sampling={"n": 2}, model="m").SerializeToString()
    cut = rng.choice([12, len(whole)])
    data = spoilt(rng, whole[:cut], PROTOBUF_SPLINTERS) + whole[cut:]
    lifted = lifter.lift(data, ANYONE)
    assert lifted or data != whole
    if lifted:
        rest, packed = lifted
        parsed = pb.GenerateRequest.FromString(data)
        first = parsed.prompts.pop(0).token_ids.ids
        assert (list(unpack_ids(packed.token_ids)), packed.largest, rest) == (list(first), max(first), parsed), data


def test_id_prompts(cases, monkeypatch):
    monkeypatch.setattr(id_prompts, "STRETCH_BYTES", 32)  # So that every oddity also falls on a cut.
    json_lifter, protobuf_lifter, ids = JsonLifter(), ProtobufLifter(), []
    for rng in cases:
        ids = related_ids(rng, ids)
        check_json(rng, json_lifter, ids)
        check_protobuf(rng, protobuf_lifter, ids)
