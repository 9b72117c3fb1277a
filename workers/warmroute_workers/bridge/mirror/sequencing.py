"""Puts one publisher's batches in order, each once, and says when what came before no longer counts.

Rules:

- A batch is passed on when its number is next. A later one waits for a replay to fill the gap.
- A replay starts at the last batch that was passed on. A payload holds its time, so if that batch comes back changed,
  or nothing comes, the server has restarted. This makes every replay a check, and an idle one is no special case.
- An earlier number is a repeat if it has the payload that we saw. Otherwise it is a sign of a restart.
- After a restart, or a gap that no replay fills, `Break` is passed on before the batches that follow.
"""

from enum import Enum

_REMEMBERED_BATCHES = 4096
_MAX_WAITING_BATCHES = 4096
"""The replay brings those that do not fit."""


class Break(Enum):
    RESTART = "the server has restarted"
    GAP = "some events are lost"


Step = bytes | Break


class Sequencer:
    def __init__(self, *, can_replay: bool) -> None:
        self.wants_replay = can_replay
        """Set while a replay is needed now, and not only as the next idle check."""
        self.is_replay_abandoned = False
        self._can_replay = can_replay
        self._next = 0
        self._fingerprints: dict[int, int] = {}
        self._waiting: dict[int, bytes] = {}
        self._in_doubt = False  # Whether the publisher may be another process than before.
        self._asked = 0
        self._is_first_reply = False

    def on_live(self, number: int, payload: bytes) -> list[Step]:
        if self._fingerprints.get(number) == hash(payload):
            return []
        if number == self._next and not self._in_doubt:
            return self._pass_on(payload)
        if not self._can_replay:
            return [self._break_at(number), *self._pass_on(payload)]
        self.wants_replay = True
        self._in_doubt |= number < self._next
        if len(self._waiting) < _MAX_WAITING_BATCHES:
            self._waiting[number] = payload
        return []

    def on_disconnect(self) -> list[Step]:
        """A new process could by chance go on at the very number that is next."""
        if not self._can_replay:
            return [self._break_at(0)] if self._next else []
        self._waiting.clear()
        self._in_doubt = self.wants_replay = self.is_replay_abandoned = True
        return []

    def begin_replay(self) -> int:
        """Returns the number to ask for. Until the replay ends or fails, its batches go to `on_replayed`."""
        self._asked, self._is_first_reply, self.is_replay_abandoned = max(self._next - 1, 0), True, False
        self.wants_replay = False
        return self._asked

    def on_replayed(self, number: int, payload: bytes) -> list[Step]:
        if self.is_replay_abandoned:
            return []
        is_first, self._is_first_reply = self._is_first_reply, False
        if self._fingerprints.get(number, hash(payload)) != hash(payload):
            return self._start_over()
        steps: list[Step] = []
        if is_first and (number > self._next or (self._in_doubt and number == self._next > 0)):
            steps.append(self._break_at(number))
        self._in_doubt &= not is_first
        if number == self._next:
            steps += self._pass_on(payload)
        elif number > self._next:  # The server's socket drops replies that a reader is slow to take.
            self.is_replay_abandoned = self.wants_replay = True
        return steps

    def on_replay_end(self) -> list[Step]:
        if self.is_replay_abandoned:
            return []
        if self._is_first_reply and self._asked in self._fingerprints and (self._asked or self._in_doubt):
            return self._start_over()
        if self._is_first_reply:
            # An empty buffer. Batch 0 may have been sent since, so only a second look tells whether it is gone.
            self._in_doubt, self.wants_replay = self._next > 0, self.wants_replay or self._next > 0
        return [] if self.wants_replay else self._take_waiting()

    def on_replay_failure(self) -> list[Step]:
        """Go on as if there were no replay socket."""
        steps: list[Step] = [self._break_at(0)] if self._in_doubt and self._next else []
        self._in_doubt = self.wants_replay = False
        return steps + self._take_waiting()

    def _pass_on(self, payload: bytes) -> list[Step]:
        self._fingerprints[self._next] = hash(payload)
        self._fingerprints.pop(self._next - _REMEMBERED_BATCHES, None)
        self._next += 1
        return [payload]

    def _take_waiting(self) -> list[Step]:
        waiting, self._waiting = self._waiting, {}
        steps: list[Step] = []
        for number in sorted(waiting):
            if number > self._next:
                steps.append(self._break_at(number))
            if number == self._next:
                steps += self._pass_on(waiting[number])
        return steps

    def _start_over(self) -> list[Step]:
        self._waiting.clear()  # Some may be the old process's. The next replay brings the others again.
        self.is_replay_abandoned = self.wants_replay = True
        return [self._break_at(0)]

    def _break_at(self, number: int) -> Break:
        self._next, self._in_doubt = number, False
        self._fingerprints.clear()
        return Break.GAP if number else Break.RESTART
