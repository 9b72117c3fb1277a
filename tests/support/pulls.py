"""Gives a worker one job over its link, as a router would, with any peer to pull from."""

import asyncio

from warmroute_proto.link.jobs import Pull, Sampling, Submit
from warmroute_proto.token_ids import pack_ids
from warmroute_router.dispatch.link import open_link


class _Updates(asyncio.Queue):
    on_update = asyncio.Queue.put_nowait


async def run_job(address, token_ids, peer_address=None, *, secret="", authorities=b""):
    """Returns the loaded tokens, which must be all that was cached, and the first token."""
    updates = _Updates()
    pull = peer_address and Pull(peer_address, len(token_ids) - 1)
    async with open_link(address, secret, authorities) as link, asyncio.timeout(60):
        pump = asyncio.create_task(link.pump(lambda _: None))
        link.send_job(Submit(0, pack_ids(token_ids), Sampling(1), pull=pull), updates)
        update = await updates.get()
        count = update.count
        while not update.deltas:
            update = await updates.get()
    await pump
    assert count.loaded_tokens == count.cached_tokens
    return count.loaded_tokens, update.deltas[0].token_ids
