"""Brings a step's results from the device in one copy, since each copy waits for all work before it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class HostCopy:
    def __init__(self) -> None:
        self._waiting: list[tuple[Tensor, list[Any]]] = []

    def later(self, tensor: Tensor) -> Callable[[], list[Any]]:
        """A function that gives `tensor.tolist()`. The first such call copies every tensor that is waiting."""
        values: list[Any] = []
        self._waiting.append((tensor, values))

        def read() -> list[Any]:
            if not values:
                self._copy()
            return values

        return read

    def _copy(self) -> None:
        waiting, self._waiting = self._waiting, []
        # Doubles hold token ids and float32 values exactly.
        joined = torch.cat([tensor.flatten().double() for tensor, _ in waiting]).cpu()
        for (tensor, values), part in zip(waiting, joined.split([t.numel() for t, _ in waiting]), strict=True):
            values += part.to(tensor.dtype).view(tensor.shape).numpy().tolist()
