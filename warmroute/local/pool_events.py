"""What the pool's process tells its parent, as one line of JSON each."""

import msgspec

from warmroute_index.members import Member


class Launched(msgspec.Struct, tag=True):
    workers: int


class Joined(msgspec.Struct, tag=True):
    member: Member


class Failed(msgspec.Struct, tag=True):
    reason: str


PoolEvent = Launched | Joined | Failed
