"""Faults of the disk cache and of pulls, for the fault run. Each waits until it has struck."""

import asyncio
import signal
from contextlib import contextmanager, suppress

import psutil

from tests.faults.cluster import SECRET
from tests.support.pulls import run_job
from tests.support.waiting import until

_LONG_TOKENS = 2001


def _address_of(worker):
    return worker.command.wait_for(r" at (\S+)\n")[1]


def _new_prompt(rng):
    return rng.choices(range(300, 2000), k=_LONG_TOKENS)


async def _run(worker, token_ids, source=None):
    return await run_job(_address_of(worker), token_ids, source and _address_of(source), secret=SECRET)


async def _evict_from_memory(worker, rng):
    """Together, these are more than its device and its host memory hold."""
    for _ in range(3):
        await _run(worker, _new_prompt(rng))


async def kill_a_peer_in_mid_pull(cluster, rng):
    peer, puller = rng.sample(cluster.workers, 2)
    token_ids = _new_prompt(rng)
    _, output = await _run(peer, token_ids)
    port = int(_address_of(peer).rpartition(":")[2])
    process = psutil.Process(puller.command.process.pid)

    peer.signal(signal.SIGSTOP)
    pulling = asyncio.create_task(_run(puller, token_ids, peer))
    await until(lambda: any(c.raddr and c.raddr.port == port for c in process.net_connections()))
    await peer.end(signal.SIGKILL)
    assert await pulling == (0, output)
    await peer.start()
    await cluster.until_whole()


async def fill_a_disk(cluster, rng):
    """As on a full disk, no file of the worker's can grow, not even its log."""
    worker = rng.choice(cluster.workers)
    token_ids = _new_prompt(rng)
    process = psutil.Process(worker.command.process.pid)
    limits = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (64, limits[1]))
    try:
        _, output = await _run(worker, token_ids)
        await _evict_from_memory(worker, rng)
        assert await _run(worker, token_ids) == (0, output)
    finally:
        process.rlimit(psutil.RLIMIT_FSIZE, limits)


async def damage_files(cluster, rng):
    worker = rng.choice(cluster.workers)
    token_ids = _new_prompt(rng)
    _, output = await _run(worker, token_ids)
    await _evict_from_memory(worker, rng)
    with _damaged(cluster.disk_cache.glob("*/*.kv")):
        assert await _run(worker, token_ids) == (0, output)


@contextmanager
def _damaged(paths):
    """What nobody has come upon is mended afterwards, since the run ends by checking that predictions are exact."""
    damaged = []
    for path in paths:
        with suppress(FileNotFoundError), path.open("r+b") as file:
            if content := file.read():
                file.seek(-1, 2)
                file.write(bytes([content[-1] ^ 1]))
                damaged.append((path, content))
    yield
    for path, content in damaged:
        with suppress(FileNotFoundError), path.open("r+b") as file:
            file.write(content)


TIER_FAULTS = (kill_a_peer_in_mid_pull, fill_a_disk, damage_files)
