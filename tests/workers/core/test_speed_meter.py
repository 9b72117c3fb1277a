import random
from dataclasses import astuple

import pytest

from tests.support.engines import Driver, make_core
from warmroute_proto.link import wire
from warmroute_proto.link.jobs import Load, Report, Speeds
from warmroute_workers.core.simulated import SimulatedRunner
from warmroute_workers.core.speed_meter import SpeedMeter, StepWork


def feed(meter, speeds, steps, noise=0.0):
    rng = random.Random(0)
    for _ in range(steps):
        tokens = rng.choice([0, 0, rng.randint(64, 8192)])
        work = StepWork(1, tokens, tokens * rng.randint(0, 60_000), rng.randint(0, 400_000))
        meter.record(work, work.seconds(speeds) * rng.uniform(1 - noise, 1 + noise))


def test_the_speeds_are_learnt_through_noise_and_follow_a_change():
    meter = SpeedMeter()
    for truth in (Speeds(0.02, 1e-5, 2e-10, 9e-8), Speeds(0.01, 3e-5, 1e-9, 2e-8)):
        feed(meter, truth, 8000, noise=0.2)
        assert astuple(meter.speeds) == pytest.approx(astuple(truth), rel=0.15)


def test_speeds_stay_positive_when_long_contexts_happen_to_run_faster():
    meter = SpeedMeter()
    for pairs, seconds in ((1e6, 2.0), (1e8, 0.5)):
        meter.record(StepWork(1, 1000, pairs, 0), seconds)
    assert min(astuple(meter.speeds)) > 0


def test_an_engine_reports_its_speeds_once_it_has_timed_enough():
    elapsed, truth = [], Speeds(0.05, 1e-3, 1e-7, 1e-5)
    core = make_core(SimulatedRunner(2000, 4096, truth, elapse=elapsed.append))
    core._clock = lambda: sum(elapsed)
    driver = Driver(core)
    driver.run([5] * 100, 10)
    assert driver.step().gauges.speeds is None
    for token in range(6, 12):
        driver.run([token] * 500 * (token - 5), 10)
    (report,) = wire.TO_ROUTER.decode(wire.encode([Report(b"id", Load(), driver.step().gauges)]))
    assert report.gauges.speeds.prefill_seconds(0, 2000) == pytest.approx(truth.prefill_seconds(0, 2000), rel=0.05)
    assert report.gauges.speeds.decode_seconds(1, 1000) == pytest.approx(truth.decode_seconds(1, 1000), rel=0.15)


def test_a_slow_warm_up_gives_a_rough_rate_but_no_speeds_to_be_shunned_for():
    elapsed = []
    core = make_core(SimulatedRunner(2000, 4096, Speeds(0, 0.1, 0, 0), elapse=elapsed.append))
    core._clock = lambda: sum(elapsed)
    core.warm_up()
    gauges = core.take_progress().gauges
    assert core.warm_up_seconds > 1
    assert (gauges.speeds, gauges.prefill_tokens_per_second) == (None, pytest.approx(10))


def test_one_frozen_step_leaves_the_speeds_as_they_were_and_a_long_pause_forgets_them():
    meter = SpeedMeter()
    feed(meter, Speeds(), 100)
    before = meter.speeds, meter.prefill_tokens_per_second
    meter.record(StepWork(1, 1000, 0, 0), 20)
    assert (meter.speeds, meter.prefill_tokens_per_second) == before
    meter.record(StepWork(1, 1000, 0, 0), 20)
    assert meter.speeds.prefill_token_seconds > 2 * before[0].prefill_token_seconds
    meter.note_pause(16)
    assert meter.speeds is None
