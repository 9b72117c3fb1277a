import random

import pytest

from warmroute_workers.bridge.mirror.sequencing import Break, Sequencer


class Publisher:
    """A server's two sockets, and what a consumer has made of them since its last break."""

    def __init__(self, *, can_replay=True, buffer_batches=1000):
        self.sequencer = Sequencer(can_replay=can_replay)
        self.sent, self.applied, self.breaks = [], [], []
        self._buffer_batches, self._life = buffer_batches, 0

    def send(self, *, is_lost=False):
        self.sent.append(b"%d:%d" % (self._life, len(self.sent)))
        if not is_lost:
            self.deliver(len(self.sent) - 1)

    def deliver(self, number):
        self.take(self.sequencer.on_live(number, self.sent[number]))

    def restart(self):
        self.sent, self._life = [], self._life + 1

    def replay(self, *, losing=None):
        first = max(self.sequencer.begin_replay(), len(self.sent) - self._buffer_batches)
        for number in range(first, len(self.sent)):
            if number != losing:
                self.take(self.sequencer.on_replayed(number, self.sent[number]))
        self.take(self.sequencer.on_replay_end())

    def idle(self):
        self.replay()
        while self.sequencer.wants_replay:
            self.replay()

    def take(self, steps):
        for step in steps:
            if isinstance(step, Break):
                self.applied, self.breaks = [], [*self.breaks, step]
            else:
                self.applied.append(step)


@pytest.mark.parametrize("restarts", [False, True])
def test_any_mix_of_losses_repeats_and_restarts_ends_in_the_servers_own_history(restarts):
    for seed in range(300):
        rng, server = random.Random(seed), Publisher()
        for _ in range(40):
            if (draw := rng.random()) < 0.6:
                server.send(is_lost=rng.random() < 0.3)
            elif draw < 0.75 and server.sent:
                server.deliver(rng.randrange(len(server.sent)))
            elif draw < 0.8 and restarts:
                server.restart()
                server.take(server.sequencer.on_disconnect())
            elif server.sequencer.wants_replay:
                server.replay(losing=len(server.sent) - 2 if len(server.applied) < len(server.sent) - 2 > 0 else None)
        server.idle()
        assert server.applied == server.sent, seed
        assert restarts or not server.breaks, seed


@pytest.mark.parametrize("old_batches", [1, 3])
@pytest.mark.parametrize("new_batches", [0, 1, 3, 5])
def test_an_idle_check_notices_a_restart_of_which_nothing_was_heard(old_batches, new_batches):
    server = Publisher()
    for _ in range(old_batches):
        server.send()
    server.restart()
    for _ in range(new_batches):
        server.send(is_lost=True)
    server.idle()
    assert (server.applied, server.breaks) == (server.sent, [Break.RESTART])


def test_a_gap_older_than_the_buffer_breaks_off_what_came_before():
    server = Publisher(buffer_batches=2)
    for number in range(6):
        server.send(is_lost=number in (1, 2, 3, 4))
    server.idle()
    assert (server.applied, server.breaks) == (server.sent[4:], [Break.GAP])


@pytest.mark.parametrize("can_replay", [False, True])
def test_with_no_replay_or_no_answer_a_gap_is_a_break_and_a_repeat_is_not(can_replay):
    server = Publisher(can_replay=can_replay)
    for number in range(5):
        server.send(is_lost=number == 2)
    if can_replay:
        server.sequencer.begin_replay()
        server.take(server.sequencer.on_replay_failure())
    server.deliver(3)
    assert (server.applied, server.breaks) == (server.sent[3:], [Break.GAP])


def test_without_a_replay_a_lost_connection_or_a_number_that_goes_back_is_a_restart():
    server = Publisher(can_replay=False)
    server.send()
    server.restart()
    server.send()
    assert (server.applied, server.breaks) == (server.sent, [Break.RESTART])
    server.take(server.sequencer.on_disconnect())
    assert server.applied == []
