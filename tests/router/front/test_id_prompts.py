"""Ids that are lifted out of a request must be those that the usual parser finds."""

import json
import random

import msgspec
import pytest

from warmroute_proto.token_ids import unpack_ids
from warmroute_proto.v1 import router_pb2 as pb
from warmroute_router.front import id_prompts
from warmroute_router.front.id_prompts import JsonLifter, ProtobufLifter
from warmroute_router.tenants import Tenant

ANYONE = Tenant()
IDS = json.dumps(list(range(2000)))
ODD = ["-1", "-0", "01", "1.0", "1e2", "4294967296", "9" * 30, "true", "null", '"]"', "[1]", "[", "]", "", " ", "1 2"]


@pytest.fixture
def short_stretches(monkeypatch):
    """So that every oddity also falls on a cut."""
    monkeypatch.setattr(id_prompts, "STRETCH_BYTES", 32)


def related_ids(rng, earlier):
    """Some of the ids before, which the lifter knows, and then new ones."""
    return earlier[: rng.randrange(60)] + [rng.randrange(2 ** rng.choice([4, 17, 32])) for _ in range(40)]


def test_whatever_is_lifted_from_json_equals_what_is_parsed(short_stretches):
    rng, lifter, ids, lifted_bodies = random.Random(0), JsonLifter(), [], 0
    for _ in range(4000):
        items = list(map(str, ids := related_ids(rng, ids)))
        if is_odd := rng.random() < 0.5:
            items[rng.randrange(len(items))] = rng.choice([*ODD, " " * 40])
        listed = rng.choice([",", ", ", ",\n"]).join(items)
        body = f'{{"model": "m", "prompt":{rng.choice(["", " "])}[{listed}], "stop": ["]"]}}'.encode()
        lifted = lifter.lift(body, ANYONE)
        assert lifted or is_odd
        if lifted:
            lifted_bodies += 1
            fields, packed = lifted
            whole = msgspec.json.decode(body)
            assert {**fields, "prompt": list(unpack_ids(packed.token_ids))} == whole
            assert packed.largest == max(msgspec.convert(whole["prompt"], list[int]))
    assert lifted_bodies > 1500


def test_whatever_is_lifted_from_protobuf_equals_what_is_parsed(short_stretches):
    rng, lifter, ids, lifted_messages = random.Random(0), ProtobufLifter(), [], 0
    for _ in range(4000):
        prompts = [{"token_ids": {"ids": (ids := related_ids(rng, ids))}}, {"text": "second"}][: rng.choice([1, 2])]
        data = bytearray(pb.GenerateRequest(prompts=prompts, sampling={"n": 2}, model="m").SerializeToString())
        if is_odd := rng.random() < 0.5:
            at = rng.choice([rng.randrange(12), rng.randrange(len(data))])
            data[at : at + rng.choice([0, 1, 1, 1, 1000])] = rng.choice([b"", b"\xff", b"\x80", rng.randbytes(1)])
        lifted = lifter.lift(bytes(data), ANYONE)
        assert lifted or is_odd
        if lifted:
            lifted_messages += 1
            rest, packed = lifted
            whole = pb.GenerateRequest.FromString(bytes(data))
            first = whole.prompts.pop(0).token_ids.ids
            assert (list(unpack_ids(packed.token_ids)), packed.largest, rest) == (list(first), max(first), whole)
    assert lifted_messages > 1500


@pytest.mark.parametrize(
    "body",
    [
        f'{{"metadata": {{"prompt": {IDS}}}, "prompt": "text"}}',
        f'{{"metadata": {{"prompt": {IDS}}}}}',
        f'{{"a\\"prompt": {IDS}, "prompt": "text"}}',
        f'{{"prompt": {IDS}, "prompt": "the last one counts"}}',
        f'[{{"prompt": {IDS}}}]',
        f'{{"prompt": {IDS[:-1]}',
        f'{{"prompt": {IDS}, "deep": {"[" * 100_000}}}',
    ],
    ids=range(7),
)
def test_only_the_bodys_own_prompt_is_lifted(body):
    assert JsonLifter().lift(body.encode(), ANYONE) is None


def as_json(salt):
    return json.dumps({"prompt": list(range(5000)), "cache_salt": salt}).encode()


def as_protobuf(salt):
    return pb.GenerateRequest(prompts=[{"token_ids": {"ids": range(5000)}}], cache_salt=salt).SerializeToString()


@pytest.mark.parametrize(("kind", "encode"), [(JsonLifter, as_json), (ProtobufLifter, as_protobuf)])
def test_ids_are_decoded_once_for_each_tenant_and_salt(kind, encode, monkeypatch):
    decoded, decode = [], kind._decode
    monkeypatch.setattr(kind, "_decode", lambda self, stretch: decoded.append(stretch) or decode(self, stretch))
    lifter = kind()

    def stretches_decoded(tenant, salt):
        decoded.clear()
        assert list(unpack_ids(lifter.lift(encode(salt), tenant)[1].token_ids)) == list(range(5000))
        return len(decoded)

    callers = [(ANYONE, ""), (ANYONE, "salt"), (Tenant("other", "other"), ""), (Tenant("other", "other"), "salt")]
    first = [stretches_decoded(*caller) for caller in callers]
    assert first == [first[0]] * 4
    assert first[0] > 1
    assert [stretches_decoded(*caller) for caller in callers] == [0] * 4
