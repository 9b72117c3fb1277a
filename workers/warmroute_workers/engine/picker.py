"""Turns logits into tokens, and verifies drafts.

A draft is accepted if it equals what the model draws at its position, with that position's own key. The output is
thus the one that the sequence would have had without drafts, token for token, whatever proposed them.

Each `plan_` method adds what the device needs to the step's upload. Call its result once that is sent.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from torch import Tensor

from warmroute_proto.link.jobs import Score
from warmroute_workers.cache.sequence import Chunk, Sequence
from warmroute_workers.engine.host_copy import HostCopy
from warmroute_workers.engine.logprobs import score
from warmroute_workers.engine.penalties import Penalties
from warmroute_workers.engine.sampler import plan_sample
from warmroute_workers.engine.upload import Upload

# A GPU draws at every position at once, for a single copy to the host. A CPU has no copy to save, so it goes
# position by position and draws nothing behind a rejected draft.
_ALL_AT_ONCE_DEVICES = ("cuda",)

_Place = tuple[int, int]
"""A chunk's number, and how many of its drafts come before a draw."""


class Drawn(NamedTuple):
    tokens: Tensor
    read: Callable[[], tuple[list[int], dict[int, Score]]]
    """Each row's token, and the scores of the rows that want one."""


class Picker:
    def __init__(self, upload: Upload, vocab_size: int) -> None:
        self._upload = upload
        self._vocab_size = vocab_size
        self._penalties = Penalties(upload, vocab_size)

    def plan_pick(
        self, sequences: list[Sequence], pending: list[list[int]], unseen_tokens: int = 0
    ) -> Callable[[Tensor], Tensor]:
        """From logits to each sequence's token after its own, its `pending` ones and those that only the device has."""
        penalize = self._penalties.plan(sequences, pending)
        ahead = [len(tokens) + unseen_tokens for tokens in pending]
        sample = plan_sample(sequences, ahead, self._vocab_size, self._upload)
        return lambda logits: sample(penalize(logits))

    def plan_draw(
        self, sequences: list[Sequence], pending: list[list[int]], host: HostCopy, unseen_tokens: int = 0
    ) -> Callable[[Tensor], Drawn]:
        """Like `plan_pick`, with the scores, and with all that waiting in `host`."""
        pick = self.plan_pick(sequences, pending, unseen_tokens)
        rows = [row for row, sequence in enumerate(sequences) if sequence.sampling.logprobs is not None]
        top_counts = [sequences[row].sampling.logprobs or 0 for row in rows]
        index = self._upload.add(np.array(rows, np.int64)) if rows else None

        def draw(logits: Tensor) -> Drawn:
            tokens = pick(logits)
            read_tokens = host.later(tokens)
            if index is None:
                return Drawn(tokens, lambda: (read_tokens(), {}))
            read_scores = score(logits[index], tokens[index], top_counts, host)
            return Drawn(tokens, lambda: (read_tokens(), dict(zip(rows, read_scores(), strict=True))))

        return draw

    def plan_verify(self, chunks: list[Chunk], host: HostCopy) -> Callable[[Tensor], list[list[int]]]:
        """From logits, with a row for each chunk's last token and each draft, to its accepted drafts and one more."""
        is_at_once = self._upload.device.type in _ALL_AT_ONCE_DEVICES
        first_rows = list(accumulate((len(chunk.drafts) + 1 for chunk in chunks), initial=0))
        outputs: list[list[int]] = [[] for _ in chunks]
        rounds: dict[int, list[_Place]] = {}
        for number, chunk in enumerate(chunks):
            for ahead in range(len(chunk.drafts) + 1):
                rounds.setdefault(0 if is_at_once else ahead, []).append((number, ahead))

        def is_next(number: int, ahead: int) -> bool:
            return len(outputs[number]) == ahead and tuple(outputs[number]) == chunks[number].drafts[:ahead]

        def plan_round(places: list[_Place]) -> Callable[[Tensor], Drawn]:
            sequences = [chunks[number].sequence for number, _ in places]
            return self.plan_draw(sequences, [list(chunks[number].drafts[:ahead]) for number, ahead in places], host)

        first_draw = plan_round(rounds[0])

        def verify(logits: Tensor) -> list[list[int]]:
            for turn, places in rounds.items():
                if turn and not (places := [place for place in places if is_next(*place)]):
                    break
                draw = plan_round(places) if turn else first_draw
                self._upload.send()
                own = logits if len(places) == len(logits) else logits[[first_rows[n] + ahead for n, ahead in places]]
                tokens, scores = draw(own).read()
                for row, (number, ahead) in enumerate(places):
                    if is_next(number, ahead):
                        outputs[number].append(tokens[row])
                        if row in scores:
                            chunks[number].sequence.scores.append(scores[row])
            return outputs

        return verify
