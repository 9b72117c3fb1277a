"""Turns one sample's raw output into the pieces of its choice: echo, logprobs, reasoning and tool calls."""

import secrets
from collections.abc import Sequence
from functools import cached_property

from warmroute_proto.link.jobs import Delta, Score
from warmroute_proto.replies import Choice, TokenLogprob, ToolCall
from warmroute_proto.token_ids import unpack_ids
from warmroute_router.chat.harmony import HarmonyParser
from warmroute_router.chat.output import OutputParser
from warmroute_router.dialects import CallFormat
from warmroute_router.request import OutputFormat, Prompt
from warmroute_router.text.tokenizer import TextTokenizer


def parser_for(output_format: OutputFormat) -> OutputParser | HarmonyParser:
    return (HarmonyParser if output_format.dialect.calls is CallFormat.HARMONY else OutputParser)(output_format)


class PromptOutput:
    """What the samples of one prompt share."""

    def __init__(self, prompt: Prompt, tokenizer: TextTokenizer) -> None:
        self.prompt = prompt
        self.scores: list[Score] = []
        """Of the prompt's tokens. They have all come before any sample's output does."""
        self.server_logprobs = b""
        self._tokenizer = tokenizer

    @cached_property
    def echoed_logprobs(self) -> list[TokenLogprob]:
        if self.prompt.score_from is None:
            return []
        return self.describe(unpack_ids(self.prompt.token_ids), [*[None] * self.prompt.score_from, *self.scores])

    def describe(self, token_ids: Sequence[int], scores: Sequence[Score | None]) -> list[TokenLogprob]:
        return [
            self._entry(token, score.logprob, [self._entry(*best, []) for best in score.top])
            if score
            else self._entry(token, None, [])
            for token, score in zip(token_ids, scores, strict=True)
        ]

    def _entry(self, token_id: int, logprob: float | None, top: list[TokenLogprob]) -> TokenLogprob:
        token_bytes = self._tokenizer.token_bytes(token_id)
        try:
            token = token_bytes.decode()
        except UnicodeDecodeError:
            token = "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)
        return TokenLogprob(token_id, token, token_bytes, logprob, top)


class ChoiceBuilder:
    def __init__(self, shared: PromptOutput, prompt_index: int, sample: int) -> None:
        self._shared, self._prompt = shared, shared.prompt
        self._prompt_index = prompt_index
        self._index = prompt_index * self._prompt.samples + sample
        self._parser = parser_for(self._prompt.output_format) if self._prompt.output_format else None
        self._echo = self._prompt.echo
        self._calls = 0
        self.has_logprobs = self._prompt.sampling.logprobs is not None

    def count_entries(self, deltas: Sequence[Delta]) -> int:
        """About how many tokens and logprobs `build` would give."""
        echoed = self._prompt.tokens if self._echo is not None and self._prompt.score_from is not None else 0
        return (echoed + len(deltas)) * (1 + (self._prompt.sampling.logprobs or 0))

    def build_one(self, delta: Delta) -> Choice:
        """Like `build`. This runs for every token, so plain text takes a short way."""
        if self._parser or self._echo is not None or self.has_logprobs:
            return self.build([delta])
        return Choice(self._index, self._prompt_index, delta.text, [*delta.token_ids], delta.finish_reason, [], "", [])

    def build(self, deltas: Sequence[Delta]) -> Choice:
        """The piece for the sample's next deltas, which may be all of them."""
        text, finish_reason = "".join([delta.text for delta in deltas]), deltas[-1].finish_reason
        token_ids = [token for delta in deltas for token in delta.token_ids]
        logprobs = []
        if self.has_logprobs:
            logprobs = self._shared.describe(token_ids, [score for delta in deltas for score in delta.scores])
        if self._echo is not None:
            text, logprobs, self._echo = self._echo + text, self._shared.echoed_logprobs + logprobs, None

        if self._parser is None:
            return Choice(self._index, self._prompt_index, text, token_ids, finish_reason, logprobs, "", [])
        parsed = self._parser.push(text, is_last=finish_reason is not None)
        calls = [
            ToolCall(f"call_{secrets.token_hex(12)}", call.name, call.arguments, index)
            for index, call in enumerate(parsed.calls, start=self._calls)
        ]
        self._calls += len(calls)
        if self._calls and finish_reason == "stop":
            finish_reason = "tool_calls"
        return Choice(
            self._index, self._prompt_index, parsed.content, token_ids, finish_reason, logprobs, parsed.reasoning, calls
        )
