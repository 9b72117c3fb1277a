"""What a forwarded request used, whether its server said so or was cut short."""

from warmroute_proto.replies import PromptUsage, Usage
from warmroute_proto.token_ids import count_ids
from warmroute_router.output.interface import Accounts
from warmroute_router.output.streams.resuming import Sequel
from warmroute_router.output.streams.stream import Resumption
from warmroute_router.output.usage import add_to_totals, sum_usage
from warmroute_router.placement.offers import Offer
from warmroute_router.request import ForwardedPrompt
from warmroute_servers.usage import ServerUsage


class Bill:
    def __init__(self, forwarded: ForwardedPrompt) -> None:
        self._forwarded = forwarded
        self._offer: Offer | None = None  # That of the server which is billed for.
        self._resumption: Resumption | None = None
        self._is_estimate = False

    def start_on(self, offer: Offer) -> None:
        """A server has taken the request. One that only carries a reply on does not count."""
        if self._resumption is None:
            self._offer = offer

    def void(self) -> None:
        """The server has refused the request after all."""
        self._offer = None

    def carry_over(self, sequel: Sequel, reported: ServerUsage | None) -> Resumption:
        """Fix the prompt's counts as they were on the first server.

        Up to 0.34, vLLM tells its cached count only at a reply's end. An exact prediction then stands in for it.
        """
        assert self._offer is not None
        cached_tokens = reported.cached_tokens if reported else None
        self._is_estimate |= sequel.is_tokenized_again or cached_tokens is None
        if self._resumption:
            cached_tokens = self._resumption.cached_tokens
        elif cached_tokens is None and self._is_predicted_exactly(self._offer, sequel.prompt_tokens):
            cached_tokens = self._offer.known_tokens
        block_tokens = self._offer.worker.member.layout.scheduler_block_tokens
        created_tokens = max(0, sequel.prompt_tokens // block_tokens * block_tokens - (cached_tokens or 0))
        self._resumption = Resumption(
            sequel.prompt_tokens, cached_tokens, created_tokens, sequel.output, sequel.is_spent
        )
        return self._resumption

    def as_served(self, usage: ServerUsage) -> PromptUsage:
        assert self._offer is not None
        cached_tokens = usage.cached_tokens
        if self._resumption and self._resumption.cached_tokens is None:
            cached_tokens = None
        elif usage.input_tokens and self._offer.worker.member.omits_zero_hits:
            cached_tokens = cached_tokens or 0
        return self._prompt_usage(usage.all_prompt_tokens, cached_tokens)

    def settle(self, usage: ServerUsage, accounts: Accounts) -> Usage:
        if not self._has_run:
            return sum_usage([], 0)
        return self._enter(self.as_served(usage), usage.completion_tokens or usage.output_tokens or 0, accounts)

    def estimate(self, reported: ServerUsage | None, output_tokens: int, accounts: Accounts) -> Usage:
        """`reported` is what the server had said of the prompt."""
        if not self._has_run:
            return sum_usage([], 0)
        self._is_estimate = True
        if self._resumption:
            used = self._prompt_usage(self._resumption.prompt_tokens, self._resumption.cached_tokens)
        elif reported and reported.all_prompt_tokens:
            used = self.as_served(reported)
        else:
            used = self._prompt_usage(self._own_count(), None)
        return self._enter(used, output_tokens, accounts)

    @property
    def _has_run(self) -> bool:
        """Without `max_tokens`, the route runs no prompt."""
        return self._offer is not None and bool(self._forwarded.prompt.sampling.max_tokens)

    def _is_predicted_exactly(self, offer: Offer, prompt_tokens: int) -> bool:
        is_same_prompt = not self._forwarded.is_placed_by_messages and prompt_tokens == self._forwarded.prompt.tokens
        return is_same_prompt and offer.worker.member.follows_events and not offer.guessed_tokens and not offer.peer

    def _own_count(self) -> int:
        prompt = self._forwarded.prompt
        assert prompt.forward is not None
        rendered_tokens = count_ids(prompt.forward.rendered_ids(prompt.token_ids))
        return rendered_tokens or max(prompt.tokens, 1)

    def _prompt_usage(self, tokens: int, cached_tokens: int | None) -> PromptUsage:
        assert self._offer is not None
        return PromptUsage(tokens, cached_tokens, min(self._offer.known_tokens, tokens), self._offer.worker.member.name)

    def _enter(self, used: PromptUsage, output_tokens: int, accounts: Accounts) -> Usage:
        assert self._offer is not None
        add_to_totals(accounts.totals, used, by_messages=self._forwarded.is_placed_by_messages)
        accounts.trace.is_estimate |= self._is_estimate
        accounts.trace.saved_seconds = self._offer.worker.prefill_seconds(used.cached_tokens or 0)
        return sum_usage([used], output_tokens)
