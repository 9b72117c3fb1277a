"""CPU time for a chunk of one token, among 64 streams.

It is counted only while all the streams run, so that opening and closing them is no part of it.
"""

import asyncio
import statistics
import time
from functools import partial

from rig import verdict

from costs.apis import COMPLETIONS, Api
from costs.callers import Caller
from costs.replies import Stream, check
from costs.rounds import Cost, Meter, ratios, take_turns
from costs.stage import Contender, Stage

STREAMS = 64
STEP_SECONDS = 0.02
_TARGET = 1.1
_COMPLETIONS_TARGET = 1.25
_STREAM_TOKENS = 70
_WINDOW_SECONDS = 0.9
_LEAST_CHUNKS_PER_TOKEN = 0.9
"""A token that ends inside a character has no chunk of its own."""


async def measure_chunks(api: Api, stage: Stage) -> list[bool]:
    await stage.start_servers(STEP_SECONDS)
    contenders = [await stage.start_ours(), await stage.start_peer("cache_aware")]
    rounds = {
        each.name: partial(_stream_once, stage, api, each, [stage.caller(each.url) for _ in range(STREAMS)])
        for each in contenders
    }
    ours, theirs = await take_turns(stage.settings.rounds, rounds, "chunk")
    streams = STEP_SECONDS / statistics.median(cost.seconds for cost in ours)
    print(f"  at {1 / STEP_SECONDS:.0f} tokens a second, that makes {streams:,.0f} streams on a core for warmroute")
    target = _COMPLETIONS_TARGET if api is COMPLETIONS else _TARGET
    return [verdict(f"CPU per chunk of {api.name}, against vllm-router", ratios(ours, theirs), target)]


async def _stream_once(stage: Stage, api: Api, contender: Contender, callers: list[Caller]) -> Cost:
    meter = Meter(contender)
    streams = [Stream(api) for _ in callers]
    bodies = [api.ask(stage.settings.texts.label(), _STREAM_TOKENS) for _ in callers]
    running = asyncio.gather(*map(Caller.stream, callers, streams, bodies))
    while not running.done() and not all(len(stream.pieces) > 1 for stream in streams):
        await asyncio.wait([running], timeout=STEP_SECONDS)
    meter.start()
    started_at = time.perf_counter()
    await asyncio.sleep(_WINDOW_SECONDS)
    meter.stop()
    stopped_at = time.perf_counter()
    await running

    moments = [moment for stream in streams for moment in stream.token_moments]
    tokens = len(streams) * _STREAM_TOKENS
    check(len(moments) >= _LEAST_CHUNKS_PER_TOKEN * tokens, f"{len(moments)} chunks came for {tokens} tokens")
    chunks = sum(started_at < moment <= stopped_at for moment in moments)
    check(chunks > len(moments) / 10, f"only {chunks} of {len(moments)} chunks came while all streams ran")
    return meter.cost_of_each(chunks)
