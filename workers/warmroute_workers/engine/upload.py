"""Takes a step's inputs to the device. A step is planned first, so that they can all go up in one copy."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

STAGED_BYTES = 16 * 2**20
_ALIGNMENT_BYTES = 16
_DTYPES = {np.uint8: torch.uint8, np.int32: torch.int32, np.int64: torch.int64, np.float32: torch.float32}


class Upload:
    """Moves each array by itself, which on a CPU costs nothing."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def begin(self) -> None:
        """Start a step. Work that is queued from here on must not use the tensors of the step before."""

    def add(self, array: NDArray[Any]) -> Tensor:
        """A tensor that holds `array` for all work queued after the next `send`. Leave the array as it is."""
        return torch.from_numpy(array).to(self.device)

    def send(self) -> None:
        """The host does not wait for the copy."""


class StagedUpload(Upload):
    """Packs the arrays into one buffer. Steps that begin with arrays of the same sizes get the same addresses."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._buffer = torch.zeros(STAGED_BYTES, dtype=torch.uint8, device=device)
        self._views = {np.dtype(kind): self._buffer.view(dtype) for kind, dtype in _DTYPES.items()}
        self.begin()

    def begin(self) -> None:
        self._waiting: list[tuple[int, NDArray[Any]]] = []
        self._used_bytes = 0

    def add(self, array: NDArray[Any]) -> Tensor:
        start = self._used_bytes
        if start + array.nbytes > STAGED_BYTES:  # Such as the penalties of many very long sequences.
            return super().add(array)
        self._used_bytes += -(-array.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        self._waiting.append((start, array))
        return self._views[array.dtype].narrow(0, start // array.itemsize, array.size).view(array.shape)

    def send(self) -> None:
        if not self._waiting:
            return
        waiting, self._waiting = self._waiting, []
        first = waiting[0][0]
        # Torch does not hand out pinned memory again until the copies from it are done.
        staged = torch.empty(self._used_bytes - first, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        host = staged.numpy()
        for start, array in waiting:
            host[start - first : start - first + array.nbytes] = array.ravel().view(np.uint8)
        self._buffer[first : self._used_bytes].copy_(staged, non_blocking=True)
