"""Brings a step's results from the device in one copy, since each copy waits for all work before it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class HostCopy:
    def __init__(self) -> None:
        self._waiting: list[tuple[Tensor, list[Any]]] = []
        self._finish: Callable[[], None] | None = None

    def later(self, tensor: Tensor) -> Callable[[], list[Any]]:
        """A function that gives `tensor.tolist()`. The first such call copies every tensor that is waiting."""
        values: list[Any] = []
        self._waiting.append((tensor, values))

        def read() -> list[Any]:
            if not values:
                (self._finish or self._begin())()
                self._finish = None
            return values

        return read

    def start(self) -> None:
        """Queue the copy now, so that reading its values does not wait for work that is queued after this."""
        self._finish = self._begin()

    def _begin(self) -> Callable[[], None]:
        waiting, self._waiting = self._waiting, []
        # Doubles hold token ids and float32 values exactly.
        on_device = torch.cat([tensor.flatten().double() for tensor, _ in waiting])
        joined = on_device.to("cpu", non_blocking=True)
        arrival = torch.cuda.current_stream(on_device.device).record_event() if on_device.is_cuda else None

        def finish() -> None:
            if arrival:
                arrival.synchronize()
            for (tensor, values), part in zip(waiting, joined.split([t.numel() for t, _ in waiting]), strict=True):
                values += part.to(tensor.dtype).view(tensor.shape).numpy().tolist()

        return finish
