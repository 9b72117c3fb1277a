"""The parts of a Llama-style layer in few operations, for the model's layers and a draft head's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm
from transformers.activations import ACT2FN

from warmroute_workers.engine.attention import PagedStep
from warmroute_workers.engine.cpu import rows as kernels
from warmroute_workers.engine.cpu.compiler import has_kernels

Transform = Callable[[Tensor], Tensor]

_MIRRORED_VALUES = 2**14
"""Up to this many, a norm's time goes to dispatching its operations."""


class Rotation(NamedTuple):
    """The rotary embedding of a step's positions, as [token, 1, dimension]."""

    cos: Tensor
    sin: Tensor
    has_kernel: bool

    @classmethod
    def at(cls, positions: Tensor, rotary: nn.Module, like: Tensor) -> Self:
        cos, sin = (table[0, :, None] for table in rotary(like, positions[None]))
        sin[..., : sin.shape[-1] // 2].neg_()  # With this sign in the table, rotating is a roll.
        return cls(cos, sin, has_kernels(like.device, like.dtype))

    def apply(self, heads: Tensor, count: int) -> None:
        """To each token's first `count` heads, in place."""
        if self.has_kernel:
            kernels.rotate(heads, count, self.cos, self.sin)
        else:
            rolled = torch.roll(heads[:, :count], heads.shape[2] // 2, dims=-1)
            heads[:, :count].mul_(self.cos).addcmul_(rolled, self.sin)


class Norm:
    def __init__(self, weight: Tensor, epsilon: float) -> None:
        self._weight, self._epsilon, self._width = weight, epsilon, len(weight)
        self._doubled_weight = weight.repeat(2)
        self._mirrored_values = _MIRRORED_VALUES if weight.device.type == "cpu" else 0
        self.has_kernel = has_kernels(weight.device, weight.dtype)

    def __call__(self, rows: Tensor) -> Tensor:
        if self.has_kernel:
            return kernels.rms_norm(rows, self._weight, self._epsilon)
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
        if self.head_norms:
            query_key = heads[:, : self.heads + self.kv_heads]
            for part, norm in zip(query_key.tensor_split([self.heads], dim=1), self.head_norms, strict=True):
                part.copy_(norm(part))
        rotation.apply(heads, self.heads + self.kv_heads)
        query, key_value = heads.tensor_split([self.heads], dim=1)
        scale = self.head_dimensions**-0.5
        return self.out(step.attend(self.layer, query, key_value.unflatten(1, (2, -1)), scale, self.window).flatten(1))


class Mlp:
    def __init__(self, norm: Norm, gate_up: Transform, down: Transform, activation: str) -> None:
        self._norm, self._gate_up, self._down = norm, gate_up, down
        self._activation = nn.SiLU(inplace=True).forward if activation == "silu" else ACT2FN[activation]
        self._gate = kernels.silu_gate if activation == "silu" and norm.has_kernel else self._portable_gate

    def __call__(self, rows: Tensor) -> Tensor:
        return self._down(self._gate(self._gate_up(self._norm(rows))))

    def _portable_gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        gated: Tensor = self._activation(gate) * up
        return gated
