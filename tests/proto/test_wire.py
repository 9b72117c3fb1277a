import dataclasses

import pytest

from warmroute_proto import replies, wire
from warmroute_proto.errors import InvalidRequestError
from warmroute_proto.jobs import Cancel, Count, Delta, Gauges, Load, Report, Sample, Sampling, Submit, Update
from warmroute_proto.transport import Outbox
from warmroute_proto.v1 import router_pb2, worker_pb2


def over_the_wire(message):
    return type(message).FromString(message.SerializeToString())


@pytest.mark.parametrize(
    "command",
    [Cancel(0), Submit(1, b"abcd", Sampling(2, 0.3, 0.4, 5, -6, ("é",), (7,)), (Sample(8, b"efgh"), Sample(0)), "key")],
)
def test_commands_survive_the_wire(command):
    assert wire.decode_command(over_the_wire(wire.encode_command(command))) == command


@pytest.mark.parametrize("count", [None, Count(None), Count(0), Count(16)])
def test_pending_unknown_and_zero_stay_apart(count):
    update = Update(3, count, (Delta(1, (70_000, 2), "한"), Delta(0, (), "", "stop")))
    assert wire.decode_update(over_the_wire(wire.encode_update(update))) == update


def test_errors_keep_their_type_and_reports_their_fields():
    error = wire.decode_update(over_the_wire(wire.encode_update(Update(3, error=InvalidRequestError("why"))))).error
    assert (type(error), str(error)) == (InvalidRequestError, "why")
    report = Report(b"\0\xff", Load(1, 2, 3), Gauges(4, 5, 6.5, 7))
    assert wire.decode_report(over_the_wire(wire.encode_report(report))) == report


def test_each_reply_value_has_the_fields_of_its_message():
    renamed = {"Generation": "GenerateResponse", "GenerationChunk": "GenerateResponse"}
    renamed |= {"Explanation": "ExplainResponse", "Status": "GetStatusResponse"}
    values = [value for value in vars(replies).values() if dataclasses.is_dataclass(value)]
    assert len(values) > 10
    for value in values:
        message = getattr(router_pb2, renamed.get(value.__name__, value.__name__))
        assert {field.name for field in dataclasses.fields(value)} == set(message.DESCRIPTOR.fields_by_name)


async def test_an_outbox_joins_small_items_and_splits_large_ones():
    outbox = Outbox()
    for size in (10, 10, 700_000, 700_000, 700_000):
        outbox.put(worker_pb2.Submit(prompt=bytes(size)))
    assert [len(await outbox.take()) for _ in range(2)] == [4, 1]
