"""A sample's output on our own engine, which also extends its sequence and follows its grammar."""

from warmroute_host.sample_output import SampleOutput
from warmroute_host.text_stream import TextStream
from warmroute_workers.cache.sequence import Sequence
from warmroute_workers.text.grammar import Grammar


class SequenceOutput(SampleOutput):
    """Everything here raises InvalidRequestError if the sample's grammar fails."""

    def __init__(self, sequence: Sequence, text: TextStream, grammar: Grammar | None) -> None:
        """Tells the sequence what it may draw first, given the output that it has already."""
        super().__init__(sequence.sample, sequence.sampling, text, sequence.longest_tokens - len(sequence.token_ids))
        self.scores = sequence.scores
        self._sequence = sequence
        self._grammar = grammar
        self.finish_reason = self._look_ahead(sequence.token_ids[sequence.prompt_tokens :])
        sequence.draws_tokens = self.finish_reason is None

    def _append(self, token: int) -> None:
        super()._append(token)
        self._sequence.token_ids.append(token)

    def _is_ended_by(self, token: int) -> bool:
        return self._grammar.is_ended_by(token) if self._grammar else super()._is_ended_by(token)

    def _look_ahead(self, newest_tokens: list[int]) -> str | None:
        if self._grammar:
            self._sequence.allowed_tokens = self._grammar.advance(newest_tokens)
            if self._sequence.allowed_tokens is None:
                return "stop"
        return super()._look_ahead(newest_tokens)
