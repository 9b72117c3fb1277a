"""Turns one sample's raw output into the pieces of its choice: echo, logprobs, reasoning and tool calls."""

import secrets
from collections.abc import Sequence

from warmroute_proto.jobs import Delta, Score
from warmroute_proto.replies import Choice, TokenLogprob, ToolCall
from warmroute_proto.token_ids import unpack_ids
from warmroute_router.chat.output import OutputParser, Parsed
from warmroute_router.request import Prompt
from warmroute_router.tokenizing import TextTokenizer


class ChoiceBuilder:
    def __init__(
        self, prompt: Prompt, prompt_index: int, sample: int, prompt_scores: list[Score], tokenizer: TextTokenizer
    ) -> None:
        """`prompt_scores` is complete by the time that the first piece is built."""
        self._prompt = prompt
        self._prompt_index = prompt_index
        self._index = prompt_index * prompt.samples + sample
        self._prompt_scores = prompt_scores
        self._tokenizer = tokenizer
        self._parser = OutputParser(prompt.output_format) if prompt.output_format else None
        self._echo = prompt.echo
        self._calls = 0

    def build(self, deltas: Sequence[Delta]) -> Choice:
        """The piece for the sample's next deltas, which may be all of them."""
        text, finish_reason = "".join([delta.text for delta in deltas]), deltas[-1].finish_reason
        token_ids = [token for delta in deltas for token in delta.token_ids]
        logprobs = []
        if self._prompt.sampling.logprobs is not None:
            logprobs = self._describe(token_ids, [score for delta in deltas for score in delta.scores])
        if self._echo is not None:
            text, self._echo = self._echo + text, None
            if self._prompt.score_from is not None:
                scores = [*[None] * self._prompt.score_from, *self._prompt_scores]
                logprobs = self._describe(unpack_ids(self._prompt.token_ids), scores) + logprobs

        parsed = self._parser.push(text, is_last=finish_reason is not None) if self._parser else Parsed(content=text)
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

    def _describe(self, token_ids: Sequence[int], scores: Sequence[Score | None]) -> list[TokenLogprob]:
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
