"""Logit bias, then the repetition penalty, then the presence and frequency penalties.

What a sequence is owed follows from its token ids alone, so it is the same after preemption and on another
worker. A step touches only the logits of tokens that are biased or have occurred, for all rows at once.
"""

from array import array
from collections.abc import Callable
from copy import copy
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from warmroute_proto.link.jobs import Sampling
from warmroute_workers.cache.sequence import Sequence
from warmroute_workers.engine.upload import Upload

_LARGEST_LOGIT = 1e30
"""Stays finite under any temperature, so a token that a grammar allows always beats those that it forbids."""

_BIAS, _DIVISOR, _DEDUCTION = range(3)
_NEUTRAL_TERMS = (0.0, 1.0, 0.0)


class Penalties:
    def __init__(self, upload: Upload, vocab_size: int) -> None:
        self._upload = upload
        self._vocab_size = vocab_size
        self._tallies: WeakKeyDictionary[Sequence, _Tally] = WeakKeyDictionary()

    def plan(self, sequences: list[Sequence], pending: list[list[int]]) -> Callable[[Tensor], Tensor]:
        """From logits, with a row for each sequence, to an adjusted copy. `pending` tokens count for this call only."""
        tallies = {
            row: self._tally(sequence).followed_by(pending[row])
            for row, sequence in enumerate(sequences)
            if sequence.has_penalties or sequence.sampling.logit_bias
        }
        if not tallies:
            return lambda logits: logits
        places = [np.asarray(tally.token_ids) + row * self._vocab_size for row, tally in tallies.items()]
        terms = np.concatenate([np.asarray(tally.terms) for tally in tallies.values()]).reshape(-1, len(_NEUTRAL_TERMS))
        index = self._upload.add(np.concatenate(places))
        bias, divisor, deduction = self._upload.add(terms).unbind(dim=1)

        def apply(logits: Tensor) -> Tensor:
            adjusted = logits.to(torch.float32, copy=True).flatten()
            values = adjusted[index] + bias
            values = torch.where(values < 0, values * divisor, values / divisor) - deduction
            adjusted[index] = values.nan_to_num_(0.0).clamp_(-_LARGEST_LOGIT, _LARGEST_LOGIT)
            return adjusted.view(logits.shape)

        return apply

    def _tally(self, sequence: Sequence) -> "_Tally":
        tally = self._tallies.get(sequence)
        if tally is None:
            tally = self._tallies[sequence] = _Tally(sequence.sampling, sequence.token_ids[: sequence.prompt_tokens])
        tally.count_output(sequence.token_ids)
        return tally


class _Tally:
    """The tokens whose logits change for one sequence, each with its bias, divisor and deduction."""

    def __init__(self, sampling: Sampling, prompt: list[int]) -> None:
        self.token_ids = array("q")
        self.terms = array("f")
        self._sampling = sampling
        self._first_terms: dict[int, int] = {}
        self._output_counts: dict[int, int] = {}
        self._counted_tokens = len(prompt)
        for token, bias in sampling.logit_bias:
            self._set(token, _BIAS, bias)
        if sampling.repetition_penalty != 1:
            for token in set(prompt):
                self._set(token, _DIVISOR, sampling.repetition_penalty)

    def count_output(self, token_ids: list[int]) -> None:
        self._count(token_ids[self._counted_tokens :])
        self._counted_tokens = len(token_ids)

    def followed_by(self, tokens: list[int]) -> Self:
        if not tokens:
            return self
        other = copy(self)
        other.token_ids, other.terms = copy(self.token_ids), copy(self.terms)
        other._first_terms, other._output_counts = copy(self._first_terms), copy(self._output_counts)
        other._count(tokens)
        return other

    def _count(self, tokens: list[int]) -> None:
        sampling = self._sampling
        for token in tokens:
            count = self._output_counts[token] = self._output_counts.get(token, 0) + 1
            self._set(token, _DIVISOR, sampling.repetition_penalty)
            self._set(token, _DEDUCTION, sampling.presence_penalty + count * sampling.frequency_penalty)

    def _set(self, token: int, term: int, value: float) -> None:
        if token not in self._first_terms:
            self._first_terms[token] = len(self.terms)
            self.token_ids.append(token)
            self.terms.extend(_NEUTRAL_TERMS)
        self.terms[self._first_terms[token] + term] = value
