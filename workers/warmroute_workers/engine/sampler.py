"""Picks each sequence's next token from its logits, on the logits' device."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from warmroute_proto.link.jobs import Sampling
from warmroute_workers.cache.sequence import Sequence
from warmroute_workers.core.draws import draw_key
from warmroute_workers.engine.gpu.support import has_gpu_kernels
from warmroute_workers.engine.upload import Upload

_MIN_TEMPERATURE = 1e-5
"""Below this, dividing by the temperature overflows and the draw is greedy anyway."""

_MAX_TEMPERATURE = 1e30
_ROWS_AT_ONCE = 32

# The constants of the SplitMix64 generator, as signed integers.
_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_MIX = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def plan_sample(
    sequences: list[Sequence], ahead: list[int], vocab_size: int, upload: Upload
) -> Callable[[Tensor], Tensor]:
    """From logits, which are left as they are, to tokens. Each row is that many tokens `ahead` of the next position."""
    drawn = [row for row, sequence in enumerate(sequences) if sequence.sampling.temperature >= _MIN_TEMPERATURE]
    keys = [draw_key(sequences[row], ahead[row]) for row in drawn]
    settings = [sequences[row].sampling for row in drawn]
    mask = _plan_mask(sequences, upload)
    if has_gpu_kernels(upload.device):
        draw = _plan_kernel(len(sequences), drawn, settings, keys, vocab_size, upload)
        return lambda logits: draw(mask(logits))

    def sample(logits: Tensor) -> Tensor:
        logits = mask(logits)
        tokens = logits.max(dim=-1).indices
        for first in range(0, len(drawn), _ROWS_AT_ONCE):  # In slices, since a draw needs many copies of its row.
            part = slice(first, first + _ROWS_AT_ONCE)
            tokens[drawn[part]] = _draw(logits[drawn[part]].float(), settings[part], keys[part])
        return tokens

    return sample


def _plan_kernel(
    rows: int, drawn: list[int], settings: list[Sampling], keys: list[int], vocab_size: int, upload: Upload
) -> Callable[[Tensor], Tensor]:
    from warmroute_workers.engine.gpu.kernels.sampling import draw

    all_keys = np.zeros(rows, np.int64)
    all_keys[drawn] = keys
    table = np.zeros((rows, 3), np.float32)
    # The kernel keeps all logits that tie, but a top-k of 1 is how many callers ask for the best token.
    table[drawn, 0] = [0 if s.top_k == 1 else min(s.temperature, _MAX_TEMPERATURE) for s in settings]
    table[drawn, 1] = [s.top_k if 0 < s.top_k < vocab_size else vocab_size for s in settings]
    table[drawn, 2] = [s.top_p for s in settings]
    inputs = (upload.add(all_keys), upload.add(table))
    return lambda logits: draw(logits, *inputs)


def _plan_mask(sequences: list[Sequence], upload: Upload) -> Callable[[Tensor], Tensor]:
    """To a copy with the tokens that grammars forbid at minus infinity. The masks reach the device as bits."""
    rows = [row for row, sequence in enumerate(sequences) if sequence.allowed_tokens is not None]
    if not rows:
        return lambda logits: logits
    bit_masks = bytearray().join(sequences[row].allowed_tokens or b"" for row in rows)
    packed = upload.add(np.frombuffer(bit_masks, np.uint8).reshape(len(rows), -1, 1))
    index = upload.add(np.array(rows, np.int64))

    def mask(logits: Tensor) -> Tensor:
        bits = (packed >> torch.arange(8, dtype=torch.uint8, device=logits.device)) & 1
        forbidden = torch.zeros_like(logits, dtype=torch.bool)
        forbidden.index_copy_(0, index, bits.flatten(1)[:, : logits.shape[1]] == 0)
        return logits.masked_fill(forbidden, -torch.inf)

    return mask


def _draw(logits: Tensor, settings: list[Sampling], keys: list[int]) -> Tensor:
    """Add Gumbel noise and take the maximum.

    Unlike a walk along the cumulative distribution, this changes its answer under rounding noise only where
    the two best candidates all but tie. So a seed gives the same tokens cold, warm and in any batch.
    """
    vocab_size = logits.shape[1]
    scores = logits / logits.new_tensor([min(s.temperature, _MAX_TEMPERATURE) for s in settings])[:, None]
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
