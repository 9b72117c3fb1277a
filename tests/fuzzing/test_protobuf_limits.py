"""Against the protobuf package's list of a message's fields. The limits are made small, so that cases straddle them."""

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from tests.support.fuzzing import any_text, spoilt
from warmroute_proto.v1 import router_pb2 as pb
from warmroute_router import limits

SPLINTERS = [
    b"\x0a\x00",
    b"\x12\x00",
    b"\x80",
    b"\xff" * 9,
    b"\x0b",
    b"\x0c",
    b"\x7b\x7c",
    b"\x79",
    b"\x7d",
    b"\x08\x01",
]
GROUP = 3


def any_prompt(rng):
    ids = [rng.randrange(-1, 2 ** rng.choice([4, 17, 62])) for _ in range(rng.randrange(12))]
    calls = [{"name": any_text(rng), "index": 1}] * rng.randrange(3)
    messages = [{"role": "user", "content": any_text(rng), "tool_calls": calls}] * rng.randrange(3)
    return rng.choice([{}, {"text": any_text(rng)}, {"token_ids": {"ids": ids}}, {"chat": {"messages": messages}}])


def any_request(rng):
    sampling = {"temperature": 0.5, "stop_token_ids": range(rng.randrange(5)), "logit_bias": {1: 1.0}, "seed": -1}
    prompts = [any_prompt(rng) for _ in range(rng.randrange(5))]
    return pb.GenerateRequest(prompts=prompts, sampling=rng.choice([None, sampling])).SerializeToString()


def list_fields(data, descriptor):
    """Each one on the wire, with what the schema says of it."""
    for given in UnknownFieldSet(Empty.FromString(data)):
        field = descriptor.fields_by_number.get(given.field_number) if isinstance(given.data, bytes) else None
        yield given, field
        if field and field.message_type:
            yield from list_fields(given.data, field.message_type)


def is_refused(data):
    try:
        limits.check_protobuf_limits(data, pb.GenerateRequest.DESCRIPTOR)
    except ValueError:
        return True
    return False


def test_protobuf_limits(cases, monkeypatch):
    monkeypatch.setattr(limits, "SMALL_BYTES", 0)
    monkeypatch.setattr(limits, "MAX_FIELDS", 0)
    monkeypatch.setattr(limits, "MAX_PACKED_BYTES", 0)
    for rng in cases:
        data = spoilt(rng, any_request(rng) + rng.choice([b"", any_request(rng)]), SPLINTERS)
        try:
            pb.GenerateRequest.FromString(data)
        except DecodeError:
            limits.MAX_FIELDS = 1000
            is_refused(data)  # Either answer will do, but no other error.
            continue
        fields = list(list_fields(data, pb.GenerateRequest.DESCRIPTOR))
        packed_bytes = sum(len(given.data) for given, field in fields if field and field.is_packed)
        limits.MAX_FIELDS = max(len(fields) + rng.choice([-1, 0, 0, 1]), 0)
        limits.MAX_PACKED_BYTES = max(packed_bytes + rng.choice([-1, 0, 0, 1]), 0)
        has_group = any(given.wire_type == GROUP for given, _ in fields)
        is_past = len(fields) > limits.MAX_FIELDS or packed_bytes > limits.MAX_PACKED_BYTES
        assert is_refused(data) == (is_past or has_group), data
