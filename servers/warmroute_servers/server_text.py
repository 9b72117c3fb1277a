"""A sample's deltas with the server's own text, for a model whose tokenizer we lack. This does no I/O."""

from warmroute_proto.link.jobs import Delta, Score


class ServerTextOutput:
    """Stands where a `SampleOutput` would. The server sees to stops and limits."""

    def __init__(self, sample: int, left_tokens: int) -> None:
        self.scores: list[Score] = []
        self.finish_reason = None if left_tokens > 0 else "length"
        self._sample = sample
        self._held: list[int] = []

    def take(self, tokens: list[int], text: str, finish_reason: str | None) -> Delta | None:
        """Tokens wait for their text, as those of half a character must."""
        if self.finish_reason:
            return Delta(self._sample, (), "", self.finish_reason)
        self._held += tokens
        if not text and not finish_reason:
            return None
        delta = Delta(self._sample, tuple(self._held), text, finish_reason)
        self._held.clear()
        return delta
