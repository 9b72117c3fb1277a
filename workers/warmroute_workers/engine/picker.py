"""Turns logits into tokens, and verifies drafts.

A draft is accepted if it equals what the model draws at its position, with that position's own key. The output is
thus the one that the sequence would have had without drafts, token for token, whatever proposed them.
"""

from itertools import accumulate

from torch import Tensor

from warmroute_proto.jobs import Score
from warmroute_workers.cache.sequence import Chunk, Sequence
from warmroute_workers.engine.host_copy import HostCopy
from warmroute_workers.engine.logprobs import score
from warmroute_workers.engine.penalties import Penalties
from warmroute_workers.engine.sampler import sample

# A GPU draws at every position at once, for a single copy to the host. A CPU has no copy to save, so it goes
# position by position and draws nothing behind a rejected draft.
_ALL_AT_ONCE_DEVICES = ("cuda",)


class Picker:
    def __init__(self, host: HostCopy) -> None:
        self._host = host
        self._penalties = Penalties()

    def pick(self, logits: Tensor, sequences: list[Sequence], pending: list[list[int]]) -> Tensor:
        """For each sequence, the token after its own and its `pending` ones. It stays on the device."""
        ahead = [len(tokens) for tokens in pending]
        return sample(self._penalties.apply(logits, sequences, pending), sequences, ahead)

    def verify(self, logits: Tensor, chunks: list[Chunk]) -> list[list[int]]:
        """Each chunk's accepted drafts and one more token. `logits` has a row for its last token and each draft."""
        first_rows = list(accumulate((len(chunk.drafts) + 1 for chunk in chunks), initial=0))
        outputs: list[list[int]] = [[] for _ in chunks]

        def is_next(number: int, ahead: int) -> bool:
            return len(outputs[number]) == ahead and tuple(outputs[number]) == chunks[number].drafts[:ahead]

        rounds: dict[int, list[tuple[int, int]]] = {}
        for number, chunk in enumerate(chunks):
            for ahead in range(len(chunk.drafts) + 1):
                rounds.setdefault(0 if logits.device.type in _ALL_AT_ONCE_DEVICES else ahead, []).append(
                    (number, ahead)
                )
        for turn, places in rounds.items():
            if turn and not (places := [place for place in places if is_next(*place)]):
                break
            own = logits if len(places) == len(logits) else logits[[first_rows[n] + ahead for n, ahead in places]]
            sequences = [chunks[number].sequence for number, _ in places]
            tokens, scores = self._draw(own, sequences, [list(chunks[n].drafts[:ahead]) for n, ahead in places])
            for row, (number, ahead) in enumerate(places):
                if is_next(number, ahead):
                    outputs[number].append(tokens[row])
                    if row in scores:
                        sequences[row].scores.append(scores[row])
        return outputs

    def _draw(
        self, logits: Tensor, sequences: list[Sequence], pending: list[list[int]]
    ) -> tuple[list[int], dict[int, Score]]:
        """Each row's token, and the scores of the rows that want one, in one copy."""
        tokens = self.pick(logits, sequences, pending)
        read_tokens, scores = self._host.later(tokens), {}
        if rows := [row for row, sequence in enumerate(sequences) if sequence.sampling.logprobs is not None]:
            top_counts = [sequences[row].sampling.logprobs or 0 for row in rows]
            scores = dict(zip(rows, score(logits[rows], tokens[rows], top_counts, self._host)(), strict=True))
        return read_tokens(), scores
