"""The output of a request that runs as prompts: the workers' streams merge here, and wait for the caller."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any, TypeVar

from warmroute_proto.errors import EngineError, ServingError, SlowReaderError
from warmroute_proto.link.jobs import Delta, Update
from warmroute_proto.replies import Choice, Generation, GenerationChunk, Usage
from warmroute_router.loop_budget import spare_the_loop
from warmroute_router.output.choices import ChoiceBuilder, PromptOutput
from warmroute_router.output.delivery import CannotResume, Delivery, Remainder
from warmroute_router.output.interface import Accounts
from warmroute_router.output.usage import add_to_totals, sum_usage
from warmroute_router.placement.offers import Offer
from warmroute_router.request import Prompt
from warmroute_router.text.tokenizer import TextTokenizer
from warmroute_servers.usage import ServerUsage

logger = logging.getLogger(__name__)

MAX_UNREAD_TOKENS = 2**18
"""How far a stream's reader may fall behind, top logprobs included. A worker never waits for one caller."""

_INLINE_ENTRIES = 4096
"""Building more tokens and logprobs than this at once would hold up other streams, so a thread does it."""

_Result = TypeVar("_Result")
Shortcut = Callable[[Choice], bool]
"""Takes a piece without waiting, and says whether it could take another."""

_SampleKey = tuple[int, int]
"""The numbers of a prompt and of one of its samples."""


