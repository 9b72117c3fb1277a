"""Holds each tenant to its limits: a request reserves what it may use, and settles by what it did.

Far from a limit, a request waits for nothing, and routers exchange notices through Redis ten times a second at most.
Near one, it posts its reservation and reads the others' in one step. Of two routers, the later one then gives way.
"""

import asyncio
import logging
import math
import secrets
import time
from collections import defaultdict
from typing import NoReturn

import msgspec

from warmroute_host.chores import keep_running
from warmroute_host.settings import TenantEntry
from warmroute_index.errors import IndexStoreError
from warmroute_index.store import IndexStore
from warmroute_proto.errors import LimitError
from warmroute_router.quotas.budgets import (
    MINUTE_SECONDS,
    SILENCE_SECONDS,
    Amounts,
    Budget,
    Notice,
    Refusal,
    Slot,
    Standing,
)
from warmroute_router.request import Prompt

logger = logging.getLogger(__name__)

_ROLL = ""
"""The board on which routers only say that they are there."""
_BEAT_SECONDS = 1.0
_CALL_SECONDS = 1.0
_TELL_SECONDS = 0.1
_SECOND_LOOK_SECONDS = 0.02
"""A caller may hear that its request has ended before Redis does."""
_OPEN_OUTPUT_TOKENS = 1024
"""Reserved for an output without a limit of its own."""

_decode_notice = msgspec.msgpack.Decoder(Notice).decode


def has_limits(entry: TenantEntry) -> bool:
    return bool(entry.requests_per_minute or entry.tokens_per_minute or entry.concurrency)


class Limiter:
    def __init__(self, store: IndexStore, processes: int) -> None:
        """It closes `store`."""
        self.budgets: defaultdict[str, Budget] = defaultdict(Budget)
        self.routers = processes
        """How many processes enforce limits, as last heard."""
        self.is_connected = True
        self._store = store
        self._processes = processes
        self._id = secrets.token_hex(8)
        self._beating: asyncio.Task[None] | None = None
        self._exchanges: dict[tuple[str, float], asyncio.Task[None]] = {}

    def start(self) -> None:
        """Call this once any tenant has a limit. Until then, nothing is sent to Redis."""
        self._beating = self._beating or asyncio.create_task(keep_running("sharing limits", self._beat_forever))

    async def aclose(self) -> None:
        if self._beating:
            self._beating.cancel()
            await asyncio.gather(self._beating, *self._exchanges.values(), return_exceptions=True)
            await self._post(_ROLL, b"", SILENCE_SECONDS)
        await self._store.close()

    async def exchange(self, account: str) -> None:
        budget = self.budgets[account]
        told = budget.taken
        notice = msgspec.msgpack.encode(budget.notice_at(time.monotonic()))
        posted = await self._post(account, notice, 2 * MINUTE_SECONDS) if self.is_connected else None
        if posted is not None:
            budget.hear(told, [(age, _decode_notice(text)) for age, text in posted], time.monotonic())

    def exchange_after(self, account: str, seconds: float) -> asyncio.Task[None]:
        """Callers that come meanwhile share it."""
        key = account, seconds
        if key not in self._exchanges:
            self._exchanges[key] = asyncio.create_task(self._exchange_after(account, seconds))
        return self._exchanges[key]

    async def _exchange_after(self, account: str, seconds: float) -> None:
        await asyncio.sleep(seconds)
        del self._exchanges[account, seconds]
        await self.exchange(account)

    async def _beat_forever(self) -> NoReturn:
        while True:
            others = await self._post(_ROLL, b"here", SILENCE_SECONDS)
            if others is not None:
                if not self.is_connected:
                    logger.warning("limits hold across routers again")
                self.is_connected = True
                self.routers = max(1 + len(others), self._processes)
                now = time.monotonic()
                in_use = [name for name, budget in self.budgets.items() if budget.is_in_use(now)]
                await asyncio.gather(*map(self.exchange, in_use))
            await asyncio.sleep(_BEAT_SECONDS)

    async def _post(self, board: str, text: bytes, kept_seconds: float) -> list[tuple[float, bytes]] | None:
        try:
            return await self._store.post_notice(board, self._id, text, kept_seconds, _CALL_SECONDS)
        except IndexStoreError as error:
            if self.is_connected:
                logger.warning("%s; this process now allows 1/%d of each tenant's limits", error, self.routers)
            self.is_connected = False
            return None


