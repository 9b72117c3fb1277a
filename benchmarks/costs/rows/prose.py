"""CPU time for a warm text or chat of 8,192 tokens, against tokenizing it once. Each ends in words of its own."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from rig import verdict

from costs.apis import CHAT, COMPLETIONS, Api, one_token_body
from costs.callers import Caller
from costs.replies import Counts, check
from costs.rounds import Cost, Meter, ratios, take_turns
from costs.rows.ids import IN_FLIGHT, PROMPT_TOKENS, STEP_SECONDS
from costs.stage import Contender, Stage

_TARGET = 0.15
_REPEATS = 8
_MESSAGES = 20


async def measure_prose(stage: Stage) -> list[bool]:
    await stage.start_servers(STEP_SECONDS)
    ours = await stage.start_ours()
    texts = [stage.settings.texts.prose(PROMPT_TOKENS) for _ in range(IN_FLIGHT)]
    send = partial(_send_round, stage, ours, [stage.caller(ours.url) for _ in texts], texts)
    rounds = {
        f"{ours.name}, text": partial(send, COMPLETIONS, _text_body),
        "one full tokenization": partial(_tokenize, stage, texts),
        f"{ours.name}, chat": partial(send, CHAT, _chat_body),
    }
    text, tokenizing, chat = await take_turns(stage.settings.rounds, rounds, "prompt")
    return [
        verdict("CPU per warm text prompt, against a tokenization", ratios(text, tokenizing), _TARGET),
        verdict("CPU per warm chat turn, against a tokenization", ratios(chat, tokenizing), _TARGET),
    ]


async def _send_round(
    stage: Stage, ours: Contender, callers: list[Caller], texts: list[str], api: Api, write: Callable[[str, str], bytes]
) -> Cost:
    async def ask(caller: Caller, text: str) -> Counts:
        return await caller.post(api, write(text, f" What does line {stage.settings.texts.label()[:9]} say?"))

    async def keep_asking(caller: Caller, text: str) -> list[Counts]:
        return [await ask(caller, text) for _ in range(_REPEATS)]

    await asyncio.gather(*map(ask, callers, texts))
    meter = Meter(ours)
    async with meter.whole_work():
        by_caller = await asyncio.gather(*map(keep_asking, callers, texts))
    replies = [reply for each in by_caller for reply in each]
    cached_share = sum(reply.cached_tokens for reply in replies) / sum(reply.prompt_tokens for reply in replies)
    check(cached_share > 0.8, f"only {cached_share:.0%} of the tokens were cached")
    return meter.cost_of_each(len(replies))


async def _tokenize(stage: Stage, texts: list[str]) -> Cost:
    started = time.thread_time()
    for text in texts:
        stage.settings.texts.tokenizer.encode(text)
    return Cost({"tokenizer": (time.thread_time() - started) / len(texts)})


def _text_body(text: str, question: str) -> bytes:
    return one_token_body(prompt=text + question)


def _chat_body(text: str, question: str) -> bytes:
    size = len(text) // _MESSAGES
    contents = [text[number * size : (number + 1) * size] for number in range(_MESSAGES)] + [question]
    roles = ("user", "assistant")
    return one_token_body(messages=[{"role": roles[at % 2], "content": each} for at, each in enumerate(contents)])
