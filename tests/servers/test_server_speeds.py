import json
import random
from pathlib import Path

import pytest

from warmroute_proto.link.jobs import Speeds
from warmroute_servers.backend import Reading, Totals
from warmroute_servers.speed_meter import SpeedMeter
from warmroute_servers.vllm.metrics import parse_metrics

CACHE_TOKENS = 400_000
RECORDING = Path(__file__).with_name("recorded_metrics.json")
"""Those of vLLM 0.32, before and after it ran 640 tokens, of which 32 were cached, wrote nine and fell asleep."""


class Server:
    """It is read once a second."""

    def __init__(self):
        self.meter = SpeedMeter()
        self.totals = Totals()
        self.now = 0
        self.work()

    def work(self, slowness=1, *, prompt=(0, 0), sequences=0, prefill_tokens=0):
        speeds = Speeds.at_slowness(slowness, slowness)
        step_seconds = speeds.decode_seconds(max(1, sequences), 0)
        cached, tokens = prompt
        prefill_seconds = step_seconds + speeds.prefill_seconds(cached, tokens) if tokens else 0
        gaps = sequences / step_seconds
        gained = Totals(bool(tokens), tokens, tokens - cached, prefill_seconds, gaps, sequences)
        self.totals = Totals(*map(sum, zip(self.totals, gained, strict=True)))
        self.now += 1
        self.meter.take(Reading(self.totals, running=sequences), CACHE_TOKENS, prefill_tokens, self.now)

    @property
    def slowness(self):
        return self.meter.prefill.slowness, self.meter.decode.slowness


@pytest.mark.parametrize("seed", range(5))
def test_a_servers_slowness_does_not_depend_on_its_traffic(seed):
    rng = random.Random(seed)
    server = Server()
    slowness = rng.uniform(0.5, 20)
    sequences = rng.randint(1, 64)
    for _ in range(40):
        cached = rng.choice([0, 2000, 100_000])
        server.work(slowness, prompt=(cached, cached + rng.choice([10, 600, 8000])), sequences=sequences)
    assert server.slowness == pytest.approx((slowness, slowness), rel=0.05)


def test_a_freeze_and_steps_beside_a_prefill_do_not_count_but_a_lasting_change_does():
    server = Server()
    for slowness in (1, 1, 1, 1, 500):
        server.work(slowness, prompt=(0, 1000), sequences=1)
    for _ in range(12):
        server.work(30, sequences=1, prefill_tokens=50_000)
    assert server.slowness == pytest.approx((1, 1))
    for _ in range(10):
        server.work(2, prompt=(0, 1000), sequences=1)
    assert server.slowness == pytest.approx((2, 2))


def test_old_timings_fade_and_a_restart_spoils_none():
    server = Server()
    for _ in range(3):
        server.work(9, prompt=(0, 1000), sequences=1)
    server.totals = Totals()
    server.work()
    assert server.slowness == pytest.approx((9, 9))
    for _ in range(15):
        server.work()
    assert server.slowness == (0, 0)


def test_a_real_servers_metrics_are_read():
    pages = json.loads(RECORDING.read_text())
    before, after = (parse_metrics("\n".join(pages[when]))[0].reading for when in ("before", "asleep"))
    gained = after.totals.since(before.totals)
    assert (gained.prompts, gained.prompt_tokens, gained.computed_tokens, gained.token_gaps) == (1, 640, 608, 8)
    assert gained.prefill_seconds > gained.token_gap_seconds / 8 > 0
    assert (before.is_asleep, after.is_asleep, after.running, after.waiting) == (False, True, 0, 0)
