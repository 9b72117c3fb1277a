"""The parent's end of the process that drives Ray. Everything here raises StartError."""

import asyncio
import os
import sys
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import msgspec

from warmroute.local.child import run_child
from warmroute.local.pool_messages import Connected, Failed, Joined, Launched, Order, PoolEvent, Scale, Scaled, Serve
from warmroute_index.members import Member
from warmroute_proto.errors import StartError
from warmroute_workers.config import PoolConfig
from warmroute_workers.ray_pool.connect import ray_folder

_COMMAND = (sys.executable, "-P", "-m", "warmroute.local.pool_main")
_JOIN_SECONDS = 30.0


class PoolProcess:
    def __init__(self, process: Process) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        self._orders, self._events = process.stdin, process.stdout

    async def start_workers(self, config: PoolConfig, progress: Callable[[str], None]) -> list[Member]:
        self._send(Serve(config))
        members: list[Member] = []
        expected: int | None = None
        while len(members) != expected:
            match await self.next_event():
                case Launched(workers=expected):
                    progress(f"Loading the model on {expected} worker{'s' * (expected != 1)}")
                case Joined(member=member):
                    members.append(member)
                    progress(member.describe())
        return members

    async def watch(self, progress: Callable[[str], None]) -> None:
        """Waits for as long as all is well, and tells of the workers that `scale` adds."""
        while True:
            if isinstance(event := await self.next_event(), Joined):
                progress(event.member.describe())

    async def scale(self, order: Scale) -> Scaled:
        self._send(order)
        event = await self.next_event()
        assert isinstance(event, Scaled)
        return event

    async def next_event(self) -> PoolEvent:
        line = await self._events.readline()
        if not line:
            raise StartError("the process that runs the workers has ended")
        event: PoolEvent = msgspec.json.decode(line, type=PoolEvent)
        if isinstance(event, Failed):
            raise StartError(event.reason)
        return event

    def _send(self, order: Order) -> None:
        self._orders.write(msgspec.json.encode(order) + b"\n")


@asynccontextmanager
async def start_ray() -> AsyncIterator[PoolProcess]:
    # The model's files are here by now, and each worker asking the hub again could get another revision.
    env = {**os.environ, "HF_HUB_OFFLINE": "1"}
    with ray_folder() as folder:
        async with run_child(*_COMMAND, "start", folder, env=env) as process:
            yield PoolProcess(process)


@asynccontextmanager
async def join_ray(address: str) -> AsyncIterator[tuple[PoolProcess, str]]:
    """Also yields the address at which the other nodes reach this one."""
    async with run_child(*_COMMAND, "join", address) as process:
        pool = PoolProcess(process)
        try:
            event = await asyncio.wait_for(pool.next_event(), _JOIN_SECONDS)
        except TimeoutError:
            raise StartError(
                f"could not join the Ray cluster at {address} in {_JOIN_SECONDS:.0f} s: "
                "is that the port of Ray's head, and is this machine one of its nodes?"
            ) from None
        assert isinstance(event, Connected)
        yield pool, event.host
