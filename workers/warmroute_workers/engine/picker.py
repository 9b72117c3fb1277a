"""Turns logits into tokens, and verifies drafts.

A draft is accepted if it equals what the model draws at its position, with that position's own key. The output is
thus the one that the sequence would have had without drafts, token for token, whatever proposed them.
"""

from itertools import accumulate

from torch import Tensor

from warmroute_workers.cache.sequence import Chunk, Sequence
from warmroute_workers.engine.logprobs import score
from warmroute_workers.engine.penalties import Penalties
from warmroute_workers.engine.sampler import sample


class Picker:
    def __init__(self) -> None:
        self._penalties = Penalties()

    def pick(self, logits: Tensor, sequences: list[Sequence], pending: list[list[int]]) -> list[int]:
        """For each sequence, the token after its own and its `pending` ones."""
        ahead = [len(tokens) for tokens in pending]
        return sample(self._penalties.apply(logits, sequences, pending), sequences, ahead)

    def verify(self, logits: Tensor, chunks: list[Chunk]) -> list[list[int]]:
        """Each chunk's accepted drafts and one more token. `logits` has a row for its last token and each draft."""
        first_rows = list(accumulate((len(chunk.drafts) + 1 for chunk in chunks), initial=0))
        outputs: list[list[int]] = [[] for _ in chunks]
        numbers = list(range(len(chunks)))
        while numbers:  # Position by position, so that nothing is drawn behind a rejected draft.
            rows = [first_rows[number] + len(outputs[number]) for number in numbers]
            own = logits if len(rows) == len(logits) else logits[rows]
            sequences = [chunks[number].sequence for number in numbers]
            tokens = self.pick(own, sequences, [outputs[number] for number in numbers])
            _add_scores(own, sequences, tokens)
            for number, token in zip(numbers, tokens, strict=True):
                outputs[number].append(token)
            numbers = [n for n in numbers if tuple(outputs[n]) == chunks[n].drafts[: len(outputs[n])]]
        return outputs


def _add_scores(logits: Tensor, sequences: list[Sequence], tokens: list[int]) -> None:
    if rows := [row for row, sequence in enumerate(sequences) if sequence.sampling.logprobs is not None]:
        top_counts = [sequences[row].sampling.logprobs or 0 for row in rows]
        scores = score(logits[rows], [tokens[row] for row in rows], top_counts)
        for row, token_score in zip(rows, scores, strict=True):
            sequences[row].scores.append(token_score)
