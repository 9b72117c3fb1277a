"""The token counts that an outside server reports."""

from typing import Annotated

import msgspec

_Tokens = Annotated[int, msgspec.Meta(ge=0, lt=2**30)]


class _Details(msgspec.Struct):
    cached_tokens: _Tokens | None = None
    created_cache_tokens: _Tokens | None = None
    cache_write_tokens: _Tokens | None = None


class ServerUsage(msgspec.Struct):
    """The `usage` of a reply. Completions, Responses and Messages each fill their own set of these fields."""

    prompt_tokens: _Tokens | None = None
    prompt_tokens_details: _Details | None = None
    input_tokens: _Tokens = 0
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: _Tokens | None = None
    cache_creation_input_tokens: _Tokens | None = None
    completion_tokens: _Tokens | None = None
    output_tokens: _Tokens | None = None

    @property
    def all_prompt_tokens(self) -> int:
        """The prompt's length. Anthropic's `input_tokens` leaves out what the cache gave or took."""
        cache_tokens = (self.cache_read_input_tokens or 0) + (self.cache_creation_input_tokens or 0)
        return self.prompt_tokens or self.input_tokens + cache_tokens

    @property
    def cached_tokens(self) -> int | None:
        details = self.prompt_tokens_details or self.input_tokens_details
        return details.cached_tokens if details else self.cache_read_input_tokens

    @property
    def written_tokens(self) -> int | None:
        """Those that the prompt added to the cache."""
        if self.prompt_tokens_details:
            return self.prompt_tokens_details.created_cache_tokens
        if self.input_tokens_details:
            return self.input_tokens_details.cache_write_tokens
        return self.cache_creation_input_tokens
