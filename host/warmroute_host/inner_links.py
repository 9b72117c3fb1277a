"""Joins the two ends of a link that run on one event loop, as a router and its mirrors do in `serve`.

The frames are the same as over TCP, but cost no system call.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_acceptors: dict[tuple[asyncio.AbstractEventLoop, str], Callable[[], asyncio.Protocol]] = {}


@contextmanager
def accept_within(address: str, make_protocol: Callable[[], asyncio.Protocol]) -> Iterator[None]:
    """For an address that this process has bound."""
    key = asyncio.get_running_loop(), address
    _acceptors[key] = make_protocol
    try:
        yield
    finally:
        del _acceptors[key]


def connect_within(address: str, protocol: asyncio.Protocol) -> bool:
    """Returns False if the address must be called over TCP."""
    make_protocol = _acceptors.get((asyncio.get_running_loop(), address))
    if make_protocol is None:
        return False
    ends = protocol, make_protocol()
    is_closed = asyncio.Event()
    for own, other in (ends, ends[::-1]):
        own.connection_made(_End(own, other, is_closed))
    return True


class _End(asyncio.Transport):
    def __init__(self, own: asyncio.Protocol, other: asyncio.Protocol, is_closed: asyncio.Event) -> None:
        super().__init__()
        self._own = own
        self._other = other
        self._is_closed = is_closed
        self._loop = asyncio.get_running_loop()

    def write(self, data: Any) -> None:
        if not self.is_closing():
            self._loop.call_soon(self._other.data_received, data)

    def is_closing(self) -> bool:
        return self._is_closed.is_set()

    def close(self) -> None:
        """What was written still arrives."""
        if not self.is_closing():
            self._is_closed.set()
            self._loop.call_soon(self._own.connection_lost, None)
            self._loop.call_soon(self._other.connection_lost, None)

    def abort(self) -> None:
        self.close()
