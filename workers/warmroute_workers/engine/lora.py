"""Linear layers that give each row of a batch the low-rank update of its own adapter.

The base weights run once for the whole batch, and are never merged with an adapter. A layer that no adapter
targets is not wrapped at all. Updates are computed in float32 whatever the model's dtype, as PEFT does.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from warmroute_workers.engine.linear import fast_linear, weight_of
from warmroute_workers.engine.upload import Upload


class LowRank(NamedTuple):
    """Adds `rows @ down.T @ up.T` to a layer's output."""

    down: Tensor
    up: Tensor
    """With the adapter's scale in it."""


class _FusedUpdate(NamedTuple):
    """One adapter's updates to layers that read the same input."""

    down: Tensor
    parts: list[tuple[slice, Tensor, slice]]
    """For each layer: its ranks within `down`, its `up`, and its columns of the output."""


class Lora:
    """The adapters of one model, by digest, and which rows belong to each."""

    def __init__(self, adapters: dict[str, dict[nn.Module, LowRank]]) -> None:
        self.rows: dict[str, slice | Tensor] = {}
        self._has_adapters = bool(adapters)
        self._unplaced = adapters

    def make_linear(self, *layers: nn.Module) -> nn.Module:
        """Like `fast_linear`. It lets go of `layers`, so that their weights can be freed."""
        ends = list(accumulate(len(weight_of(layer)) for layer in layers))
        columns = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
        updates = {}
        for digest, unplaced in self._unplaced.items():
            found = [(unplaced.pop(layer), at) for layer, at in zip(layers, columns, strict=True) if layer in unplaced]
            if found:
                updates[digest] = _fuse(found)
        base = fast_linear(*layers)
        return _LoraLinear(base, updates, self) if updates else base

    def plan(self, runs: Iterable[tuple[str, int]], upload: Upload) -> Callable[[], None]:
        """Describe some input as runs of rows, each an adapter's digest or none, and a length.

        Call the result once the upload is sent. The layers then take their inputs to be such.
        """
        if not self._has_adapters:
            return lambda: None
        rows: defaultdict[str, list[int]] = defaultdict(list)
        start = 0
        for digest, length in runs:
            if digest:
                rows[digest] += range(start, start + length)
            start += length
        selectors = {digest: _selector(numbers, upload) for digest, numbers in rows.items()}
        return lambda: setattr(self, "rows", selectors)


def _selector(rows: list[int], upload: Upload) -> slice | Tensor:
    is_run = rows[-1] - rows[0] == len(rows) - 1
    return slice(rows[0], rows[-1] + 1) if is_run else upload.add(np.array(rows, np.int64))


class _LoraLinear(nn.Module):
    def __init__(self, base: nn.Module, updates: dict[str, _FusedUpdate], lora: Lora) -> None:
        super().__init__()
        self._base, self._updates, self._lora = base.forward, updates, lora

    def forward(self, inputs: Tensor) -> Tensor:
        """`inputs` is [token, feature], or [1, token, feature] in transformers' own forward pass."""
        output: Tensor = self._base(inputs)
        for digest, rows in self._lora.rows.items():
            if update := self._updates.get(digest):
                low = nn.functional.linear(inputs[..., rows, :].float(), update.down)
                for ranks, up, columns in update.parts:
                    output[..., rows, columns] += nn.functional.linear(low[..., ranks], up)
        return output


def _fuse(updates: list[tuple[LowRank, slice]]) -> _FusedUpdate:
    parts, rank = [], 0
    for update, columns in updates:
        parts.append((slice(rank, rank + len(update.down)), update.up, columns))
        rank += len(update.down)
    return _FusedUpdate(torch.cat([update.down for update, _ in updates]), parts)
