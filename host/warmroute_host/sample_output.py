"""Turns the tokens of one sample into deltas, and decides where the sample ends."""

from warmroute_host.text_stream import Piece, TextStream
from warmroute_proto.link.jobs import Delta, Sampling, Score


class SampleOutput:
    """Ends a sample at a stop token, at a stop string, or when it has no tokens left."""

    def __init__(self, sample: int, sampling: Sampling, text: TextStream, left_tokens: int) -> None:
        self.scores: list[Score] = []
        """Of the tokens that have yet to leave. Add each before its token."""

        self.finish_reason = None if left_tokens > 0 else "length"
        self._sample = sample
        self._stop_token_ids = sampling.stop_token_ids
        self._keeps_stop_text = sampling.keeps_stop_text
        self._text = text
        self._left_tokens = left_tokens

    def extend(self, tokens: list[int], finish_reason: str | None = None) -> Delta | None:
        """Append tokens, and return what can be sent by now. `finish_reason` ends the sample if nothing else does."""
        pieces: list[Piece] = []
        for token in tokens:
            self._append(token)
            if self._is_ended_by(token):
                if self._keeps_stop_text:
                    pieces += (self._text.push(token), self._text.close())
                else:
                    pieces += (self._text.close(), Piece((token,), ""))
                self.finish_reason = "stop"
                break
            pieces.append(self._text.push(token))
            self.finish_reason = "stop" if self._text.stopped else self._look_ahead([token])
            if self.finish_reason:
                pieces.append(self._text.close())
                break
        if finish_reason and not self.finish_reason:
            pieces.append(self._text.close())
            self.finish_reason = finish_reason
        return self._delta(pieces)

    def extend_plainly(self, token: int) -> Delta | None:
        """The short way for the usual token, which ends nothing and leaves at once. For any other, returns None."""
        if self._left_tokens < 2 or self.scores or self.finish_reason or token in self._stop_token_ids:
            return None
        text = self._text.push_plainly(token)
        if text is None:
            return None
        self._left_tokens -= 1
        return Delta(self._sample, (token,), text)

    def _append(self, token: int) -> None:
        self._left_tokens -= 1

    def _is_ended_by(self, token: int) -> bool:
        return token in self._stop_token_ids

    def _look_ahead(self, newest_tokens: list[int]) -> str | None:
        """The finish reason, if no token may follow these."""
        return None if self._left_tokens > 0 else "length"

    def _delta(self, pieces: list[Piece]) -> Delta | None:
        token_ids: tuple[int, ...] = ()
        text = ""
        for piece in pieces:
            token_ids += piece.token_ids
            text += piece.text
        if not token_ids and not self.finish_reason:
            return None
        # Tokens leave the text stream in order, so their scores are the oldest ones.
        scores = tuple(self.scores[: len(token_ids)])
        del self.scores[: len(token_ids)]
        # Closing the stream can still complete a stop string.
        finish_reason = "stop" if self._text.stopped else self.finish_reason
        return Delta(self._sample, token_ids, text, finish_reason, scores)
