"""Simulated workers, in processes of their own.

The streams and the large input name different adapters, and so never share a worker. Whatever holds the streams up is
then the router.
"""

import asyncio
import json
import multiprocessing
import os
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

import uvloop

from largest_inputs.inputs import CONTEXT_TOKENS, MODEL
from tests.support.chat import write_chat_model
from tests.support.cluster import QUICK
from tests.support.models import write_simulated_adapter
from warmroute_proto.link.jobs import Speeds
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
def running_workers(model: str, redis_url: str) -> Iterator[None]:
    def configs(adapter: str, speeds: Speeds, count: int) -> list[WorkerConfig]:
        adapters = ((adapter, write_simulated_adapter(Path(model, adapter), count)),)
        engine = EngineConfig(model, simulated=True, speeds=speeds, cache_tokens=CONTEXT_TOKENS, adapters=adapters)
        return [WorkerConfig(engine, redis_url, CLUSTER, f"{adapter}-{number}", port=0) for number in range(count)]

    # Real workers have machines of their own, so the busy ones get only the CPU time that is left over.
    plans = [(configs(STEADY_MODEL, _STEADY, 1), 0), (configs(MODEL, QUICK, HEAVY_WORKERS), _LOWEST_PRIORITY)]
    processes = [multiprocessing.get_context("spawn").Process(target=_main, args=plan, daemon=True) for plan in plans]
    for process in processes:
        process.start()
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.join()


def _main(configs: list[WorkerConfig], niceness: int) -> None:
    async def serve() -> None:
        async with AsyncExitStack() as stack:
            for config in configs:
                await stack.enter_async_context(run_worker(config))
            await asyncio.Future()

    os.nice(niceness)
    uvloop.run(serve())