class Reply:
    """Read it once: by `chunks` if it `is_streamed`, else by `whole`. Both raise the request's ServingError."""

    def __init__(
        self,
        prompts: list[Prompt],
        tokenizer: TextTokenizer,
        accounts: Accounts,
        *,
        is_streamed: bool,
        may_be_refused: bool,
    ) -> None:
        self._accounts = accounts
        self._is_streamed = is_streamed
        self._may_be_refused = may_be_refused
        self._deliveries = [Delivery(prompt) for prompt in prompts]
        self._silent_prompts = set(range(len(prompts)))
        self.prompts = [PromptOutput(prompt, tokenizer) for prompt in prompts]
        self._builders = {
            (number, sample): ChoiceBuilder(output, number, sample)
            for number, output in enumerate(self.prompts)
            for sample in range(output.prompt.samples)
        }
        self._is_large = False
        self._unread: dict[_SampleKey, list[Delta]] = {}
        self._unread_tokens = 0
        self._outcome: Usage | ServingError | None = None
        self._news = asyncio.Event()
        self._shortcut: Shortcut | None = None  # Set only while the reader waits, with nothing unread.

    def begin(self, prompt_index: int, offer: Offer) -> None:
        self._deliveries[prompt_index].begin(offer)

    def note_prefill(self, usage: ServerUsage) -> None:
        """The decoder repeats the hit, and these replies count no cache writes."""

    def correct_offer(self, offer: Offer) -> None:
        raise AssertionError("a prompt that is not forwarded runs where it was sent")

    def take(self, prompt_index: int, update: Update) -> bool:
        delivery = self._deliveries[prompt_index]
        if update.count and delivery.report(update.count):
            self._add_to_totals(delivery)
        is_finished = delivery.take(update)
        if update.prompt_scores:
            self.prompts[prompt_index].scores += update.prompt_scores
        if update.prompt_logprobs:
            self.prompts[prompt_index].server_logprobs = update.prompt_logprobs
        if update.deltas:
            self._accounts.trace.note_output(prompt_index)
            if self._silent_prompts:
                self._note_started(prompt_index)
        for delta in update.deltas:
            builder = self._builders[prompt_index, delta.sample]
            if self._shortcut is None or builder.has_logprobs:
                self._add(prompt_index, delta)
                continue
            try:
                if not self._shortcut(builder.build_one(delta)):
                    self._wake_reader()
            except Exception:  # This runs on the worker's link, which must outlive any one request.
                logger.exception("a piece of output could not be sent")
                raise EngineError("the router failed; see its log") from None
        return is_finished

    def pass_on(self, piece: bytes) -> bool:
        return False

    def remainder(self, prompt_index: int) -> Remainder | CannotResume:
        return self._deliveries[prompt_index].remainder()

    def end(self, error: ServingError | None) -> None:
        self._outcome = error or _usage_of(self._deliveries)
        self._wake_reader()

    def close(self) -> Usage:
        """The usage is that of the prompts that a worker had started on. The totals get just what the record does."""
        is_cut_off = self._outcome is None
        started = [delivery for delivery in self._deliveries if delivery.has_started(is_cut_off=is_cut_off)]
        is_whole = len(started) == len(self._deliveries)
        usage = self._outcome if isinstance(self._outcome, Usage) and is_whole else _usage_of(started)
        for delivery in started:
            self._accounts.trace.saved_seconds += delivery.saved_seconds
            if not delivery.is_reported:
                self._add_to_totals(delivery)
        if len(self._deliveries) > 1:
            self._accounts.totals["cached_tokens"] += usage.cached_tokens or 0
        return usage

    def _add_to_totals(self, delivery: Delivery) -> None:
        """The cached tokens of several prompts wait for the end, since one unknown count leaves their sum unknown."""
        add_to_totals(self._accounts.totals, delivery.usage, has_cached=len(self._deliveries) == 1)

    def _note_started(self, prompt_index: int) -> None:
        self._silent_prompts.discard(prompt_index)
        if not self._silent_prompts:
            self._accounts.permit.leave()

    def _add(self, prompt_index: int, delta: Delta) -> None:
        self._unread.setdefault((prompt_index, delta.sample), []).append(delta)
        self._unread_tokens += len(delta.token_ids)
        if delta.scores:
            self._unread_tokens += sum(len(score.top) for score in delta.scores)
        if self._is_streamed:
            self._wake_reader()
            if self._unread_tokens > MAX_UNREAD_TOKENS:
                self._unread = {}  # The reader may never come back for it.
                raise SlowReaderError(f"more than {MAX_UNREAD_TOKENS} tokens of the stream were left unread")

    def _wake_reader(self) -> None:
        self._shortcut = None
        self._news.set()

    async def until_accepted(self, patience_seconds: float) -> None:
        """An outside server may yet refuse what the router has let pass. With those, wait for the first output."""
        if self._may_be_refused:
            with suppress(TimeoutError):
                async with asyncio.timeout(patience_seconds):
                    await self._news.wait()
        self._raise_if_failed()

    async def whole(self) -> Generation:
        await self._news.wait()
        usage = self._usage()
        return Generation(await self._take(), usage)

    async def chunks(self, shortcut: Shortcut | None = None) -> AsyncIterator[GenerationChunk]:
        """While the reader waits, small pieces go to `shortcut` instead, which saves waking a task for each token.

        Once that returns False, the next chunk comes at once, even if it is empty.
        """
        while self._unread or self._outcome is None:
            if not self._unread:
                self._news.clear()
                self._shortcut = shortcut
                await self._news.wait()
            if self._unread or self._outcome is None:
                yield GenerationChunk(await self._take(), None)
        yield GenerationChunk([], self._usage())

    async def render(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """Call a function of the choices that were last read, on a thread if they are large."""
        return await _on_thread(function, *arguments) if self._is_large else function(*arguments)

    async def _take(self) -> list[Choice]:
        unread = self._unread
        self._unread = {}
        self._unread_tokens = 0
        entries = 0
        for key, deltas in unread.items():
            entries += self._builders[key].count_entries(deltas)
        self._is_large = entries > _INLINE_ENTRIES
        return await _on_thread(self._build, unread) if self._is_large else self._build(unread)

    def _build(self, unread: dict[_SampleKey, list[Delta]]) -> list[Choice]:
        return [self._builders[key].build(unread[key]) for key in sorted(unread)]

    def _raise_if_failed(self) -> None:
        if isinstance(self._outcome, ServingError):
            raise self._outcome

    def _usage(self) -> Usage:
        self._raise_if_failed()
        assert isinstance(self._outcome, Usage)
        return self._outcome


async def _on_thread(function: Callable[..., _Result], *arguments: Any) -> _Result:
    return await spare_the_loop(lambda: function(*arguments), is_small=False)


def _usage_of(deliveries: list[Delivery]) -> Usage:
    completion_tokens = sum([delivery.completion_tokens for delivery in deliveries])
    return sum_usage([delivery.usage for delivery in deliveries], completion_tokens)
