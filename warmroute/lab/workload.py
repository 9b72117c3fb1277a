"""A made-up trace, for when there is no real one: coding agents with long contexts, among short chats."""

import itertools
import random
from collections.abc import Iterator

from warmroute.lab.trace import MOONCAKE_BLOCK_TOKENS, Row, TrafficTrace

_SECONDS = 400
_AGENTS, _CHATS = 44, 150
_SYSTEM_PROMPTS = 4
_LONGEST_PROMPT_TOKENS = 120_000


def generate_trace(seed: int) -> TrafficTrace:
    rng = random.Random(seed)
    ids = itertools.count()
    system_prompts = [list(itertools.islice(ids, 4)) for _ in range(_SYSTEM_PROMPTS)]
    rows: list[Row] = []
    for _ in range(_AGENTS):
        rows += _converse(rng, ids, rng.choice(system_prompts), opening_tokens=40_000, turns=rng.randint(10, 30))
    for _ in range(_CHATS):
        rows += _converse(rng, ids, rng.choice(system_prompts), opening_tokens=3_000, turns=rng.randint(1, 4))
    return TrafficTrace("a generated workload", rows)


def _converse(
    rng: random.Random, ids: Iterator[int], system_prompt: list[int], *, opening_tokens: int, turns: int
) -> Iterator[Row]:
    seconds = rng.uniform(0, _SECONDS)
    blocks = list(system_prompt)
    tokens = len(blocks) * MOONCAKE_BLOCK_TOKENS + int(opening_tokens * rng.uniform(0.2, 1.8))
    for _ in range(turns):
        if tokens > _LONGEST_PROMPT_TOKENS:
            return
        blocks += itertools.islice(ids, tokens // MOONCAKE_BLOCK_TOKENS - len(blocks))
        output_tokens = 20 + int(rng.expovariate(1 / 300))
        yield Row(round(seconds * 1000), tokens, output_tokens, tuple(blocks))
        seconds += output_tokens / 50 + rng.expovariate(1 / 5)
        tokens += output_tokens + int(rng.expovariate(1 / 1500))
