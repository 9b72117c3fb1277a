"""When requests come: at the trace's own times, or as turns of conversations that wait for their replies."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from warmroute.lab.simulation.clock import Clock
from warmroute.lab.trace import TracedRequest

_JITTER_SECONDS = 1e-3
"""Each arrival is up to this late, as over a network."""

_LEAST_SHARED_BLOCKS = 2
_LEAST_SHARED_PART = 0.7

_OPENING_SECONDS = 60.0
"""The first conversations begin within this time."""

Send = Callable[[TracedRequest, int, Callable[[], None]], None]
"""Takes a request, the number of its router, and what to call once it has been answered."""


class AsTraced:
    def __init__(self, requests: Sequence[TracedRequest]) -> None:
        self.requests = len(requests)
        self.sent = requests

    def start(self, clock: Clock, rng: random.Random, routers: int, send: Send) -> None:
        for request in self.sent:
            arrive = partial(send, request, rng.randrange(routers), lambda: None)
            clock.call_at(request.arrival_seconds + rng.random() * _JITTER_SECONDS, arrive)


class InConversations:
    """Keeps `count` conversations going. When the trace has none left, it is used again with new prefixes."""

    def __init__(self, requests: Sequence[TracedRequest], count: int) -> None:
        self._conversations = find_conversations(requests)
        self._count = count
        self._prefixes = 1 + max(max(request.prefixes) for request in requests)
        self.requests = max(len(requests), 2 * count * len(requests) // len(self._conversations))
        """Enough for two conversations in each place. The first third only warms the caches up."""
        self.sent: list[TracedRequest] = list(requests)
        """In the order of the last run, or else of the trace."""

    def start(self, clock: Clock, rng: random.Random, routers: int, send: Send) -> None:
        unused = self._laps(rng)
        self.sent = []

        def take_turn(turns: list[TracedRequest]) -> None:
            if len(self.sent) < self.requests:
                self.sent.append(turns[0])
                send(turns[0], rng.randrange(routers), partial(go_on, turns))

        def go_on(turns: list[TracedRequest]) -> None:
            pause_seconds = turns[1].arrival_seconds - turns[0].arrival_seconds if turns[1:] else 0.0
            clock.call_at(clock.now + pause_seconds, partial(take_turn, turns[1:] or next(unused)))

        for _ in range(self._count):
            clock.call_at(rng.random() * _OPENING_SECONDS, partial(take_turn, next(unused)))

    def turns_per_second(self, ended_at: Sequence[float]) -> float | None:
        """Over the time in which all conversations were still going. None if that is too short to tell."""
        steady = ended_at[len(ended_at) // 3 : len(ended_at) - self._count]
        return (len(steady) - 1) / (steady[-1] - steady[0]) if steady and steady[-1] > steady[0] else None

    def _laps(self, rng: random.Random) -> Iterator[list[TracedRequest]]:
        for offset in itertools.count(0, self._prefixes):
            for turns in rng.sample(self._conversations, len(self._conversations)):
                yield [turn._replace(prefixes=tuple(prefix + offset for prefix in turn.prefixes)) for turn in turns]


def find_conversations(requests: Sequence[TracedRequest]) -> list[list[TracedRequest]]:
    """A request continues the conversation that last had its longest known prefix, if that is most of the last turn."""
    conversations: list[list[TracedRequest]] = []
    last_in: dict[int, list[TracedRequest]] = {}
    for request in requests:
        shared_blocks = sum(prefix in last_in for prefix in request.prefixes)
        turns = last_in[request.prefixes[shared_blocks - 1]] if shared_blocks >= _LEAST_SHARED_BLOCKS else []
        if not turns or shared_blocks < _LEAST_SHARED_PART * (len(turns[-1].prefixes) - 1):
            turns = []
            conversations.append(turns)
        turns.append(request)
        last_in |= dict.fromkeys(request.prefixes, turns)
    return conversations
