"""Turns the tokens drawn for one sample into deltas, and decides where the sample ends."""

from warmroute_proto.jobs import Delta
from warmroute_workers.cache.sequence import Sequence
from warmroute_workers.grammar import Grammar
from warmroute_workers.text import Piece, TextStream


class Output:
    """Everything here raises InvalidRequestError if the sample's grammar fails."""

    def __init__(self, sequence: Sequence, text: TextStream, grammar: Grammar | None) -> None:
        """Tells the sequence what it may draw first, given the output that it has already."""
        self._sequence = sequence
        self._text = text
        self._grammar = grammar
        self._finish_reason = self._look_ahead(sequence.token_ids[sequence.prompt_tokens :])
        sequence.draws_tokens = self._finish_reason is None

    def extend(self, tokens: list[int], finish_reason: str | None = None) -> Delta | None:
        """Append the tokens of a step that reached the sequence's end. None if there is nothing to send yet.

        `finish_reason` ends the sample after them, if nothing else does.
        """
        sequence = self._sequence
        pieces: list[Piece] = []
        for token in tokens:
            sequence.token_ids.append(token)
            if self._grammar.is_ended_by(token) if self._grammar else token in sequence.sampling.stop_token_ids:
                pieces += (self._text.close(), Piece((token,), ""))
                self._finish_reason = "stop"
                break
            pieces.append(self._text.push(token))
            self._finish_reason = "stop" if self._text.stopped else self._look_ahead([token])
            if self._finish_reason:
                pieces.append(self._text.close())
                break
        if finish_reason and not self._finish_reason:
            pieces.append(self._text.close())
            self._finish_reason = finish_reason
        return self._delta(pieces)

    def _look_ahead(self, tokens: list[int]) -> str | None:
        """Move the grammar past the newest tokens. Returns the finish reason if no more may follow."""
        sequence = self._sequence
        if self._grammar:
            sequence.allowed_tokens = self._grammar.advance(tokens)
            if sequence.allowed_tokens is None:
                return "stop"
        return "length" if len(sequence.token_ids) >= sequence.longest_tokens else None

    def _delta(self, pieces: list[Piece]) -> Delta | None:
        token_ids: tuple[int, ...] = ()
        text = ""
        for piece in pieces:
            token_ids += piece.token_ids
            text += piece.text
        if not token_ids and not self._finish_reason:
            return None
        # Tokens leave the text stream in order, so their scores are the oldest ones.
        unsent = self._sequence.scores
        scores = tuple(unsent[: len(token_ids)])
        del unsent[: len(token_ids)]
        # Closing the stream can still complete a stop string.
        finish_reason = "stop" if self._text.stopped else self._finish_reason
        return Delta(self._sequence.sample, token_ids, text, finish_reason, scores)
