"""The gated delta net, the recurrent layer of Qwen3-Next and Qwen3.5, over paged states.

Transformers' own layer would run a packed row as one sequence. Its weights and its norm are used here.
"""

from typing import Any

import torch
from torch import Tensor, nn

from warmroute_workers.engine.delta_rule import DeltaRule
from warmroute_workers.engine.linear import MakeLinear
from warmroute_workers.engine.states import States


class PagedDeltaNet(nn.Module):
    def __init__(self, layer: Any, make_linear: MakeLinear) -> None:
        super().__init__()
        self.rule = DeltaRule(
            *(layer.num_k_heads, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim),
            taps=layer.conv1d.weight.data[:, 0].T.float().contiguous(),
            activation=layer.activation,
            decay_rates=-layer.A_log.data.float().exp(),
            decay_bias=layer.dt_bias.data.float(),
        )
        self._number = layer.layer_idx
        self._norm = layer.norm
        self._out = make_linear(layer.out_proj)
        self._order: Tensor | None = None
        if hasattr(layer, "in_proj_qkvz"):
            self._project = make_linear(layer.in_proj_qkvz, layer.in_proj_ba)
            self._order = _ungrouped_columns(self.rule).to(self.rule.taps.device)
        else:
            self._project = make_linear(layer.in_proj_qkv, layer.in_proj_b, layer.in_proj_a, layer.in_proj_z)

    def forward(self, hidden_states: Tensor, *, state_step: States, **_: object) -> Tensor:
        """Takes and returns [1, token, hidden]."""
        projected = self._project(hidden_states[0])
        if self._order is not None:
            projected = projected.index_select(1, self._order)
        inputs, gate = projected.tensor_split([-self.rule.heads * self.rule.value_dimensions], dim=1)
        mixed = state_step.run(self._number, inputs, self.rule)
        output: Tensor = self._out(self._norm(mixed, gate.unflatten(1, mixed.shape[1:])).flatten(1))
        return output[None]


def _ungrouped_columns(rule: DeltaRule) -> Tensor:
    """Qwen3-Next groups its projections by key head. This orders them: query, key, value, beta, decay, gate."""
    served = rule.heads // rule.key_heads
    widths = [rule.key_dimensions] * 2 + [served * rule.value_dimensions] * 2
    first, second = torch.arange(rule.key_heads * sum(widths) + 2 * rule.heads).tensor_split([-2 * rule.heads])
    query, key, value, gate = first.view(rule.key_heads, -1).split(widths, dim=1)
    beta, decay = second.view(rule.key_heads, -1).chunk(2, dim=1)
    return torch.cat([columns.flatten() for columns in (query, key, value, beta, decay, gate)])
