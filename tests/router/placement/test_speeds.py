import pytest

from warmroute_proto.link.jobs import Gauges, Speeds
from warmroute_router.placement.speeds import TimingAge, settle_speeds


def slowness_of(*timings):
    gauges = [Gauges(prefill_slowness=prefill, decode_slowness=decode) for prefill, decode in timings]
    speeds = settle_speeds(gauges, [False] * len(gauges))
    return [speeds.times_slower(own) for own in speeds.each]


def test_unequal_servers_are_priced_apart_and_nearly_equal_ones_alike():
    assert slowness_of((1, 1), (1.2, 1.1), (2.4, 2.2), (0, 0)) == pytest.approx([1, 1, 2, 1])


@pytest.mark.parametrize("timings", [[(70, 3), (70, 0), (0, 3)], [(70, 0), (0, 3)]])
def test_equal_servers_that_have_timed_different_work_are_priced_alike(timings):
    gauges = [Gauges(prefill_slowness=prefill, decode_slowness=decode) for prefill, decode in timings]
    assert len(set(settle_speeds(gauges, [False] * len(gauges)).each)) == 1


def test_a_server_is_only_as_slow_as_the_better_of_its_two_timings():
    assert slowness_of((1, 1), (1, 1), (2, 40))[2] == pytest.approx(2)


def test_a_shunned_worker_is_priced_like_the_others_once_its_timing_is_old():
    slow, age = Speeds.at_slowness(50, 50), TimingAge()
    assert [age.is_old(slow, now) for now in (0, 15, 16)] == [False, False, True]
    gauges = [Gauges(speeds=slow), Gauges(speeds=slow), Gauges(speeds=Speeds())]
    assert settle_speeds(gauges, [True, True, False]).each == [Speeds()] * 3
    assert settle_speeds(gauges, [True, True, True]).each == [slow, slow, Speeds()]
