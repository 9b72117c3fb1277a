"""What the process that drives Ray and its parent tell each other, as one line of JSON each."""

import msgspec

from warmroute_index.members import Member
from warmroute_workers.config import PoolConfig


class Serve(msgspec.Struct, tag=True):
    config: PoolConfig


class Scale(msgspec.Struct, tag=True):
    cluster: str | None
    workers: int
    drain_seconds: float


Order = Serve | Scale


class Connected(msgspec.Struct, tag=True):
    host: str
    """Where Ray's nodes reach this machine."""


class Launched(msgspec.Struct, tag=True):
    workers: int


class Joined(msgspec.Struct, tag=True):
    member: Member


class Scaled(msgspec.Struct, tag=True):
    cluster: str
    workers_before: int
    workers: int


class Failed(msgspec.Struct, tag=True):
    reason: str


PoolEvent = Connected | Launched | Joined | Scaled | Failed
