import dataclasses

import pytest

from warmroute_proto import replies
from warmroute_proto.errors import InvalidRequestError, UpstreamError
from warmroute_proto.link import wire
from warmroute_proto.link.jobs import (
    Cancel,
    Count,
    Delta,
    Forward,
    Gauges,
    Load,
    Report,
    Sample,
    Sampling,
    Speeds,
    Submit,
    Update,
)
from warmroute_proto.v1 import router_pb2

SAMPLING = Sampling(2, 0.3, 0.4, 5, -6, ("é",), (7,), logit_bias=((9, -1.5),))


def over_the_wire(message, decoder=wire.TO_ROUTER):
    encoded = wire.encode(message)
    framed = wire.frame([encoded], len(encoded))
    assert int.from_bytes(framed[:4], "little") == len(framed) - 4
    (decoded,) = decoder.decode(framed[4:])
    return decoded


@pytest.mark.parametrize(
    "command",
    [
        Cancel(0),
        Submit(1, b"abcd", SAMPLING, (Sample(8, b"efgh"), Sample(0)), "key"),
        *(
            Submit(2, b"abcd", SAMPLING, forward=Forward("/", b"{}", (("a", "b"),), token_ids=ids))
            for ids in (None, b"")
        ),
    ],
)
def test_commands_survive_the_wire(command):
    assert over_the_wire(command, wire.TO_WORKER) == command


@pytest.mark.parametrize("count", [None, Count(None), Count(0), Count(16)])
def test_pending_unknown_and_zero_stay_apart(count):
    update = Update(3, count, (Delta(1, (70_000, 2), "한"), Delta(0, (), "", "stop")))
    assert over_the_wire(update) == update


def test_errors_keep_their_type_and_reports_their_fields():
    error = over_the_wire(Update(3, error=InvalidRequestError("why"))).error
    assert (type(error), str(error)) == (InvalidRequestError, "why")
    error = over_the_wire(Update(3, error=UpstreamError("busy", 429))).error
    assert (type(error), str(error), error.status) == (UpstreamError, "busy", 429)
    report = Report(b"\0\xff", Load(1, 2, 3), Gauges(4, 5, 6.5, 7, speeds=Speeds(0.1)))
    assert over_the_wire(report) == report


def test_a_message_of_another_release_may_have_fewer_fields_or_more():
    assert over_the_wire(["Update", 3]) == Update(3)
    assert over_the_wire(["Cancel", 3, "new"], wire.TO_WORKER) == Cancel(3)


def test_each_reply_value_has_the_fields_of_its_message():
    renamed = {"Generation": "GenerateResponse", "GenerationChunk": "GenerateResponse"}
    renamed |= {"Explanation": "ExplainResponse", "Status": "GetStatusResponse", "PastRequest": "ExplainPastResponse"}
    values = [value for value in vars(replies).values() if dataclasses.is_dataclass(value)]
    assert len(values) > 10
    for value in values:
        message = getattr(router_pb2, renamed.get(value.__name__, value.__name__))
        assert {field.name for field in dataclasses.fields(value)} == set(message.DESCRIPTOR.fields_by_name)
