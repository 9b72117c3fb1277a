"""The last step of a local start."""

import asyncio

from warmroute_index.members import Member
from warmroute_proto.errors import StartError
from warmroute_router.server import RunningRouter

_LINK_SECONDS = 30.0


async def wait_for_links(running: RunningRouter, members: list[Member]) -> None:
    """Until the router can use each of these workers. Raises StartError, unless only models that it found are late."""
    router = running.router

    def find_unlinked() -> list[Member]:
        linked = {worker.member.address for worker in router.workers}
        return [member for member in members if member.address not in linked]

    try:
        async with asyncio.timeout(_LINK_SECONDS):
            while find_unlinked():
                await router.catalog.changed()
    except TimeoutError:
        if not router.workers or any(member.cluster == running.config.cluster for member in find_unlinked()):
            raise StartError(router.catalog.describe_lack_of_workers()) from None
