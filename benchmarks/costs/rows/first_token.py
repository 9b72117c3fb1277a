"""The time that a router adds to a warm turn's first token.

A stand-in works on such a turn for much longer than a router should, and its time varies by more. So each stand-in
says how long it had each request, and that is taken off the caller's wait. What is left is the time in *transit*:

    caller sends ---> server has the last byte ......... server writes the first token ---> caller has it
                 ^^^^                                                                  ^^^^

A router adds its percentile of that, less the same percentile of direct calls. One turn is under way at a time, and
the three contenders alternate with every turn. Ours has four servers to itself. Otherwise its mirrors would take in
the others' KV events just as their first tokens pass, and slow them down.
"""

import asyncio
import random
import statistics
from collections.abc import Callable, Sequence

from rig import verdict

from costs.apis import Api
from costs.conversations import RUN_TURNS, write_agent
from costs.replies import Stream, check
from costs.rounds import p99
from costs.rows.turns import STEP_SECONDS, Talk, TokenizingCheck, check_warm_turns
from costs.stage import Stage

_TARGET = 1.5
_DIRECT = "direct"
_CONVERSATIONS = 2
_RUNS_PER_ROUND = 10
_PAUSE_SECONDS = 0.002
"""For the last contender's trailing work."""
_PERCENTILES: dict[str, Callable[[Sequence[float]], float]] = {"p50": statistics.median, "p99": p99}


async def measure_first_token(api: Api, stage: Stage) -> list[bool]:
    await stage.start_servers(STEP_SECONDS)
    ours = await stage.start_ours()
    await stage.twin.start_servers(STEP_SECONDS)
    peer = await stage.twin.start_peer("cache_aware")
    urls = {ours.name: ours.url, peer.name: peer.url, _DIRECT: stage.twin.servers[0].url}
    tokenizing = TokenizingCheck(stage, ours)
    await tokenizing.start()
    streams = await _alternate(stage, api, urls)
    server_seconds = await _server_seconds(stage) | await _server_seconds(stage.twin)
    transits = {}
    for name, each in streams.items():
        check_warm_turns(name, [stream.counts for stream in each])
        transits[name] = _transit_seconds(each, server_seconds)
    await tokenizing.finish(len(streams[ours.name]))

    met = []
    for label, percentile in _PERCENTILES.items():
        direct = percentile(transits[_DIRECT])
        by_us = percentile(transits[ours.name]) - direct
        by_peer = percentile(transits[peer.name]) - direct
        added = f"{ours.name} adds {by_us * 1e3:.2f} ms, and {peer.name} {by_peer * 1e3:.2f} ms"
        print(f"  {label}: {direct * 1e3:.2f} ms in transit directly; {added}")
        check(by_peer > 0, f"the machine's noise drowns the {label}")
        title = f"Time added to a first token on {api.name}, {label}, against vllm-router"
        met.append(verdict(title, [by_us / by_peer], _TARGET))
    return met


async def _alternate(stage: Stage, api: Api, urls: dict[str, str]) -> dict[str, list[Stream]]:
    """The first run of each conversation only warms up."""
    agent = write_agent(stage.settings.texts)
    casts = [{name: Talk(stage, api, agent, url) for name, url in urls.items()} for _ in range(_CONVERSATIONS)]
    streams: dict[str, list[Stream]] = {name: [] for name in urls}
    rng = random.Random(0)
    for run in range(_CONVERSATIONS + stage.settings.rounds * _RUNS_PER_ROUND):
        talks = casts[run % _CONVERSATIONS]
        bodies = {name: await talk.rewind() for name, talk in talks.items()}
        for turn in range(RUN_TURNS):
            for name in rng.sample(list(talks), len(talks)):
                await asyncio.sleep(_PAUSE_SECONDS)
                streams[name].append(await talks[name].send(bodies[name][turn]))
    return {name: each[_CONVERSATIONS * RUN_TURNS :] for name, each in streams.items()}


async def _server_seconds(stage: Stage) -> dict[str, float]:
    seconds: dict[str, float] = {}
    for server in stage.servers:
        seconds |= await stage.caller(server.url).get("/stand_in/first_token_seconds")
    return seconds


def _transit_seconds(streams: list[Stream], server_seconds: dict[str, float]) -> list[float]:
    check(all(stream.reply_id in server_seconds for stream in streams), "no server knows one of the replies")
    spoken = [stream for stream in streams if stream.token_moments]  # A reply may be just the end token.
    check(len(spoken) >= 0.99 * len(streams), "replies came without tokens")
    return [stream.token_moments[0] - stream.sent_at - server_seconds[stream.reply_id] for stream in spoken]
