"""A client's connections to a router: one, or one to each process where several share the port.

The kernel deals each connection to a process at random, and every reply says which that was. So a client opens more
connections until it has met all processes, and then takes turns over one to each.
"""

import itertools
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from warmroute_proto.grpc_options import read_process
from warmroute_proto.v1.router_pb2_grpc import RouterStub

_CONNECTIONS_PER_PROCESS = 8
"""The most that are tried. These miss a given process once in 3,000 times, or less."""

_Channel = TypeVar("_Channel")


@dataclass
class Connection:
    stub: RouterStub
    process: int | None = None
    """The one that answered last. A connection that is renewed may reach another."""


class Connections(Generic[_Channel]):
    """Threads may share it."""

    def __init__(self, open_channel: Callable[[], _Channel]) -> None:
        self._open_channel = open_channel
        self._channels: list[_Channel] = []
        self._connections: list[Connection] = []
        self._lock = threading.Lock()
        self._is_closed = False
        self._add()
        self._turns = itertools.cycle(self._connections[:])

    def next(self) -> Connection:
        return next(self._turns)

    def note_reply(self, connection: Connection, trailing_metadata: Iterable[Any] | None) -> None:
        process, processes = read_process(trailing_metadata or ())
        if process == connection.process:
            return
        with self._lock:
            connection.process = process
            while len(self._connections) < _CONNECTIONS_PER_PROCESS * processes and not self._is_closed:
                self._add()
            one_to_each = {each.process: each for each in self._connections if each.process is not None}
            has_met_all = len(one_to_each) >= processes
            # Those that have not been tried come first.
            candidates = sorted(self._connections, key=lambda each: each.process is not None)
            self._turns = itertools.cycle(one_to_each.values() if has_met_all else candidates)

    def close(self) -> list[_Channel]:
        """Open no more. Returns the channels, for the caller to close."""
        with self._lock:
            self._is_closed = True
            return self._channels

    def _add(self) -> None:
        """A channel connects only when it is first used."""
        channel = self._open_channel()
        self._channels.append(channel)
        self._connections.append(Connection(RouterStub(channel)))
