"""Bounds the work that waits in a router, so that overload is refused at once and memory stays bounded.

A request *waits* from its arrival until its first output, wherever it is queued.
"""

from typing import Self

from warmroute_proto.errors import OverloadedError

MAX_WAITING_BYTES = 2**29
"""For bodies that are being read, and for the token ids of waiting prompts."""


class Admission:
    def __init__(self, max_waiting_requests: int) -> None:
        self.max_waiting_requests = max_waiting_requests
        self.waiting_requests = 0
        self.waiting_bytes = 0

    def admit(self) -> "Permit":
        """For a `with` block. Raises OverloadedError."""
        if self.waiting_requests >= self.max_waiting_requests:
            raise OverloadedError(f"the router is overloaded: {self.waiting_requests} requests are waiting")
        return Permit(self)


class Permit:
    """Counts one request, and the bytes that it holds, as waiting, until it leaves."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._bytes: int | None = 0
        admission.waiting_requests += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.leave()

    def hold(self, size: int) -> None:
        """Count more bytes. Raises OverloadedError."""
        assert self._bytes is not None
        if self._admission.waiting_bytes + size > MAX_WAITING_BYTES:
            raise OverloadedError(f"the router is overloaded: waiting requests hold {MAX_WAITING_BYTES >> 20} MiB")
        self._bytes += size
        self._admission.waiting_bytes += size

    def leave(self) -> None:
        """This is safe more than once."""
        if self._bytes is not None:
            self._admission.waiting_requests -= 1
            self._admission.waiting_bytes -= self._bytes
            self._bytes = None
