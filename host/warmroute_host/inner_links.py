"""Joins the two ends of a link that run on one event loop, as a router and its mirrors do in `serve`.

Messages are frozen, so they pass as they are. In a frame, a long prompt would be copied four times. Neither end can
fall silent alone, so there are no pulses.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from warmroute_proto.link import wire
from warmroute_proto.link.channel import Channel

_acceptors: dict[tuple[asyncio.AbstractEventLoop, str], Callable[[], Channel[wire.ToWorker]]] = {}


@contextmanager
def accept_within(address: str, make_channel: Callable[[], Channel[wire.ToWorker]]) -> Iterator[None]:
    """For an address that this process has bound."""
    key = asyncio.get_running_loop(), address
    _acceptors[key] = make_channel
    try:
        yield
    finally:
        del _acceptors[key]


def connect_within(address: str, channel: Channel[wire.ToRouter]) -> bool:
    """Returns False if the address must be called over TCP."""
    make_channel = _acceptors.get((asyncio.get_running_loop(), address))
    if make_channel is None:
        return False
    ends: tuple[Channel[Any], Channel[Any]] = channel, make_channel()
    is_closed = asyncio.Event()
    for own, other in (ends, ends[::-1]):
        end = _End(own, other, is_closed)
        own.begin(end, outbox=end)
    return True


class _End(asyncio.Transport):
    """It is its channel's `Outbox` too."""

    def __init__(self, own: Channel[Any], other: Channel[Any], is_closed: asyncio.Event) -> None:
        super().__init__()
        self._own = own
        self._other = other
        self._is_closed = is_closed
        self._loop = asyncio.get_running_loop()
        self._unsent: list[wire.ToWorker | wire.ToRouter] = []

    def add(self, message: wire.ToWorker | wire.ToRouter) -> None:
        self._unsent.append(message)

    def flush(self) -> None:
        unsent, self._unsent = self._unsent, []
        if unsent and not self.is_closing():
            self._loop.call_soon(self._other.messages_received, unsent)

    def is_closing(self) -> bool:
        return self._is_closed.is_set()

    def close(self) -> None:
        """What was flushed still arrives."""
        if not self.is_closing():
            self._is_closed.set()
            self._loop.call_soon(self._own.connection_lost, None)
            self._loop.call_soon(self._other.connection_lost, None)

    def abort(self) -> None:
        self.close()
