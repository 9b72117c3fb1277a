"""The parts of a Llama-style layer in few operations, for the model's layers and a draft head's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm
from transformers.activations import ACT2FN

from warmroute_workers.engine.attention import PagedStep

Transform = Callable[[Tensor], Tensor]

_MIRRORED_VALUES = 2**14
"""Up to this many, a norm's time goes to dispatching its operations."""


class Rotation(NamedTuple):
    """The rotary embedding of a step's positions, as [token, 1, dimension]."""

    cos: Tensor
    sin: Tensor

    @classmethod
    def at(cls, positions: Tensor, rotary: nn.Module, like: Tensor) -> Self:
        cos, sin = (table[0, :, None] for table in rotary(like, positions[None]))
        sin[..., : sin.shape[-1] // 2].neg_()  # With this sign in the table, rotating is a roll.
        return cls(cos, sin)


class Norm:
    def __init__(self, weight: Tensor, epsilon: float) -> None:
        self._weight, self._epsilon, self._width = weight, epsilon, len(weight)
        self._doubled_weight = weight.repeat(2)
        self._mirrored_values = _MIRRORED_VALUES if weight.device.type == "cpu" else 0

    def __call__(self, rows: Tensor) -> Tensor:
        if rows.numel() > self._mirrored_values:
            return rms_norm(rows, (self._width,), self._weight, self._epsilon)
        # On a CPU `rms_norm` is many operations and `layer_norm` is one. They agree on a row beside its negative.
        mirrored = torch.cat((rows, rows.neg()), dim=-1)
        normed = torch.layer_norm(mirrored, (2 * self._width,), self._doubled_weight, None, self._epsilon)
        return normed[..., : self._width]


@dataclass(frozen=True)
class Attention:
    layer: int
    query_key_value: Transform
    out: Transform
    heads: int
    kv_heads: int
    head_dimensions: int
    window: int | None
    head_norms: tuple[Norm, ...]
    """For queries and keys, or none."""

    def __call__(self, rows: Tensor, rotation: Rotation, step: PagedStep) -> Tensor:
        heads = self.query_key_value(rows).view(rows.shape[0], -1, self.head_dimensions)
        query_key = heads[:, : self.heads + self.kv_heads]
        if self.head_norms:
            for part, norm in zip(query_key.tensor_split([self.heads], dim=1), self.head_norms, strict=True):
                part.copy_(norm(part))
        rolled = torch.roll(query_key, self.head_dimensions // 2, dims=-1)
        query_key.mul_(rotation.cos).addcmul_(rolled, rotation.sin)
        query, key_value = heads.tensor_split([self.heads], dim=1)
        scale = self.head_dimensions**-0.5
        return self.out(step.attend(self.layer, query, key_value.unflatten(1, (2, -1)), scale, self.window).flatten(1))


class Mlp:
    def __init__(self, norm: Norm, gate_up: Transform, down: Transform, activation: str) -> None:
        self._norm, self._gate_up, self._down = norm, gate_up, down
        self._activation = nn.SiLU(inplace=True).forward if activation == "silu" else ACT2FN[activation]

    def __call__(self, rows: Tensor) -> Tensor:
        gate, up = self._gate_up(self._norm(rows)).chunk(2, dim=1)
        return self._down(self._activation(gate) * up)
