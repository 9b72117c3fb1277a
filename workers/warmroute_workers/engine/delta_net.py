"""The gated delta net, the recurrent layer of Qwen3-Next and Qwen3.5, over paged states.

Transformers' own layer would run a packed row as one sequence. Its weights and its norm are used here.

A layer's state is the last inputs of its convolution, then a key-by-value matrix S for each head. Token t scales S
by its decay, adds k_t u_t' with the *correction* u_t = beta_t (v_t - S'k_t), and puts out S'q_t. Each correction
depends linearly on those before it, so one triangular solve gives all the corrections of a piece.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from transformers.activations import ACT2FN

from warmroute_workers.engine.linear import MakeLinear
from warmroute_workers.engine.states import StateStep

_UNIT_EPSILON = 1e-6


@dataclass(frozen=True)
class _Trace:
    history: Tensor
    """[piece, token, channel]: the convolution's inputs, behind those that the state held."""
    keys: Tensor
    corrections: Tensor
    log_decay: Tensor
    """[piece, head, token], summed from the start of the piece."""

    def states_after(self, before: Tensor, pieces: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        keys, corrections, log_decay = self.keys[pieces], self.corrections[pieces], self.log_decay[pieces]
        (_, heads, length, key_dimensions), channels = keys.shape, self.history.shape[2]
        held = self.history.shape[1] - length
        inputs = self.history[pieces[:, None], tokens[:, None] + torch.arange(held, device=tokens.device)]

        reached = log_decay.gather(2, (tokens - 1)[:, None, None].expand(-1, heads, 1))
        is_later = torch.arange(length, device=tokens.device) >= tokens[:, None, None]
        weights = (reached - log_decay).masked_fill_(is_later, -torch.inf).exp_()
        matrices = (keys * weights[..., None]).mT @ corrections
        earlier = before[:, held * channels :].unflatten(1, (heads, key_dimensions, -1))
        return inputs, matrices.addcmul_(earlier, reached.exp()[..., None])


class PagedDeltaNet(nn.Module):
    def __init__(self, layer: Any, make_linear: MakeLinear) -> None:
        super().__init__()
        self._number, self._key_heads, self._heads = layer.layer_idx, layer.num_k_heads, layer.num_v_heads
        self._key_dimensions, self._value_dimensions = layer.head_k_dim, layer.head_v_dim
        self._taps = layer.conv1d.weight.data[:, 0].T.float().contiguous()
        self._activation = ACT2FN[layer.activation]
        self._decay_rates, self._decay_bias = -layer.A_log.data.float().exp(), layer.dt_bias.data.float()
        self._norm, self._out = layer.norm, make_linear(layer.out_proj)
        self._order: Tensor | None = None
        if hasattr(layer, "in_proj_qkvz"):
            self._project = make_linear(layer.in_proj_qkvz, layer.in_proj_ba)
            self._order = self._ungrouped_columns().to(self._taps.device)
        else:
            self._project = make_linear(layer.in_proj_qkv, layer.in_proj_b, layer.in_proj_a, layer.in_proj_z)
        self._held_floats = self._taps[1:].numel()
        self.state_floats: int = self._held_floats + self._heads * self._key_dimensions * self._value_dimensions

    def forward(self, hidden_states: Tensor, *, state_step: StateStep, **_: object) -> Tensor:
        """Takes and returns [1, token, hidden]."""
        projected = self._project(hidden_states[0])
        if self._order is not None:
            projected = projected.index_select(1, self._order)
        inputs, gate = projected.tensor_split([-self._heads * self._value_dimensions], dim=1)
        mixed = state_step.run(self._number, inputs.float(), self._scan).to(gate.dtype)
        output: Tensor = self._out(self._norm(mixed, gate.unflatten(1, mixed.shape[1:])).flatten(1))
        return output[None]

    def _ungrouped_columns(self) -> Tensor:
        """Qwen3-Next groups its projections by key head. This orders them: query, key, value, beta, decay, gate."""
        served = self._heads // self._key_heads
        widths = [self._key_dimensions] * 2 + [served * self._value_dimensions] * 2
        first, second = torch.arange(self._key_heads * sum(widths) + 2 * self._heads).tensor_split([-2 * self._heads])
        query, key, value, gate = first.view(self._key_heads, -1).split(widths, dim=1)
        beta, decay = second.view(self._key_heads, -1).chunk(2, dim=1)
        return torch.cat([columns.flatten() for columns in (query, key, value, beta, decay, gate)])

    def _scan(self, inputs: Tensor, states: Tensor) -> tuple[Tensor, _Trace]:
        length, channels = inputs.shape[1], self._taps.shape[1]
        unmixed, beta, decay = inputs.split([channels, self._heads, self._heads], dim=2)
        held, matrices = states.tensor_split([self._held_floats], dim=1)
        history = torch.cat((held.unflatten(1, (-1, channels)), unmixed), dim=1)
        queries, keys, values = self._convolve(history, length)
        beta = beta.sigmoid().mT[..., None]
        log_decay = (self._decay_rates * softplus(decay + self._decay_bias)).mT.cumsum(dim=2)

        # Queries and keys go through each product together, so that the state is read once.
        readers = torch.cat((queries, keys), dim=2)
        recalled = readers @ matrices.unflatten(1, (self._heads, self._key_dimensions, -1))
        outputs, predicted = (recalled.unflatten(2, (2, -1)) * log_decay.exp()[:, :, None, :, None]).unbind(2)
        between = (log_decay[..., None] - log_decay[..., None, :]).tril_().exp_().tril_()
        scores, overlaps = ((readers @ keys.mT).unflatten(2, (2, -1)) * between[:, :, None]).unbind(2)
        corrections = beta * (values - predicted)
        if length > 1:
            corrections = torch.linalg.solve_triangular(beta * overlaps, corrections, upper=False, unitriangular=True)
        return (outputs + scores @ corrections).transpose(1, 2), _Trace(history, keys, corrections, log_decay)

    def _convolve(self, history: Tensor, length: int) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, as [piece, head, token, dimension]."""
        mixed = history[:, :length] * self._taps[0]
        for offset in range(1, len(self._taps)):
            mixed.addcmul_(history[:, offset : offset + length], self._taps[offset])
        pairs, values = self._activation(mixed).tensor_split([2 * self._key_heads * self._key_dimensions], dim=2)
        pairs = pairs.unflatten(2, (-1, self._key_dimensions)).transpose(1, 2)
        pairs = pairs * (pairs.square().sum(dim=-1, keepdim=True) + _UNIT_EPSILON).rsqrt()
        queries, keys = pairs.repeat_interleave(self._heads // self._key_heads, dim=1).chunk(2, dim=1)
        return queries * self._key_dimensions**-0.5, keys, values.unflatten(2, (self._heads, -1)).transpose(1, 2)
