"""Bounds the work that waits in a router, so that overload is refused at once and memory stays bounded.

A request *waits* from its arrival until its first output, wherever it is queued. Among several models, each may have
only as much waiting as is still free. So a model that is stuck takes half of the room, and leaves the rest to others.
Among several tenants, each may have eight times what is free, and one with little waiting is spared its model's rule.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Self

from warmroute_proto.errors import OverloadedError, quote
from warmroute_router.tenants import Stake

MAX_WAITING_BYTES = 2**29
"""For bodies that are being read, and for the token ids of waiting prompts."""

_TENANT_TIMES_FREE = 8
_LITTLE = 16
"""A tenant's part is little if the model's is this many times as large."""


@dataclass(slots=True)
class _Part:
    """What waits for one model, or of one account."""

    requests: int = 0
    bytes: int = 0


class Admission:
    def __init__(self, max_waiting_requests: int) -> None:
        self.max_waiting_requests = max_waiting_requests
        self.waiting_requests = 0
        self.waiting_bytes = 0
        self._parts: defaultdict[str, _Part] = defaultdict(_Part)
        self._accounts: defaultdict[str, _Part] = defaultdict(_Part)

    def admit(self, model: str = "", stake: Stake | None = None) -> "Permit":
        """For a `with` block. `model` is given where there are several. Raises OverloadedError."""
        free_requests = self.max_waiting_requests - self.waiting_requests
        if free_requests <= 0:
            raise OverloadedError(f"the router is overloaded: {self.waiting_requests} requests are waiting")
        part = self._parts[model] if model else _Part()
        own = self._accounts[stake.account] if stake else None
        if own and own.requests >= _TENANT_TIMES_FREE * free_requests:
            raise OverloadedError(f"the router is overloaded: {own.requests} requests of this tenant are waiting")
        if part.requests >= free_requests and not (own and _LITTLE * own.requests < part.requests):
            raise OverloadedError(f"{quote(model)} is overloaded: {part.requests} requests are waiting")
        return Permit(self, part, own)


class Permit:
    """Counts one request, and the bytes that it holds, as waiting, until it leaves."""

    def __init__(self, admission: Admission, part: _Part, own: _Part | None) -> None:
        self._admission = admission
        self._part = part
        self._own = own
        self._bytes: int | None = 0
        admission.waiting_requests += 1
        part.requests += 1
        if own:
            own.requests += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.leave()

    def hold(self, size: int) -> None:
        """Count more bytes. Raises OverloadedError."""
        assert self._bytes is not None
        held_by_others = self._part.bytes - self._bytes
        if self._own:
            own_bytes = self._own.bytes - self._bytes
            held_by_others = max(min(held_by_others, _LITTLE * own_bytes), own_bytes // _TENANT_TIMES_FREE)
        if self._admission.waiting_bytes + size + held_by_others > MAX_WAITING_BYTES:
            raise OverloadedError(f"the router is overloaded: waiting requests hold {MAX_WAITING_BYTES >> 20} MiB")
        self._bytes += size
        self._part.bytes += size
        if self._own:
            self._own.bytes += size
        self._admission.waiting_bytes += size

    def leave(self) -> None:
        """This is safe more than once."""
        if self._bytes is not None:
            self._admission.waiting_requests -= 1
            self._admission.waiting_bytes -= self._bytes
            self._part.requests -= 1
            self._part.bytes -= self._bytes
            if self._own:
                self._own.requests -= 1
                self._own.bytes -= self._bytes
            self._bytes = None
