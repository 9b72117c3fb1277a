"""Which model a name stands for."""

from dataclasses import dataclass

import pytest

from warmroute_host.settings import ModelEntry
from warmroute_proto.errors import OverloadedError, ServingError
from warmroute_router.admission import MAX_WAITING_BYTES, Admission
from warmroute_router.models.names import Names


@dataclass
class Model:
    names: list
    is_present: bool = True

    @property
    def name(self):
        return self.names[0]


BIG, SMALL = Model(["big", "shared", "adapter"]), Model(["claude-small"])
ENTRIES = {
    "big": ModelEntry(("*", "exact-haiku")),
    "claude-small": ModelEntry(("*-haiku", "sonnet[1m]*")),
    "adapter": ModelEntry(("tuned",)),
    "absent": ModelEntry(("gpt-*",)),
}


def outcome(names, given):
    try:
        return names.pick(given)
    except ServingError as error:
        return error.status


@pytest.mark.parametrize(
    ("given", "name", "result"),
    [
        ("claude-small", "claude-small", SMALL),
        ("shared", "shared", BIG),
        ("claude-4-haiku", "claude-small", SMALL),
        ("exact-haiku", "big", BIG),
        ("sonnet[1m]", "claude-small", SMALL),
        ("sonnet1", "big", BIG),
        ("tuned", "adapter", BIG),
        ("absent", "absent", 503),
        ("gpt-5", "absent", 503),
        ("slow", "slow", 503),
        ("x" * 300, "x" * 300, 404),
        ("", "", 400),
    ],
)
def test_a_name_goes_before_an_alias_and_a_longer_pattern_before_a_shorter(given, name, result):
    names = Names([BIG, SMALL], None, ENTRIES, {"slow": "it is loading"})
    assert (names.resolve(given), outcome(names, given)) == (name, result)


def test_no_name_stands_for_the_commands_model_or_else_for_the_only_one():
    assert Names([BIG, SMALL], SMALL, {}, {}).pick("") is SMALL
    assert Names([BIG], None, {}, {}).pick("") is BIG
    assert outcome(Names([BIG], None, {}, {"slow": "it is loading"}), "") == 400


def test_a_name_that_two_models_have_goes_to_one_that_is_present_and_then_to_the_one_that_it_names_first():
    own, deserted = Model(["shared"]), Model(["shared"], is_present=False)
    assert Names([BIG, own], None, {}, {}).pick("shared") is own
    assert Names([deserted, BIG], None, {}, {}).pick("shared") is BIG


def test_a_stuck_model_leaves_room_for_the_others():
    admission = Admission(100)
    permits = [admission.admit("stuck") for _ in range(50)]
    with pytest.raises(OverloadedError, match="'stuck' is overloaded"):
        admission.admit("stuck")
    permits[0].hold(MAX_WAITING_BYTES // 2)
    with pytest.raises(OverloadedError):
        permits[1].hold(1)
    admission.admit("well").hold(MAX_WAITING_BYTES // 4)
    permits[0].leave()
    admission.admit("stuck").hold(1)
