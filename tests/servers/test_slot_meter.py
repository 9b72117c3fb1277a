import pytest

from warmroute_servers.backend import Reading
from warmroute_servers.slot_meter import SlotMeter


def slots_after(*readings):
    """Each is a time, and the requests that run and wait then."""
    meter = SlotMeter()
    for now, running, waiting, *pinned_share in readings:
        meter.take(Reading(running=running, waiting=waiting, pinned_share=sum(pinned_share)), now)
    return meter.slots


@pytest.mark.parametrize(
    ("readings", "slots"),
    [
        ([(0, 100, None)], 0),
        ([(0, 3, 0)], 64),
        ([(0, 60, 0), (1, 10, 0)], 120),
        ([(0, 16, 40), (1, 16, 40), (2, 3, 0)], 16),
        ([(0, 40, 9), (1, 41, 9)], 82),
        ([(0, 2, 9), (1, 2, 9)], 64),
        ([(0, 50, 9, 0.99), (1, 50, 9, 0.99)], 100),
        ([(0, 16, 40), (1, 16, 40), (70, 15, 0)], 20),
        ([(0, 40, 9), (1, 40, 9), (2, 50, 0)], 100),
    ],
    ids=["silent", "idle", "grows", "full", "prefilling", "few", "out of memory", "long ago", "proven wrong"],
)
def test_a_servers_slots_are_learnt_from_its_queue(readings, slots):
    assert slots_after(*readings) == slots
