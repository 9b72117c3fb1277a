"""Which ids are lifted out of a request, and how often they are decoded. tests/fuzzing checks their values."""

import json

import pytest

from warmroute_proto.token_ids import unpack_ids
from warmroute_proto.v1 import router_pb2 as pb
from warmroute_router.front.id_prompts import JsonLifter, ProtobufLifter
from warmroute_router.tenants import Tenant

ANYONE = Tenant()
IDS = json.dumps(list(range(2000)))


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
