"""The last step of a local start."""

import asyncio

from warmroute_index.members import Member
from warmroute_proto.errors import StartError
from warmroute_router.server import RunningRouter

_LINK_SECONDS = 30.0


async def wait_for_links(running: RunningRouter, members: list[Member]) -> None:
    """Until the router can use each of these workers. Raises StartError."""
    fleet, addresses = running.router.model.fleet, {member.address for member in members}
    try:
        async with asyncio.timeout(_LINK_SECONDS):
            while not addresses <= {worker.member.address for worker in fleet.links}:
                await fleet.changed()
    except TimeoutError:
        raise StartError(fleet.describe_lack_of_workers()) from None
