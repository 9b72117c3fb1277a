"""Many stand-in servers in one process. Its arguments are how many run each model, and the models' folders.

It prints their URLs on one line. A server's model is named for its folder.
"""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from pathlib import Path
from unittest.mock import patch

import uvloop

from costs.model import CONTEXT_TOKENS
from warmroute.lab.stand_in.server import StandInConfig, run_stand_in
from warmroute_host.checkpoint import Checkpoint
from warmroute_host.garbage import make_collections_brief
from warmroute_host.open_files import raise_file_limit
from warmroute_proto.link.jobs import Speeds
from warmroute_workers import loading
from warmroute_workers.config import EngineConfig

_SPEEDS = Speeds(step_seconds=0.002, prefill_token_seconds=0, prefill_pair_seconds=0, decode_context_seconds=0)
_CACHE_TOKENS = 12 * CONTEXT_TOKENS
_BUCKET = 'vllm:request_generation_tokens_bucket{{engine="0",le="{}.0",model_name="some/model"}} 1234.0\n'
_OTHER_METRICS = "".join(map(_BUCKET.format, range(650)))
"""With these, the page is as long as real vLLM's."""


async def serve(count: int, folders: list[str]) -> None:
    # Each steps on a thread. With asyncio's usual few, a large fleet's servers would take turns, and be slower.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(count * len(folders)))
    tokenizer = Checkpoint.open(folders[0]).load_tokenizer()
    async with AsyncExitStack() as stack:
        # A copy for each would not fit in memory.
        stack.enter_context(patch.object(Checkpoint, "load_tokenizer", lambda _: tokenizer))
        stack.enter_context(patch.object(loading, "tokenizer_digest", lambda _: ""))
        urls = []
        for folder in folders:
            engine = EngineConfig(folder, simulated=True, speeds=_SPEEDS, cache_tokens=_CACHE_TOKENS)
            config = StandInConfig(engine, (Path(folder).name,), remembers_text=True, other_metrics=_OTHER_METRICS)
            urls += [(await stack.enter_async_context(run_stand_in(config))).url for _ in range(count)]
        make_collections_brief()
        print(*urls, flush=True)
        await asyncio.Future()


if __name__ == "__main__":
    raise_file_limit()
    uvloop.run(serve(int(sys.argv[1]), sys.argv[2:]))
