"""The p99 gap between the tokens of 64 streams while a new text of 131,072 tokens arrives, against the usual."""

import asyncio
import statistics
import time
from itertools import pairwise

from rig import verdict

from costs.apis import COMPLETIONS, one_token_body
from costs.callers import Caller
from costs.replies import Stream, check
from costs.rounds import p99
from costs.rows.chunks import STEP_SECONDS, STREAMS
from costs.stage import Stage

_TARGET = 2.0
_HUGE_TOKENS = 131_072
_STREAM_TOKENS = 160
_OPENING_SECONDS = 0.5
_CALM_SECONDS = 1.0
_MOST_USUAL_STEPS = 3


async def measure_gaps(stage: Stage) -> list[bool]:
    await stage.start_servers(STEP_SECONDS)
    ours = await stage.start_ours()
    intruder, *callers = [stage.caller(ours.url) for _ in range(1 + STREAMS)]
    rounds = [await _disturb(stage, intruder, callers) for _ in range(stage.settings.rounds)]
    usual, disturbed = map(statistics.median, zip(*rounds, strict=True))
    print(f"  p99 gap: {disturbed * 1e3:.1f} ms, and usually {usual * 1e3:.1f} ms")
    check(usual < _MOST_USUAL_STEPS * STEP_SECONDS, "the streams stutter even without the huge text")
    ratios = [disturbed / usual for usual, disturbed in rounds]
    return [verdict("p99 gap while a huge text arrives, against the usual", ratios, _TARGET)]


async def _disturb(stage: Stage, intruder: Caller, callers: list[Caller]) -> tuple[float, float]:
    """The usual p99, and that of the gaps that overlap the time from the huge text's first byte to its reply."""
    texts = stage.settings.texts
    huge = one_token_body(prompt=texts.prose(_HUGE_TOKENS))
    bodies = [COMPLETIONS.ask(texts.label(), _STREAM_TOKENS) for _ in callers]
    running = asyncio.gather(*map(Caller.stream, callers, [Stream(COMPLETIONS) for _ in callers], bodies))
    await asyncio.sleep(_OPENING_SECONDS)
    calm_from = time.perf_counter()
    await asyncio.sleep(_CALM_SECONDS)
    sent_at = time.perf_counter()
    counts = await intruder.post(COMPLETIONS, huge)
    answered_at = time.perf_counter()
    gaps = [gap for stream in await running for gap in pairwise(stream.token_moments)]
    check(counts.prompt_tokens - counts.cached_tokens > 0.95 * _HUGE_TOKENS, f"the huge text came to {counts}")
    usual = [end - start for start, end in gaps if calm_from < start and end < sent_at]
    disturbed = [end - start for start, end in gaps if end > sent_at and start < answered_at]
    return p99(usual), p99(disturbed)