class Reservation:
    """One request's. Call `settle` on every path, whether or not anything was reserved."""

    def __init__(self, limiter: Limiter, account: str, entry: TenantEntry) -> None:
        self._limiter = limiter
        self._account = account
        self._limits = Amounts.allowed_by(entry)
        self._budget = limiter.budgets[account]
        self._slot: Slot | None = None
        self._tokens = 0

    @property
    def standing(self) -> Standing:
        now = time.monotonic()
        return Standing(self._limits, self._budget.left(self._limits, now), self._budget.seconds_until_whole(now))

    def check(self) -> None:
        """Raises LimitError if the refusal is sure already, which spares the work of reading the prompt."""
        now = time.monotonic()
        self._raise_if(self._budget.find_own_refusal(self._limits, self._budget.own_with(1, now), now))

    async def reserve(self, prompts: list[Prompt], context_tokens: int) -> None:
        """Raises LimitError."""
        limiter = self._limiter
        budget = self._budget
        self._tokens = _tokens_to_reserve(prompts, context_tokens, self._limits.tokens_per_minute)
        own = budget.own_with(self._tokens, time.monotonic())
        if refusal := self._find_refusal(own):
            if budget.is_shared and limiter.is_connected:
                await asyncio.shield(limiter.exchange_after(self._account, _SECOND_LOOK_SECONDS))
                own = budget.own_with(self._tokens, time.monotonic())
                refusal = self._find_refusal(own)
            self._raise_if(refusal)
        self._slot = budget.take(self._tokens, time.monotonic())
        if not limiter.is_connected or not budget.must_tell(self._limits, limiter.routers):
            limiter.exchange_after(self._account, _TELL_SECONDS)
            return
        await limiter.exchange(self._account)
        if refusal := self._find_refusal(own):
            self._give_back(1, self._tokens)
            self._raise_if(refusal)

    def settle(self, used_tokens: int) -> None:
        self._give_back(0, self._tokens - used_tokens)

    def _give_back(self, requests: int, tokens: int) -> None:
        slot, self._slot = self._slot, None
        if slot:
            self._budget.give_back(slot, requests, tokens, time.monotonic())
            is_urgent = requests or self._budget.must_tell(self._limits, self._limiter.routers)
            self._limiter.exchange_after(self._account, 0 if is_urgent else _TELL_SECONDS)

    def _find_refusal(self, own: Amounts) -> Refusal | None:
        if self._limiter.is_connected:
            return self._budget.find_refusal(self._limits, own, time.monotonic())
        return self._budget.find_refusal_alone(self._limits, own, self._tokens, self._limiter.routers, time.monotonic())

    def _raise_if(self, refusal: Refusal | None) -> None:
        if refusal is None:
            return
        limit = f"the {refusal.limit_name} limit of {self._account!r}, which is {refusal.limit}"
        if self._tokens > self._limits.tokens_per_minute and refusal.limit_name == "tokens_per_minute":
            raise LimitError(
                f"with {self._tokens} tokens, this request alone exceeds {limit}", refusal.limit_name, None
            )
        seconds = max(1, math.ceil(min(refusal.seconds, MINUTE_SECONDS + 1)))
        raise LimitError(f"this request would exceed {limit}; try again in {seconds} s", refusal.limit_name, seconds)


def _tokens_to_reserve(prompts: list[Prompt], context_tokens: int, limit_tokens: float) -> int:
    """`max_tokens` is only a bound, so it alone never makes a request too large for the limit."""
    prompt_tokens = 0
    output_tokens = 0
    for prompt in prompts:
        most_tokens = prompt.sampling.max_tokens
        is_open = prompt.tokens + most_tokens >= context_tokens
        prompt_tokens += prompt.tokens
        output_tokens += prompt.samples * (min(most_tokens, _OPEN_OUTPUT_TOKENS) if is_open else most_tokens)
    return max(prompt_tokens, int(min(prompt_tokens + output_tokens, limit_tokens)))
