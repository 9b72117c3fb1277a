"""What the largest input of each stated limit does to a router's other streams, and to its memory.

Live: each input goes to a new router process, with real Redis and simulated workers. Memory is read from Linux's /proc.
"""

import asyncio
import gc
import http.client
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import groupby, pairwise
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import click
import grpc
from costs.replies import check
from costs.rounds import p99
from largest_inputs.inputs import INPUTS
from largest_inputs.workers import CLUSTER, STEADY_MODEL, STEP_SECONDS, running_workers, write_model
from limits import memory_mib, until_workers
from rig import verdict

from tests.support.commands import FREE_PORTS, Command
from tests.support.redis_process import RedisProcess
from tests.support.waiting import until
from warmroute import AsyncClient
from warmroute_proto.grpc_options import channel_options

STREAMS = 64
GAP_TARGET = 3.0
MEMORY_TARGET = 10
MEMORY_ALLOWANCE_MIB = 64

_SPAWN = multiprocessing.get_context("spawn")
_CALM_SECONDS = 1.0
_AFTERMATH_SECONDS = 0.2
"""A request is recorded and freed after its reply."""


async def follow_stream(http: aiohttp.ClientSession, moments: list[float]) -> None:
    body = {"model": STEADY_MODEL, "prompt": "Hello", "max_tokens": 10**5, "ignore_eos": True, "stream": True}
    async with http.post(
        "/v1/completions", json=body | {"return_token_ids": True}
    ) as reply:  # Else a special token is a gap.
        async for _ in reply.content.iter_any():
            moments.append(time.perf_counter())


@cache
def data_of(name: str) -> bytes:
    return INPUTS[name].make()


def prepare(name: str) -> int:
    """Returns the input's size."""
    return len(data_of(name))


def send(name: str, url: str, grpc_address: str) -> str:
    """Returns the error, if any. It runs in a process of its own, since its pauses would look like gaps."""
    given = INPUTS[name]
    data = data_of(name)
    if given.is_grpc:
        with grpc.insecure_channel(grpc_address, channel_options(uses_proxy=False)) as channel:
            try:
                channel.unary_unary(given.route)(data)
            except grpc.RpcError as error:
                return str(error.details())
            return ""
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    connection.request("POST", given.route, data)
    with connection.getresponse() as reply:
        text = reply.read()
    connection.close()
    return "" if reply.status == http.client.OK else text.decode()


async def measure(name: str, sender: ProcessPoolExecutor, router: Command, workers: int) -> list[bool]:
    given = INPUTS[name]
    input_mib = sender.submit(prepare, name).result() / 2**20
    grpc_address = router.grpc_address()
    url = router.wait_for(r"OpenAI +(\S+)/v1")[1]
    pid = router.process.pid
    async with AsyncClient(grpc_address) as client:
        await until_workers(client, workers)
    streams: list[list[float]] = [[] for _ in range(STREAMS)]
    async with aiohttp.ClientSession(url) as http:
        readers = [asyncio.create_task(follow_stream(http, moments)) for moments in streams]
        await until(lambda: all(len(moments) > 5 for moments in streams))
        calm_from = time.perf_counter()
        await asyncio.sleep(_CALM_SECONDS)
        mib_before = memory_mib(pid, "VmRSS")
        sent_at = time.perf_counter()
        error = await asyncio.wrap_future(sender.submit(send, name, url, grpc_address))
        answered_at = time.perf_counter()
        over_at = answered_at + _AFTERMATH_SECONDS
        await until(lambda: all(moments[-1] > over_at for moments in streams))
        for reader in readers:
            reader.cancel()
    check(given.refusal in error if given.refusal else not error, f"{given.label} came to: {error or 'an answer'}")

    gaps = [gap for moments in streams for gap in pairwise(moments)]
    usual = p99([end - start for start, end in gaps if calm_from < start and end < sent_at])
    disturbed = [end - start for start, end in gaps if end > sent_at and start < over_at]
    print(f"{given.label} ({input_mib:.1f} MiB, answered in {answered_at - sent_at:.2f} s)")
    check(usual < GAP_TARGET * STEP_SECONDS, "the streams stutter even without it")
    label = (
        f"  p99 gap of {p99(disturbed) * 1e3:.0f} ms (longest {max(disturbed) * 1e3:.0f}) against {usual * 1e3:.0f} ms"
    )
    most_mib = round(MEMORY_TARGET * input_mib + MEMORY_ALLOWANCE_MIB)
    return [
        verdict(label, [p99(disturbed) / usual], GAP_TARGET, digits=1),
        verdict("  Memory grew by", [memory_mib(pid, "VmHWM") - mib_before], most_mib, " MiB", digits=0),
    ]


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(INPUTS)))
def main(names: tuple[str, ...]) -> None:
    gc.disable()  # A pause in the callers would look like a slow router.
    met = []
    for is_forwarded, group in groupby(names or INPUTS, lambda name: INPUTS[name].is_forwarded):
        with tempfile.TemporaryDirectory() as folder, RedisProcess() as redis:
            model = write_model(Path(folder))
            flags = ("--redis", redis.url, "--cluster", CLUSTER, "--usage-log", Path(folder, "usage"), *FREE_PORTS)
            with running_workers(model, redis.url, is_forwarded=is_forwarded) as workers:
                for name in group:
                    with Command("router", model, *flags) as router, ProcessPoolExecutor(1, _SPAWN) as sender:
                        met += asyncio.run(measure(name, sender, router, workers))
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
