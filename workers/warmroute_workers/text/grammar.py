"""Holds a sample to a grammar, with llguidance.

A grammar's faults, at compile time or later, are the caller's: they are raised as InvalidRequestError.

Where the output so far is a whole sentence of the grammar, EOS and the stop tokens may be drawn, and end it.
Anywhere else they are tokens like any other: drawn only if the grammar asks for them, and ending nothing.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from warmroute_proto.errors import InvalidRequestError, one_line

_CACHED_GRAMMARS = 32
_MESSAGE_CHARACTERS = 500
_STAND_IN_EOS = "<|warmroute_end_of_grammar|>"


class Grammar:
    """One sample's place in its grammar."""

    def __init__(self, matcher: LLMatcher, end_token_ids: Iterable[int], drawable: int) -> None:
        """Masks are integers here, with a bit for each token id. `drawable` has those that the model can give."""
        self._matcher = matcher
        self._drawable = drawable
        self._ends = sum(1 << token for token in set(end_token_ids) if token < drawable.bit_length())

    def is_ended_by(self, token_id: int) -> bool:
        return bool(self._ends >> token_id & 1) and self._matcher.is_accepting()

    def advance(self, token_ids: Sequence[int]) -> bytes | None:
        """Take tokens, and return a little-endian bit mask of those that may follow. None if the output is whole."""
        matcher = self._matcher
        if token_ids:
            matcher.consume_tokens(list(token_ids))
        mask = matcher.compute_bitmask()
        _raise_if_failed(matcher)
        allowed = int.from_bytes(mask, "little") & self._drawable
        if matcher.is_accepting():
            if matcher.is_stopped() or not allowed & ~self._ends:
                return None
            allowed |= self._ends
        if not allowed:
            raise InvalidRequestError("it asks for a token that the model cannot produce", field="grammar")
        return allowed.to_bytes(len(mask), "little")


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Iterable[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        known_ids = min(vocab_size, tokenizer.get_vocab_size())
        self._eos_token_ids = [token for token in eos_token_ids if token < known_ids]
        # The samples of a request, and an agent's turns, bring the same grammar again and again.
        self._compile = lru_cache(_CACHED_GRAMMARS)(self._compile_afresh)

    def start(self, grammar: str, stop_token_ids: Iterable[int], cache_key: str = "") -> Grammar:
        matcher = self._compile(grammar, cache_key).deep_copy()
        return Grammar(matcher, (*self._eos_token_ids, *stop_token_ids), self._drawable)

    def _compile_afresh(self, grammar: str, _cache_key: str) -> LLMatcher:
        """The key keeps tenants apart in the cache, where a quick answer would give away another's schema."""
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        _raise_if_failed(matcher)
        return matcher

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        """Built on first use, since it takes about a second and many workers never see a grammar."""
        tokenizer = Tokenizer.from_str(self._tokenizer.to_str())
        eos_token_ids = self._eos_token_ids
        if not eos_token_ids:  # Left to itself, llguidance would take some real token for EOS.
            tokenizer.add_special_tokens([_STAND_IN_EOS])
            eos_token_ids = [tokenizer.get_vocab()[_STAND_IN_EOS]]
        size = max(self._vocab_size, tokenizer.get_vocab_size())
        try:
            return LLTokenizer(tokenizer.to_str(), n_vocab=size, eos_token=eos_token_ids)
        except ValueError as error:
            raise InvalidRequestError(
                f"this model's tokenizer allows none: {one_line(error)}", field="grammar"
            ) from None

    @cached_property
    def _drawable(self) -> int:
        every_token = (1 << self._vocab_size) - 1
        return every_token if self._eos_token_ids else every_token & ~(1 << self._vocabulary.eos_token)


def _raise_if_failed(matcher: LLMatcher) -> None:
    if matcher.is_error():
        message = " ".join(matcher.get_error().removesuffix("<non-verbose/>").split())
        raise InvalidRequestError(message[:_MESSAGE_CHARACTERS], field="grammar")
