"""The arithmetic of a gated delta net, in torch's own operations.

A layer's state is the last inputs of its convolution, then a key-by-value matrix S for each head. Token t scales S
by its decay, adds k_t u_t' with the *correction* u_t = beta_t (v_t - S'k_t), and puts out S'q_t. Each correction
depends linearly on those before it, so one triangular solve gives all the corrections of a piece.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus
from transformers.activations import ACT2FN

_UNIT_EPSILON = 1e-6


@dataclass(frozen=True)
class ScanRecord:
    """What a scan leaves behind, from which the state after any of its tokens follows."""

    history: Tensor
    """[piece, token, channel]: the convolution's inputs, behind those that the state held."""
    keys: Tensor
    corrections: Tensor
    log_decay: Tensor
    """[piece, head, token], summed from the start of the piece."""

    def states_after(self, before: Tensor, pieces: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """For each of `pieces`, the parts of its state after that many `tokens`, given its state `before`."""
        keys = self.keys[pieces]
        corrections = self.corrections[pieces]
        log_decay = self.log_decay[pieces]
        _, heads, length, key_dimensions = keys.shape
        channels = self.history.shape[2]
        held = self.history.shape[1] - length
        inputs = self.history[pieces[:, None], tokens[:, None] + torch.arange(held, device=tokens.device)]

        reached = log_decay.gather(2, (tokens - 1)[:, None, None].expand(-1, heads, 1))
        is_later = torch.arange(length, device=tokens.device) >= tokens[:, None, None]
        weights = (reached - log_decay).masked_fill_(is_later, -torch.inf).exp_()
        matrices = (keys * weights[..., None]).mT @ corrections
        earlier = before[:, held * channels :].unflatten(1, (heads, key_dimensions, -1))
        return inputs, matrices.addcmul_(earlier, reached.exp()[..., None])


@dataclass(frozen=True)
class DeltaRule:
    """One layer's sizes and float32 weights. A token's features are its query, key and value, then beta and decay."""

    key_heads: int
    heads: int
    key_dimensions: int
    value_dimensions: int
    taps: Tensor
    """[tap, channel]: the convolution's weights, the oldest input's first."""
    activation: str
    decay_rates: Tensor
    decay_bias: Tensor

    @property
    def channels(self) -> int:
        return self.taps.shape[1]

    @property
    def state_floats(self) -> int:
        return self.taps[1:].numel() + self.heads * self.key_dimensions * self.value_dimensions

    def scan(self, inputs: Tensor, states: Tensor) -> tuple[Tensor, ScanRecord]:
        """From inputs as [piece, token, feature] and states as [piece, float], to outputs as [piece, token, ...]."""
        length = inputs.shape[1]
        channels = self.channels
        unmixed, beta, decay = inputs.split([channels, self.heads, self.heads], dim=2)
        held, matrices = states.tensor_split([self.taps[1:].numel()], dim=1)
        history = torch.cat((held.unflatten(1, (-1, channels)), unmixed), dim=1)
        queries, keys, values = self._convolve(history, length)
        beta = beta.sigmoid().mT[..., None]
        log_decay = (self.decay_rates * softplus(decay + self.decay_bias)).mT.cumsum(dim=2)

        # Queries and keys go through each product together, so that the state is read once.
        readers = torch.cat((queries, keys), dim=2)
        recalled = readers @ matrices.unflatten(1, (self.heads, self.key_dimensions, -1))
        outputs, predicted = (recalled.unflatten(2, (2, -1)) * log_decay.exp()[:, :, None, :, None]).unbind(2)
        between = (log_decay[..., None] - log_decay[..., None, :]).tril_().exp_().tril_()
        scores, overlaps = ((readers @ keys.mT).unflatten(2, (2, -1)) * between[:, :, None]).unbind(2)
        corrections = beta * (values - predicted)
        if length > 1:
            corrections = torch.linalg.solve_triangular(beta * overlaps, corrections, upper=False, unitriangular=True)
        return (outputs + scores @ corrections).transpose(1, 2), ScanRecord(history, keys, corrections, log_decay)

    def _convolve(self, history: Tensor, length: int) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, as [piece, head, token, dimension]."""
        mixed = history[:, :length] * self.taps[0]
        for offset in range(1, len(self.taps)):
            mixed.addcmul_(history[:, offset : offset + length], self.taps[offset])
        pairs, values = ACT2FN[self.activation](mixed).tensor_split([2 * self.key_heads * self.key_dimensions], dim=2)
        pairs = pairs.unflatten(2, (-1, self.key_dimensions)).transpose(1, 2)
        pairs = pairs * (pairs.square().sum(dim=-1, keepdim=True) + _UNIT_EPSILON).rsqrt()
        queries, keys = pairs.repeat_interleave(self.heads // self.key_heads, dim=1).chunk(2, dim=1)
        return queries * self.key_dimensions**-0.5, keys, values.unflatten(2, (self.heads, -1)).transpose(1, 2)
