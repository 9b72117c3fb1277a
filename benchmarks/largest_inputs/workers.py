"""Simulated workers, in processes of their own.

The streams and the large input name different adapters, and so never share a worker. Whatever holds the streams up is
then the router.
"""

import asyncio
import json
import logging
import multiprocessing
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path

import uvloop

from largest_inputs.inputs import CONTEXT_TOKENS, MODEL
from tests.support.chat import write_chat_model
from tests.support.cluster import QUICK
from tests.support.models import write_simulated_adapter
from tests.support.vllm import ScriptedServer, StandIn
from warmroute.lab.stand_in.server import StandInConfig
from warmroute_proto.link.jobs import Speeds
from warmroute_servers.backend import FixedServers, Server
from warmroute_workers.bridge.config import BridgeConfig
from warmroute_workers.bridge.supervisor import run_bridges
from warmroute_workers.config import EngineConfig, WorkerConfig
from warmroute_workers.worker import run_worker

CLUSTER = "largest"
STEADY_MODEL = "steady"
STEP_SECONDS = 0.02
HEAVY_WORKERS = 32

_STEADY = Speeds(STEP_SECONDS, prefill_token_seconds=1e-7, prefill_pair_seconds=0, decode_context_seconds=0)
_LOWEST_PRIORITY = 19


def write_model(folder: Path) -> str:
    """Every token is whole characters. Half a one would be held back, and so make the usual gap look longer."""
    model, tokenizer = write_chat_model(folder, max_position_embeddings=CONTEXT_TOKENS)
    settings = json.loads(tokenizer.to_str())
    settings["model"]["vocab"] = {
        entry if "\ufffd" not in tokenizer.decode([number]) else f"byte{number}": number
        for entry, number in settings["model"]["vocab"].items()
    }
    (folder / "tokenizer.json").write_text(json.dumps(settings))
    return model


@contextmanager
def running_workers(model: str, redis_url: str, *, is_forwarded: bool) -> Iterator[int]:
    """Yields their number. For a forwarded input they are outside servers, and the heavy one answers at once."""

    def configs(adapter: str, speeds: Speeds, count: int) -> list[WorkerConfig]:
        adapters = ((adapter, write_simulated_adapter(Path(model, adapter), count)),)
        engine = EngineConfig(model, simulated=True, speeds=speeds, cache_tokens=CONTEXT_TOKENS, adapters=adapters)
        return [WorkerConfig(engine, redis_url, CLUSTER, f"{adapter}-{number}", port=0) for number in range(count)]

    # Real workers have machines of their own, so the busy ones get only the CPU time that is left over.
    heavy = configs(MODEL, QUICK, 1 if is_forwarded else HEAVY_WORKERS)
    plans = [(configs(STEADY_MODEL, _STEADY, 1), 0), (heavy, _LOWEST_PRIORITY)]
    spawning = multiprocessing.get_context("spawn")
    processes = [spawning.Process(target=_main, args=(*plan, is_forwarded), daemon=True) for plan in plans]
    for process in processes:
        process.start()
    try:
        yield 1 + len(heavy)
    finally:
        for process in processes:
            process.kill()
            process.join()


@asynccontextmanager
async def _run_server(config: WorkerConfig) -> AsyncIterator[None]:
    """An outside server with the worker's adapter, and its mirror."""
    ((adapter, path),) = config.engine.adapters
    if adapter == STEADY_MODEL:
        server = StandIn(StandInConfig(config.engine, served_names=("base",)))
    else:
        server = ScriptedServer('vllm:cache_config_info{block_size="16",num_gpu_blocks="16384"} 1.0')
        base = {"id": "base", "max_model_len": CONTEXT_TOKENS}
        server.models = {"data": [base, {"id": adapter, "parent": "base", "root": path}]}
    await server.start()
    mirror = BridgeConfig(config.engine.model, config.redis_url, CLUSTER, relays=False)
    async with run_bridges(mirror, FixedServers((Server(server.url),))):
        yield


def _main(configs: list[WorkerConfig], niceness: int, is_forwarded: bool) -> None:
    async def serve() -> None:
        async with AsyncExitStack() as stack:
            for config in configs:
                await stack.enter_async_context(_run_server(config) if is_forwarded else run_worker(config))
            await asyncio.Future()

    logging.getLogger("aiohttp.server").disabled = True  # It would report each stream that is cut off at the end.
    os.nice(niceness)
    uvloop.run(serve())
