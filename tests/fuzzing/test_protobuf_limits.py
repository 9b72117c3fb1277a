"""Against the protobuf package's list of a message's fields. The limits are made small, so that cases straddle them."""

from pprint import pformat

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from google.protobuf.wrappers_pb2 import BytesValue

from tests.support.fuzzing import any_text, spoilt
from warmroute_proto.errors import InvalidRequestError
from warmroute_proto.v1 import router_pb2 as pb
from warmroute_router import limits
from warmroute_router.front import grpc_requests, large_protobuf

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


def values_of(message):
    """Read by attribute, as the router does."""
    values = {}
    for field, _ in message.ListFields():
        value = getattr(message, field.name)
        if field.name == "logit_bias":
            value = dict(value)
        elif field.message_type:
            value = list(map(values_of, value)) if field.is_repeated else values_of(value)
        values[field.name] = list(value) if field.is_repeated and not field.message_type else value
    return values


def parsed(data):
    try:
        return repr_of(grpc_requests.message_parser(pb.GenerateRequest.DESCRIPTOR)(data))
    except InvalidRequestError:
        return None


def repr_of(message):
    """A NaN equals nothing."""
    return pformat(values_of(message))


def count_numbers(packed):
    return len(pb.TokenIds.FromString(BytesValue(value=packed).SerializeToString()).ids)


def test_protobuf_limits(cases, monkeypatch):
    for name in ("SMALL_BYTES", "MAX_FIELDS", "MAX_PACKED_BYTES", "MAX_NUMBERS"):
        monkeypatch.setattr(limits, name, 0)
    monkeypatch.setattr(grpc_requests, "SMALL_BYTES", 0)
    monkeypatch.setattr(large_protobuf, "_PART_BYTES", 0)
    for rng in cases:
        large_protobuf._PART_BYTES = rng.choice([1, 30])
        data = spoilt(rng, any_request(rng) + rng.choice([b"", any_request(rng)]), SPLINTERS)
        try:
            whole = pb.GenerateRequest.FromString(data)
        except DecodeError:
            limits.MAX_FIELDS = limits.MAX_PACKED_BYTES = limits.MAX_NUMBERS = 10_000
            assert parsed(data) is None, data
            continue
        fields = list(list_fields(data, pb.GenerateRequest.DESCRIPTOR))
        lists = [given.data for given, field in fields if field and field.is_packed]
        sizes = (len(fields), sum(map(len, lists)), sum(map(count_numbers, lists)))
        most = [max(size + rng.choice([-1, 0, 0, 0, 1]), 0) for size in sizes]
        limits.MAX_FIELDS, limits.MAX_PACKED_BYTES, limits.MAX_NUMBERS = most
        has_group = any(given.wire_type == GROUP for given, _ in fields)
        is_refused = has_group or any(size > limit for size, limit in zip(sizes, most, strict=True))
        assert parsed(data) == (None if is_refused else repr_of(whole)), data
