"""The parts of a Llama-style layer in few operations, for the model's layers and a draft head's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm
from transformers.activations import ACT2FN

from warmroute_workers.engine.attention import PagedStep
from warmroute_workers.engine.cpu.support import has_kernels
from warmroute_workers.engine.gpu.support import has_gpu_kernels

Transform = Callable[[Tensor], Tensor]

_MIRRORED_VALUES = 2**14
"""Up to this many, a norm's time goes to dispatching its operations."""


def _row_kernels(like: Tensor) -> Any:
    """The module with `rms_norm`, `rotate` and `silu_gate` for such tensors, or None. A GPU's do more in one call."""
    if has_gpu_kernels(like.device):
        from warmroute_workers.engine.gpu.kernels import rows as gpu_rows

        return gpu_rows
    if has_kernels(like.device, like.dtype):
        from warmroute_workers.engine.cpu import rows as cpu_rows

        return cpu_rows
    return None


class Rotation(NamedTuple):
    """The rotary embedding of a step's positions, as [token, 1, dimension]."""

    cos: Tensor
    sin: Tensor
    kernels: Any

    @classmethod
    def at(cls, positions: Tensor, rotary: nn.Module, like: Tensor) -> Self:
        cos, sin = (table[0, :, None] for table in rotary(like, positions[None]))
        sin[..., : sin.shape[-1] // 2].neg_()  # With this sign in the table, rotating is a roll.
        return cls(cos, sin, _row_kernels(like))

    def apply(self, heads: Tensor, count: int) -> None:
        """To each token's first `count` heads, in place."""
        if self.kernels:
            self.kernels.rotate(heads, count, self.cos, self.sin)
        else:
            rolled = torch.roll(heads[:, :count], heads.shape[2] // 2, dims=-1)
            heads[:, :count].mul_(self.cos).addcmul_(rolled, self.sin)


class Norm:
    def __init__(self, weight: Tensor, epsilon: float) -> None:
        self.weight = weight
        self.epsilon = epsilon
        self.kernels = _row_kernels(weight)
        self.has_gpu_kernels = has_gpu_kernels(weight.device)
        self._width = len(weight)
        self._doubled_weight = weight.repeat(2)
        self._mirrored_values = _MIRRORED_VALUES if weight.device.type == "cpu" else 0

    def __call__(self, rows: Tensor) -> Tensor:
        if self.kernels:
            normed: Tensor = self.kernels.rms_norm(rows, self.weight, self.epsilon)
            return normed
        if rows.numel() > self._mirrored_values:
            return rms_norm(rows, (self._width,), self.weight, self.epsilon)
        # On a CPU `rms_norm` is many operations and `layer_norm` is one. They agree on a row beside its negative.
        mirrored = torch.cat((rows, rows.neg()), dim=-1)
        both = torch.layer_norm(mirrored, (2 * self._width,), self._doubled_weight, None, self.epsilon)
        return both[..., : self._width]

    def after_adding(self, rows: Tensor, update: Tensor) -> Tensor:
        """`update` is added to `rows` in place."""
        if not self.has_gpu_kernels:
            return self(rows.add_(update))
        normed: Tensor = self.kernels.rms_norm(rows, self.weight, self.epsilon, update=update)
        return normed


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
        self._norm_and_rotate(heads, rotation)
        query, key_value = heads.tensor_split([self.heads], dim=1)
        scale = self.head_dimensions**-0.5
        return self.out(step.attend(self.layer, query, key_value.unflatten(1, (2, -1)), scale, self.window).flatten(1))

    def _norm_and_rotate(self, heads: Tensor, rotation: Rotation) -> None:
        """The queries and keys, in place."""
        count = self.heads + self.kv_heads
        if self.head_norms and self.head_norms[0].has_gpu_kernels:
            epsilon = self.head_norms[0].epsilon
            rotation.kernels.rotate(heads, count, rotation.cos, rotation.sin, self._norm_weights, epsilon)
            return
        if self.head_norms:
            for part, norm in zip(heads[:, :count].tensor_split([self.heads], dim=1), self.head_norms, strict=True):
                part.copy_(norm(part))
        rotation.apply(heads, count)

    @cached_property
    def _norm_weights(self) -> Tensor:
        """A row for each head of the queries and keys."""
        query, key = self.head_norms
        return torch.cat((query.weight.expand(self.heads, -1), key.weight.expand(self.kv_heads, -1)))


class Mlp:
    def __init__(self, gate_up: Transform, down: Transform, activation: str, like: Tensor) -> None:
        self._gate_up = gate_up
        self._down = down
        self._activation = nn.SiLU(inplace=True).forward if activation == "silu" else ACT2FN[activation]
        kernels = _row_kernels(like)
        self._gate = kernels.silu_gate if kernels and activation == "silu" else self._portable_gate

    def __call__(self, rows: Tensor) -> Tensor:
        return self._down(self._gate(self._gate_up(rows)))

    def _portable_gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        gated: Tensor = self._activation(gate) * up
        return gated
