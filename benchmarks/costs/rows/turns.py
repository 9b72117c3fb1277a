"""CPU time for a warm turn of a coding agent, with eight conversations going at once."""

import asyncio
import statistics
from collections.abc import Sequence

from rig import verdict

from costs.apis import Api
from costs.conversations import MEAN_TOKENS, Agent, Conversation, write_agent
from costs.replies import Counts, Stream, check
from costs.rounds import Cost, Meter, ratios, take_turns
from costs.stage import Contender, Stage

STEP_SECONDS = 0.002
REPLY_TOKENS = 2
"""Further chunks have rows of their own."""
_TARGET = 1.5
_CONVERSATIONS = 8
_SIZE_TOLERANCE = 0.03
_LEAST_CACHED_SHARE = 0.85
_MOST_UNTOKENIZED_SHARE = 0.05


class Talk:
    """One conversation, and the caller that holds it."""

    def __init__(self, stage: Stage, api: Api, agent: Agent, url: str) -> None:
        self._caller = stage.caller(url)
        self._api = api
        self._conversation = Conversation(agent, stage.settings.texts, stage.settings.step_tokens)

    async def rewind(self) -> list[bytes]:
        """Sends the opening, which is not to be measured. Returns the bodies of the turns that follow it."""
        await self.send(self._api.take_turn(self._conversation.opening(), REPLY_TOKENS))
        return [self._api.take_turn(turn, REPLY_TOKENS) for turn in self._conversation.next_run()]

    async def send(self, body: bytes) -> Stream:
        return await self._caller.stream(Stream(self._api), body)


class TokenizingCheck:
    """Our router stops tokenizing if it seems to render unlike its servers. That is less work than a row stands for."""

    def __init__(self, stage: Stage, contender: Contender) -> None:
        self._contender = contender
        self._caller = stage.caller(contender.url)
        self._before = 0

    async def start(self) -> None:
        self._before = await self._untokenized_turns()

    async def finish(self, turns: int) -> None:
        count = await self._untokenized_turns() - self._before
        problem = f"{self._contender.name} placed {count} turns without their token ids"
        check(count <= _MOST_UNTOKENIZED_SHARE * turns, f"{problem}; on a busy machine, late events can cause that")

    async def _untokenized_turns(self) -> int:
        if not self._contender.is_ours:
            return 0
        status = await self._caller.get("/status")
        return int(status["totals"]["placed_by_messages"])


class TurnLoad:
    """Each contender has conversations of its own, so that what is new to it is new to the servers too."""

    def __init__(self, stage: Stage, api: Api, agent: Agent, contender: Contender) -> None:
        self._contender = contender
        self._talks = [Talk(stage, api, agent, contender.url) for _ in range(_CONVERSATIONS)]
        self._tokenizing = TokenizingCheck(stage, contender)
        self._counts_by_round: list[list[Counts]] = []

    async def run_round(self) -> Cost:
        meter = Meter(self._contender)
        await meter.settle()
        if len(self._counts_by_round) == 1:
            await self._tokenizing.start()
        runs = await asyncio.gather(*(talk.rewind() for talk in self._talks))
        async with meter.whole_work():
            replies = await asyncio.gather(*map(_send_in_order, self._talks, runs))
        streams = [stream for run in replies for stream in run]
        self._counts_by_round.append([stream.counts for stream in streams])
        return meter.cost_of_each(len(streams))

    async def check_work(self) -> None:
        """Of all rounds but the first, which warms up."""
        turns = [counts for each in self._counts_by_round[1:] for counts in each]
        check_warm_turns(self._contender.name, turns)
        await self._tokenizing.finish(len(turns))


async def measure_turns(api: Api, stage: Stage) -> list[bool]:
    await stage.start_servers(STEP_SECONDS)
    costs = await compare_turns(stage, api, [await stage.start_ours(), await stage.start_peer("cache_aware")])
    return [verdict(f"CPU per warm agent turn on {api.name}, against vllm-router", ratios(*costs), _TARGET)]


async def compare_turns(stage: Stage, api: Api, contenders: Sequence[Contender]) -> list[list[Cost]]:
    agent = write_agent(stage.settings.texts)
    loads = {each.name: TurnLoad(stage, api, agent, each) for each in contenders}
    costs = await take_turns(stage.settings.rounds, {name: load.run_round for name, load in loads.items()}, "turn")
    for load in loads.values():
        await load.check_work()
    return costs


def check_warm_turns(name: str, turns: Sequence[Counts]) -> None:
    tokens = statistics.mean(turn.prompt_tokens for turn in turns)
    cached_tokens = statistics.mean(turn.cached_tokens for turn in turns)
    print(f"  {name}: {len(turns)} turns of {tokens:,.0f} tokens on average, {tokens - cached_tokens:,.0f} not cached")
    check(abs(tokens / MEAN_TOKENS - 1) < _SIZE_TOLERANCE, f"turns should average {MEAN_TOKENS:,} tokens")
    check(cached_tokens >= _LEAST_CACHED_SHARE * tokens, f"the turns of {name} were not warm")


async def _send_in_order(talk: Talk, bodies: list[bytes]) -> list[Stream]:
    return [await talk.send(body) for body in bodies]
