"""Picks each sequence's next token from its logits, on the logits' device."""

import numpy as np
import torch
from torch import Tensor

from warmroute_proto.jobs import Sampling
from warmroute_workers.cache.sequence import Sequence
from warmroute_workers.draws import draw_key

_MIN_TEMPERATURE = 1e-5
"""Below this, dividing by the temperature overflows and the draw is greedy anyway."""

_ROWS_AT_ONCE = 32

# The constants of the SplitMix64 generator, as signed integers.
_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_MIX = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def sample(logits: Tensor, sequences: list[Sequence], ahead: list[int] | None = None) -> Tensor:
    """`logits` has one row for each sequence, and is left as it is. A row may be `ahead` of the next position."""
    if rows := [row for row, sequence in enumerate(sequences) if sequence.allowed_tokens is not None]:
        logits = _mask(logits, rows, b"".join(sequences[row].allowed_tokens or b"" for row in rows))
    tokens = logits.max(dim=-1).indices
    drawn = [row for row, sequence in enumerate(sequences) if sequence.sampling.temperature >= _MIN_TEMPERATURE]
    for first in range(0, len(drawn), _ROWS_AT_ONCE):  # In slices, since a draw needs many copies of its row.
        rows = drawn[first : first + _ROWS_AT_ONCE]
        keys = [draw_key(sequences[row], ahead[row] if ahead else 0) for row in rows]
        tokens[rows] = _draw(logits[rows].float(), [sequences[row].sampling for row in rows], keys)
    return tokens


def _mask(logits: Tensor, rows: list[int], bit_masks: bytes) -> Tensor:
    """A copy with the forbidden tokens of `rows` at minus infinity. The masks reach the device as bits."""
    packed = torch.tensor(np.frombuffer(bit_masks, dtype=np.uint8), device=logits.device).view(len(rows), -1, 1)
    bits = (packed >> torch.arange(8, dtype=torch.uint8, device=logits.device)) & 1
    forbidden = torch.zeros_like(logits, dtype=torch.bool)
    forbidden[rows] = bits.flatten(1)[:, : logits.shape[1]] == 0
    return logits.masked_fill(forbidden, -torch.inf)


def _draw(logits: Tensor, settings: list[Sampling], keys: list[int]) -> Tensor:
    """Add Gumbel noise and take the maximum.

    Unlike a walk along the cumulative distribution, this changes its answer under rounding noise only where
    the two best candidates all but tie. So a seed gives the same tokens cold, warm and in any batch.
    """
    vocab_size = logits.shape[1]
    scores = logits / logits.new_tensor([min(s.temperature, 1e30) for s in settings])[:, None]
    top_k = [s.top_k if 0 < s.top_k < vocab_size else vocab_size for s in settings]
    top_p = [s.top_p for s in settings]
    if min(top_k) < vocab_size or min(top_p) < 1:
        scores, candidates = _keep_top(scores, top_k, top_p)
    else:
        candidates = torch.arange(vocab_size, device=logits.device).expand_as(scores)
    best = (
        (scores + _gumbel_noise(torch.tensor(keys, device=logits.device), candidates)).max(dim=-1, keepdim=True).indices
    )
    return candidates.gather(1, best)[:, 0]


def _keep_top(scores: Tensor, top_k: list[int], top_p: list[float]) -> tuple[Tensor, Tensor]:
    """The best scores, with those outside top-k and then top-p at minus infinity, and their token ids."""
    scores, candidates = scores.topk(max(top_k), dim=-1)
    ranks = torch.arange(scores.shape[1], device=scores.device)
    scores.masked_fill_(ranks >= ranks.new_tensor(top_k)[:, None], -torch.inf)
    probabilities = scores.softmax(dim=-1)
    mass_before = probabilities.cumsum(dim=-1) - probabilities
    limits = scores.new_tensor([p if p < 1 else torch.inf for p in top_p])[:, None]
    return scores.masked_fill_((mass_before >= limits) & (ranks > 0), -torch.inf), candidates


def _gumbel_noise(keys: Tensor, token_ids: Tensor) -> Tensor:
    """Noise that depends on a row's key and the token id alone, and is the same on every device."""
    bits = keys[:, None] + token_ids * _GAMMA
    for shift, multiplier in _MIX:
        bits = (bits ^ _shift_right(bits, shift)) * multiplier
    # Small values decide the draw, and floats are finest there, so -log(1 - u) is the exponential to use.
    uniform = ((_shift_right(bits, 24).float() + 0.5) * 2.0**-40).clamp_(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def _shift_right(bits: Tensor, places: int) -> Tensor:
    """Shift in zeros. Torch has only the shift that repeats the sign."""
    return (bits >> places) & ((1 << (64 - places)) - 1)
